"""`top_k`: validate, allocate, run."""

from typing import Any

from torch import Tensor
from torch.autograd.graph import increment_version

from dsa_indexer.ops.dispatch import carries_gradients, fixes_order, is_watched
from dsa_indexer.ops.placement import from_origins, locate
from dsa_indexer.ops.results import Buffers, TopKOutputs, TopKResult, new_result, validate_written
from dsa_indexer.ops.top_k import dispatch, reference
from dsa_indexer.ops.top_k.call import Call
from dsa_indexer.ops.top_k.validation import validate
from dsa_indexer.ops.windows import RELATIVE_LENGTHS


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
    call = Call(
        scores, seq_lens, k, starts, next_n, compress_ratio, deterministic, ties, offsets, page_table, page_size,
        requests, relative, drop_masked,
    )  # fmt: skip
    shape, buffers = (validate(call), k), (out, out_values, out_counts, out_columns)
    written = validate_written(buffers, workspace, shape, scores.dtype, scores)
    if (return_values or out_values is not None) and carries_gradients(scores):
        if out_values is not None:
            raise ValueError("out_values cannot carry gradients: pass return_values=True, or detach the scores")
        return _top_k_with_gradients(call, return_counts, buffers, workspace)
    if watched and not written:
        return dispatch.run_functional(call, bool(return_values), bool(return_counts))
    result = new_result(scores, shape, scores.dtype, return_values, return_counts, buffers)
    outputs = result if out_columns is None else TopKOutputs(*result, out_columns)
    if watched:
        dispatch.run(call, outputs, workspace)
    else:
        dispatch.run_now(call, outputs, workspace)
        increment_version(written)  # so that a backward pass that saved the old contents raises
    return result


def _top_k_with_gradients(call: Call, return_counts: bool, buffers: Buffers, workspace: Tensor | None) -> TopKResult:
    """The backward pass needs plain columns in a fixed order, so the values and the placing come from torch here."""
    out, _, out_counts, out_columns = buffers
    plain = call._replace(
        scores=call.scores.detach(), deterministic=True, offsets=None, page_table=None, page_size=None, requests=None,
        relative="lengths" if call.relative in RELATIVE_LENGTHS else None,
    )  # fmt: skip
    written: dict[str, Any] = {"out": out, "out_counts": out_counts, "workspace": workspace}
    indices, _, counts = top_k(**plain._asdict(), **written, return_counts=return_counts)
    values = reference.gather_values(call.scores, indices)
    if out_columns is not None:
        out_columns.copy_(from_origins(call, indices))
    if call.offsets is not None or call.page_table is not None or call.relative != plain.relative:
        located = locate(call, indices)
        indices = located if out is None else out.copy_(located)
    return TopKResult(indices, values, counts)
