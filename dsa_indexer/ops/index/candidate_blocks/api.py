"""`index` with candidate blocks as an operator: its checks, its custom op, and its way to the kernels or the reference.

Its buffers are those of `index`, with `candidate_out` before the workspace.
"""

import torch
from torch import Tensor

from dsa_indexer.kernels.index.candidate_blocks.config import BLOCK_SIZES, MAX_BLOCKS
from dsa_indexer.ops.arguments import ArgumentValueError, require_int, require_tensor, validate_buffer
from dsa_indexer.ops.calls import BlocksCall, IndexCall, scoring_of, without_blocks
from dsa_indexer.ops.dispatch import Buffers, Dispatcher, record, recorders, wants_gradients
from dsa_indexer.ops.index.candidate_blocks.launch import describe_blocks, launch_blocks
from dsa_indexer.ops.index.candidate_blocks.reference import blocks_reference, find_blocks_fault
from dsa_indexer.ops.index.chunks import MAX_INDEX_COLS
from dsa_indexer.ops.index.validation import INPUTS_SCHEMA, validate_index
from dsa_indexer.ops.operator import Operator, Output, selection_outputs
from dsa_indexer.ops.results import FUNCTIONAL_SCHEMA, BlocksOutputs, TopKResult, allocate_outputs, validate_outputs
from dsa_indexer.ops.score.api import score
from dsa_indexer.ops.score.backward.autograd import require_differentiable
from dsa_indexer.ops.top_k.api import place_columns, plain_selection, refuse_values_buffer


def index_with_blocks(
    plain: IndexCall,
    buffers: Buffers,
    block_size: int,
    candidate_blocks: Tensor | None,
    candidate_out: Tensor | None,
    wanted: tuple[bool, bool],
) -> TopKResult:
    """Run a call of `index` that has one of the two tensors. `wanted` asks for the values and the counts."""
    slots = 0
    if candidate_out is not None:
        slots = _count_entries("candidate_out", candidate_out, least=1)
    call = BlocksCall(*plain._replace(deterministic=True), block_size, candidate_blocks, slots)
    own_buffers = (*buffers[:4], candidate_out, buffers[4])
    if not ((wanted[0] or buffers[1] is not None) and wants_gradients(plain)):
        return TopKResult._make(_DISPATCHER.call(call, own_buffers, *wanted)[:3])

    # The chosen keys are scored again, which gives the same bits and carries the gradients.
    _validate(call, own_buffers)
    require_differentiable(plain)
    refuse_values_buffer(buffers)
    selecting = plain_selection(call)._replace(requests=None)
    columns, _, counts, *_ = _DISPATCHER.call(
        selecting, (None, None, buffers[2], None, *own_buffers[4:]), False, wanted[1]
    )
    assert columns is not None
    values = score(**scoring_of(plain)._replace(columns=columns)._asdict())
    return TopKResult(place_columns(plain, columns, buffers), values, counts)


def require_block_size(size: int) -> None:
    require_int("candidate_block_size", size, BLOCK_SIZES[-1], BLOCK_SIZES[0])
    if size not in BLOCK_SIZES:
        raise ArgumentValueError(f"candidate_block_size must be one of {BLOCK_SIZES}, got {size}")


def validate_blocks(call: BlocksCall) -> int:
    """Raise a `Refusal` that names the argument, unless `call` is within the contract. Return the number of rows."""
    rows, cols = validate_index(without_blocks(call))
    require_block_size(call.candidate_block_size)
    require_int("candidate_slots", call.candidate_slots, MAX_BLOCKS, minimum=0)
    if (call.candidate_blocks is None) == (call.candidate_slots == 0):
        raise ArgumentValueError("give either candidate_blocks or candidate_out: a call reads blocks or writes them")
    if call.candidate_blocks is not None:
        _count_entries("candidate_blocks", call.candidate_blocks, least=0)
        require_tensor("candidate_blocks", call.candidate_blocks, (torch.int32,), call.queries.device)
        if len(call.candidate_blocks) != rows:
            raise ArgumentValueError(f"candidate_blocks must have {rows} rows, got {list(call.candidate_blocks.shape)}")
    elif cols > MAX_INDEX_COLS:
        raise ArgumentValueError(f"with candidate_out, a row may have at most {MAX_INDEX_COLS} columns, got {cols}")
    return rows


def _count_entries(name: str, blocks: Tensor, least: int) -> int:
    require_tensor(name, blocks, (torch.int32,), None)
    if blocks.dim() != 2 or not least <= blocks.shape[1] <= MAX_BLOCKS:
        raise ArgumentValueError(
            f"{name} must have shape [rows, n] with n from {least} to {MAX_BLOCKS}, got {list(blocks.shape)}"
        )
    return blocks.shape[1]


def _validate(call: BlocksCall, buffers: Buffers) -> None:
    rows = validate_blocks(call)
    *outputs, candidate_out, workspace = buffers
    device = call.queries.device
    validate_outputs((*outputs, workspace), rows, call.k, torch.float32, device)
    if call.candidate_slots or candidate_out is not None:
        validate_buffer("candidate_out", candidate_out, (rows, call.candidate_slots), torch.int32, device)  # type: ignore[arg-type]


def _allocate(call: BlocksCall, buffers: Buffers, values: bool = False, counts: bool = False) -> Buffers:
    *outputs, candidate_out, workspace = buffers
    return (*allocate_outputs(call, (*outputs, None), values, counts)[:4], candidate_out, workspace)


def _run(call: BlocksCall, buffers: Buffers, values: bool = False, counts: bool = False) -> Buffers:
    """Allocate the missing outputs, and fill all of them by the kernels or the reference."""
    filled = _allocate(call, buffers, values, counts)
    outputs = BlocksOutputs._make(filled[:5])
    if recorders:
        record(call, outputs)
    if not call.queries.is_meta:
        launch_blocks(call, outputs, filled[5])
    return filled


def _outputs(call: BlocksCall) -> dict[str, Output]:
    rows = len(call.queries)
    outputs = selection_outputs(rows, call.k, torch.float32)
    return (
        outputs | {"candidate_out": Output((rows, call.candidate_slots), torch.int32)}
        if call.candidate_slots
        else outputs
    )


_INPUTS = f"{INPUTS_SCHEMA}, SymInt candidate_block_size, Tensor? candidate_blocks, SymInt candidate_slots"
_BUFFERS = (
    "Tensor(a!) indices, Tensor(b!)? values, Tensor(c!)? counts, Tensor(d!)? columns, Tensor(e!)? candidate_out, "
    "Tensor(f!)? workspace"
)
_DISPATCHER = Dispatcher(
    functional_schema=f"index_blocks({_INPUTS}, {FUNCTIONAL_SCHEMA}",
    into_schema=f"index_blocks.into({_INPUTS}, {_BUFFERS}) -> ()",
    call_type=BlocksCall,
    validate=_validate,
    allocate=_allocate,
    run=_run,
    always_validates=True,
)

INDEX_BLOCKS = Operator(
    call_type=BlocksCall,
    result_type=BlocksOutputs,
    outputs=_outputs,
    row_inputs=(
        *("queries", "weights", "seq_lens", "key_table", "starts"),
        *("offsets", "page_table", "requests", "candidate_blocks"),
    ),
    validate=validate_blocks,
    run=lambda call, result, _: launch_blocks(call, result),
    describe=describe_blocks,
    reference=blocks_reference,
    find_fault=find_blocks_fault,
)
