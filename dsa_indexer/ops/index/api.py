"""`index`: validate, allocate, run."""

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from dsa_indexer.ops.arguments import ArgumentValueError
from dsa_indexer.ops.calls import IndexCall, count_requests, scoring_of
from dsa_indexer.ops.dispatch import (
    OPTIONS,
    as_result,
    define_ops,
    fixes_order,
    is_watched,
    recorders,
    refuse_gradients,
)
from dsa_indexer.ops.index.launch import MAX_INDEX_COLS, IndexVariant, Launcher, describe_index, launch_index, prepare
from dsa_indexer.ops.index.reference import find_index_fault, index_reference
from dsa_indexer.ops.operator import Operator, selection_outputs
from dsa_indexer.ops.results import (
    AnyResult,
    TopKOutputs,
    TopKResult,
    new_result,
    require_aligned_workspace,
    validate_written,
)
from dsa_indexer.ops.score.api import require_aligned_keys, validate_score
from dsa_indexer.ops.score.repeats import Repeats
from dsa_indexer.ops.top_k.api import validate_choice

_repeats: Repeats[Launcher] = Repeats()


def index(
    queries: Tensor,
    keys: Tensor,
    weights: Tensor | None,
    seq_lens: Tensor | None,
    k: int,
    *,
    key_scales: Tensor | None = None,
    key_table: Tensor | None = None,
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
    """Select each query's k best keys: exactly `top_k(score(...))`, in at most 128 MiB of scratch at any shape.

    `queries`, `keys`, `weights`, `key_scales` and `key_table` are those of `score`, and the other arguments those of
    `top_k`. `key_table` says where the keys are read, and `page_table` what is written for a chosen column; `requests`
    names the rows of both. A row may have up to 25,165,824 columns. CUDA tensors run on the current stream with no host
    sync; CPU tensors run the torch references.

    The values are fp32 and carry no gradients, so inputs may require them only if no values are asked for.
    A `workspace` of 128 MiB serves any call at full speed.

    Raises:
        TypeError, ValueError: An argument is outside the contract. Nothing was launched.
    """
    watched = is_watched(
        queries, keys, weights, seq_lens, key_scales, key_table, starts, offsets, page_table, requests,
        out, out_values, out_counts, out_columns, workspace,
    )  # fmt: skip
    if not watched:
        deterministic = fixes_order(deterministic)
    elif deterministic is not None:
        deterministic = bool(deterministic)
    call = IndexCall(
        queries, keys, weights, seq_lens, k, key_scales, key_table, starts, next_n, compress_ratio,
        deterministic, ties, offsets, page_table, page_size, requests, relative, drop_masked,
    )  # fmt: skip
    buffers = out, out_values, out_counts, out_columns
    read, given = (*call, bool(return_values)), (*buffers, workspace)
    shape, launcher = (not watched and _repeats.recall(read, given)) or ((validate_index(call)[0], k), None)
    if launcher:
        written = [each for each in given if each is not None]
    else:
        written = validate_written(buffers, workspace, shape, torch.float32, queries)
    if return_values or out_values is not None:
        refuse_gradients("index", queries=queries, keys=keys, weights=weights, key_scales=key_scales)
    if watched:
        inputs = [each.detach() if isinstance(each, Tensor) else each for each in call]
        if not written:
            made = torch.ops.dsa_indexer.index.default(*inputs, bool(return_values), bool(return_counts))
            return as_result(made, return_values, return_counts)
    result = new_result(queries, shape, torch.float32, return_values, return_counts, buffers)
    if watched:
        torch.ops.dsa_indexer.index.into(*inputs, *result, out_columns, workspace)
        return result
    outputs = result if out_columns is None else TopKOutputs(*result, out_columns)
    if launcher:
        launcher.run(call, outputs, workspace)
    else:
        run_index(call, outputs, workspace)
        if launcher := prepare(call, outputs, workspace):
            _repeats.remember(read, given, shape, launcher)
    increment_version(written)  # so that a backward pass that saved the old contents raises
    return result


def validate_index(call: IndexCall) -> tuple[int, int]:
    """Raise TypeError or ValueError, naming the argument, unless `call` is within the contract.

    Returns the rows and columns of its scores, which are slow to read again.
    """
    rows, cols = validate_score(scoring_of(call))
    if cols > MAX_INDEX_COLS:
        raise ArgumentValueError(
            f"{'keys' if call.key_table is None else 'key_table'} may give a row at most {MAX_INDEX_COLS} columns, "
            f"which fill the scratch, got {cols}: pass only the keys in use, or call score and then top_k"
        )
    if call.requests is not None and call.key_table is None and call.page_table is None:
        raise ArgumentValueError("requests needs key_table or page_table too, got None for both")
    validate_choice(call, rows, count_requests(call, rows), call.queries.device)
    return rows, cols


def run_index(call: IndexCall, result: AnyResult, workspace: Tensor | None = None) -> None:
    """Fill the buffers of `result` behind torch's back. `call.deterministic` is taken as it is."""
    require_aligned_keys(call.keys)
    if workspace is not None:
        require_aligned_workspace(workspace)
    for recorder in recorders[-1:]:  # a copy, since another thread may just be leaving its block
        recorder.record(call, TopKOutputs(*result))
    queries = call.queries
    if queries.is_cuda or queries.is_cpu:
        launch_index(call, result, workspace)
    elif not queries.is_meta:
        raise ArgumentValueError(f"queries must be on a CUDA device or the CPU, got {queries.device}")


def _validated_slots(call: IndexCall) -> tuple[tuple[int, int], torch.dtype]:
    return (validate_index(call)[0], call.k), torch.float32


_INPUTS = (
    "Tensor queries, Tensor keys, Tensor? weights, Tensor? seq_lens, SymInt k, Tensor? key_scales, Tensor? key_table, "
    "Tensor? starts, SymInt next_n, SymInt compress_ratio, bool? deterministic, str ties, Tensor? offsets, "
    f"Tensor? page_table, SymInt? page_size, {OPTIONS}"
)
define_ops("dsa_indexer::index", "dsa_indexer::index.into", _INPUTS, IndexCall, _validated_slots, run_index)


def _run(call: IndexCall, result: AnyResult, variant: IndexVariant | None) -> None:
    if variant:
        launch_index(call, result, variant=variant)
    else:
        run_index(call, result)


INDEX = Operator(
    call_type=IndexCall,
    result_type=TopKOutputs,
    outputs=lambda call: selection_outputs(len(call.queries), call.k, torch.float32),
    row_inputs=("queries", "weights", "seq_lens", "key_table", "starts", "offsets", "page_table", "requests"),
    validate=validate_index,
    run=_run,
    describe=describe_index,
    reference=index_reference,
    find_fault=find_index_fault,
)
