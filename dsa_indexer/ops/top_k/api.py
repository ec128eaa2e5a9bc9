"""`top_k`: validate, allocate, run."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from dsa_indexer.kernels.top_k.config import MAX_COLS, TopKConfig
from dsa_indexer.ops.arguments import ArgumentTypeError, ArgumentValueError, require_int, require_tensor
from dsa_indexer.ops.calls import TopKCall
from dsa_indexer.ops.dispatch import (
    OPTIONS,
    as_result,
    carries_gradients,
    define_ops,
    fixes_order,
    is_watched,
    recorders,
)
from dsa_indexer.ops.operator import AnyCall, Operator, selection_outputs
from dsa_indexer.ops.paging import from_origins, locate, validate_placement
from dsa_indexer.ops.results import (
    AnyResult,
    Buffers,
    TopKOutputs,
    TopKResult,
    new_result,
    require_aligned_workspace,
    validate_written,
)
from dsa_indexer.ops.top_k.launch import MAX_K, MAX_ROWS, describe_top_k, launch_top_k
from dsa_indexer.ops.top_k.reference import fill_reference, find_top_k_fault, gather_values, top_k_outputs
from dsa_indexer.ops.windows import RELATIVE_LENGTHS, validate_windows


def top_k(
    scores: Tensor,
    seq_lens: Tensor | None,
    k: int,
    *,
    starts: Tensor | None = None,
    next_n: int = 1,
    compress_ratio: int = 1,
    deterministic: bool | None = None,
    ties: str = "first",
    offsets: Tensor | None = None,
    page_table: Tensor | None = None,
    page_size: int | None = None,
    requests: Tensor | None = None,
    relative: str | None = None,
    drop_masked: bool = False,
    return_values: bool = False,
    return_counts: bool = False,
    out: Tensor | None = None,
    out_values: Tensor | None = None,
    out_counts: Tensor | None = None,
    out_columns: Tensor | None = None,
    workspace: Tensor | None = None,
) -> TopKResult:
    """Select the columns of each row's k largest scores, exactly.

    A row chooses from its window `[start, end)`, clamped to `[0, cols]`. Its first `min(k, end - start)` slots are
    valid and the rest hold -1. Scores rank as NaN > +inf > ... > +0 > -0 > ... > -inf. CUDA tensors run the kernel
    on the current stream with no host sync; CPU tensors run the torch reference.

    Args:
        scores: `[rows, cols]` in fp32, bf16 or fp16, with any row stride and offset. Never written.
        seq_lens: Where rows end, or None for whole rows. With shape `[batch]` or `[batch, 1]`, row r ends at
            `(seq_lens[r // next_n] - next_n + r % next_n + 1) // compress_ratio`. With shape `[batch, next_n]`
            every row has its own length, which is only divided.
        k: From 1 to 4096. It may exceed `cols`.
        starts: `[rows]`, the first column of each window.
        next_n: Rows per request, for speculative decoding.
        compress_ratio: Tokens per column.
        deterministic: Slots ascend by column, and a row's output depends on that row alone. None means True,
            except under `torch.inference_mode`. False frees the order, which is faster, unless the values carry
            gradients or `torch.use_deterministic_algorithms` is on.
        ties: Whether the "first" or the "last" columns win ties at the cutoff in a deterministic call.
        offsets: `[rows]`. A chosen column c is written as `p = c + offsets[r]`.
        page_table: `[batch, pages]` or `[rows, pages]`. With it, p is written as
            `page_table[request, p // page_size] * page_size + p % page_size`, or as -1 outside the table.
        page_size: Positions per page. It goes with `page_table`.
        requests: `[batch]` or `[rows]`, the row of `page_table` that each uses. The table may then have any number of
            rows, and an entry that names none gives -1.
        relative: Whether the "lengths", the "indices" or "both" count from the window's start. An index does so before
            `offsets` and paging.
        drop_masked: Write a chosen -inf as padding. The valid slots stay first.
        return_values: Also return the chosen scores. They carry gradients as those of `torch.topk` do.
        return_counts: Also return each row's number of valid slots.
        out: An int32 `[rows, k]` buffer for the indices.
        out_values: A `[rows, k]` buffer for the values. It implies `return_values`.
        out_counts: An int32 `[rows]` buffer for the counts. It implies `return_counts`.
        out_columns: An int32 `[rows, k]` buffer that gets, slot for slot, the indices before `offsets` and paging.
        workspace: A contiguous uint8 buffer to use as scratch. 32 MiB serves any call.

    Raises:
        TypeError, ValueError: An argument is outside the contract. Nothing was launched.
    """
    watched = is_watched(
        scores, seq_lens, starts, offsets, page_table, requests, out, out_values, out_counts, out_columns, workspace
    )
    if not watched:
        deterministic = fixes_order(deterministic)
    elif deterministic is not None:
        deterministic = bool(deterministic)
    call = TopKCall(
        scores, seq_lens, k, starts, next_n, compress_ratio, deterministic, ties, offsets, page_table, page_size,
        requests, relative, drop_masked,
    )  # fmt: skip
    shape, buffers = (validate_top_k(call), k), (out, out_values, out_counts, out_columns)
    written = validate_written(buffers, workspace, shape, scores.dtype, scores)
    if (return_values or out_values is not None) and carries_gradients(scores):
        if out_values is not None:
            raise ArgumentValueError("out_values cannot carry gradients: pass return_values=True, or detach the scores")
        return _top_k_with_gradients(call, return_counts, buffers, workspace)
    if watched and not written:
        return run_functional(call, bool(return_values), bool(return_counts))
    result = new_result(scores, shape, scores.dtype, return_values, return_counts, buffers)
    outputs = result if out_columns is None else TopKOutputs(*result, out_columns)
    if watched:
        dispatch_top_k(call, outputs, workspace)
    else:
        run_top_k(call, outputs, workspace)
        increment_version(written)  # so that a backward pass that saved the old contents raises
    return result


def _top_k_with_gradients(
    call: TopKCall, return_counts: bool, buffers: Buffers, workspace: Tensor | None
) -> TopKResult:
    """The backward pass needs plain columns in a fixed order, so the values and the placing come from torch here."""
    out, _, out_counts, out_columns = buffers
    plain = call._replace(
        scores=call.scores.detach(), deterministic=True, offsets=None, page_table=None, page_size=None, requests=None,
        relative="lengths" if call.relative in RELATIVE_LENGTHS else None,
    )  # fmt: skip
    written: dict[str, Any] = {"out": out, "out_counts": out_counts, "workspace": workspace}
    indices, _, counts = top_k(**plain._asdict(), **written, return_counts=return_counts)
    values = gather_values(call.scores, indices)
    if out_columns is not None:
        out_columns.copy_(from_origins(call, indices))
    if call.offsets is not None or call.page_table is not None or call.relative != plain.relative:
        located = locate(call, indices)
        indices = located if out is None else out.copy_(located)
    return TopKResult(indices, values, counts)


SCORE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def validate_top_k(call: TopKCall) -> int:
    """Raise TypeError or ValueError, naming the argument, unless `call` is within the contract.

    Returns the number of rows, which is slow to read again.
    """
    scores = call.scores
    require_tensor("scores", scores, SCORE_DTYPES, None)
    shape, device = scores.shape, scores.device
    if len(shape) != 2:
        raise ArgumentValueError(f"scores must have shape [rows, cols], got {list(shape)}")
    rows, cols = shape
    if rows > MAX_ROWS or cols > MAX_COLS:
        raise ArgumentValueError(f"scores may have at most {MAX_ROWS} rows and {MAX_COLS} columns, got {list(shape)}")
    if call.requests is not None and call.page_table is None:
        raise ArgumentValueError("requests needs page_table too, got page_table=None")
    validate_choice(call, rows, validate_windows(call, rows, device), device)
    return rows


def validate_choice(call: AnyCall, rows: int, batch: int, device: torch.device) -> None:
    """The arguments that say how many columns are chosen, how ties fall and what is written, for any operator."""
    require_int("k", call.k, MAX_K)
    if call.ties not in ("first", "last"):
        raise ArgumentValueError(f"ties must be 'first' or 'last', got {call.ties!r}")
    if call.relative is not None and call.relative not in ("lengths", "indices", "both"):
        raise ArgumentValueError(f"relative must be None, 'lengths', 'indices' or 'both', got {call.relative!r}")
    if type(call.drop_masked) is not bool:
        raise ArgumentTypeError(f"drop_masked must be a bool, got {type(call.drop_masked).__name__}")
    validate_placement(call, rows, batch, device)


def dispatch_top_k(call: TopKCall, result: AnyResult, workspace: Tensor | None = None) -> None:
    """Fill the buffers of `result`, in sight of whatever watches torch's operations."""
    inputs = call.scores, call.seq_lens, call.starts, call.offsets, call.page_table, call.requests
    if is_watched(*inputs, *result, workspace):
        torch.ops.dsa_indexer.top_k.into(*call, *TopKOutputs(*result), workspace)
    else:
        run_top_k(call, result, workspace)


