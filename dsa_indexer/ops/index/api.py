"""`index`: validate, allocate, run."""

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from dsa_indexer.ops.dispatch import fixes_order, is_watched, refuse_gradients
from dsa_indexer.ops.index import dispatch
from dsa_indexer.ops.index.call import Call
from dsa_indexer.ops.index.launcher import Launcher, prepare
from dsa_indexer.ops.index.validation import validate
from dsa_indexer.ops.indexer.repeats import Repeats
from dsa_indexer.ops.results import TopKOutputs, TopKResult, new_result, validate_written
from dsa_indexer.ops.selection_ops import as_result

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
    call = Call(
        queries, keys, weights, seq_lens, k, key_scales, key_table, starts, next_n, compress_ratio,
        deterministic, ties, offsets, page_table, page_size, requests, relative, drop_masked,
    )  # fmt: skip
    buffers = out, out_values, out_counts, out_columns
    read, given = (*call, bool(return_values)), (*buffers, workspace)
    shape, launcher = (not watched and _repeats.recall(read, given)) or ((validate(call)[0], k), None)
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
        dispatch.run_now(call, outputs, workspace)
        if launcher := prepare(call, outputs, workspace):
            _repeats.remember(read, given, shape, launcher)
    increment_version(written)  # so that a backward pass that saved the old contents raises
    return result