def run_functional(call: TopKCall, values: bool, counts: bool) -> TopKResult:
    """Return new tensors from the op."""
    scores = call.scores if values else call.scores.detach()
    return as_result(torch.ops.dsa_indexer.top_k.functional(scores, *call[1:], values, counts), values, counts)


def run_top_k(call: TopKCall, result: AnyResult, workspace: Tensor | None = None) -> None:
    """Fill the buffers of `result` behind torch's back. `call.deterministic` is taken as it is."""
    if workspace is not None:
        require_aligned_workspace(workspace)
    for recorder in recorders[-1:]:  # a copy, since another thread may just be leaving its block
        recorder.record(call, TopKOutputs(*result))
    scores = call.scores
    if scores.is_cuda:
        launch_top_k(call, result, workspace=workspace)
    elif scores.is_cpu:
        fill_reference(call._replace(scores=scores.detach()), result)
    elif not scores.is_meta:
        raise ArgumentValueError(f"scores must be on a CUDA device or the CPU, got {scores.device}")


_RELEASED_INPUTS = (
    "Tensor scores, Tensor? seq_lens, SymInt k, Tensor? starts, SymInt next_n, SymInt compress_ratio, "
    "bool? deterministic, str ties, Tensor? offsets, Tensor? page_table, SymInt? page_size"
)
_INPUTS = f"{_RELEASED_INPUTS}, {OPTIONS}"


def _validated_slots(call: TopKCall) -> tuple[tuple[int, int], torch.dtype]:
    return (validate_top_k(call), call.k), call.scores.dtype


define_ops("dsa_indexer::top_k.functional", "dsa_indexer::top_k.into", _INPUTS, TopKCall, _validated_slots, run_top_k)


def _run(call: TopKCall, result: AnyResult, config: TopKConfig | None) -> None:
    if config and call.scores.is_cuda:
        launch_top_k(call, result, config)
    else:
        dispatch_top_k(call, result)


TOP_K = Operator(
    call_type=TopKCall,
    result_type=TopKOutputs,
    outputs=lambda call: selection_outputs(len(call.scores), call.k, call.scores.dtype),
    row_inputs=("scores", "seq_lens", "starts", "offsets", "page_table", "requests"),
    validate=validate_top_k,
    run=_run,
    describe=describe_top_k,
    reference=top_k_outputs,
    find_fault=find_top_k_fault,
)
