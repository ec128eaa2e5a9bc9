"""`top_k`: validate, allocate, run."""

import torch
from torch import Tensor

from dsa_indexer import dispatch, reference
from dsa_indexer.call import Call, TopKResult
from dsa_indexer.validation import validate, validate_buffer


def top_k(
    scores: Tensor,
    seq_lens: Tensor | None,
    k: int,
    *,
    starts: Tensor | None = None,
    next_n: int = 1,
    compress_ratio: int = 1,
    deterministic: bool = False,
    ties: str = "first",
    offsets: Tensor | None = None,
    page_table: Tensor | None = None,
    page_size: int | None = None,
    return_values: bool = False,
    return_counts: bool = False,
    out: Tensor | None = None,
    out_values: Tensor | None = None,
    out_counts: Tensor | None = None,
) -> TopKResult:
    """Select the columns of each row's k largest scores, exactly.

    A row chooses from its window `[start, end)`, clamped to `[0, cols]`. Its first `min(k, end - start)` slots are
    valid and the rest hold -1. Scores rank as NaN > +inf > ... > +0 > -0 > ... > -inf. CUDA tensors run the kernel
    on the current stream with no host sync; CPU tensors run the torch reference.

    Args:
        scores: `[rows, cols]` in fp32, bf16 or fp16, with any row stride and offset. Never written.
        seq_lens: Where rows end, or None for whole rows. With shape `[batch]`, row r ends at
            `(seq_lens[r // next_n] - next_n + r % next_n + 1) // compress_ratio`. With shape `[batch, next_n]`
            every row has its own length, which is only divided.
        k: From 1 to 4096. It may exceed `cols`.
        starts: `[rows]`, the first column of each window.
        next_n: Rows per request, for speculative decoding.
        compress_ratio: Tokens per column.
        deterministic: Slots ascend by column, and a row's output depends on that row alone.
        ties: Whether the "first" or the "last" columns win ties at the cutoff in a deterministic call.
        offsets: `[rows]`. A chosen column c is written as `p = c + offsets[r]`.
        page_table: `[batch, pages]` or `[rows, pages]`. With it, p is written as
            `page_table[request, p // page_size] * page_size + p % page_size`, or as -1 outside the table.
        page_size: Positions per page. It goes with `page_table`.
        return_values: Also return the chosen scores. They carry gradients as those of `torch.topk` do.
        return_counts: Also return each row's number of valid slots.
        out: An int32 `[rows, k]` buffer for the indices.
        out_values: A `[rows, k]` buffer for the values. It implies `return_values`.
        out_counts: An int32 `[rows]` buffer for the counts. It implies `return_counts`.

    Raises:
        TypeError, ValueError: An argument is outside the contract. Nothing was launched.
    """
    call = Call(
        scores, seq_lens, k, starts, next_n, compress_ratio, bool(deterministic), ties, offsets, page_table, page_size
    )
    rows = validate(call)
    indices = _buffer("out", out, (rows, k), torch.int32, scores)
    values = counts = None
    if return_counts or out_counts is not None:
        counts = _buffer("out_counts", out_counts, (rows,), torch.int32, scores)
    if return_values or out_values is not None:
        if scores.requires_grad and torch.is_grad_enabled():
            if out_values is not None:
                raise ValueError("out_values cannot carry gradients: pass return_values=True, or detach the scores")
            return _top_k_with_gradients(call, indices, counts)
        values = _buffer("out_values", out_values, (rows, k), scores.dtype, scores)
    result = TopKResult(indices, values, counts)
    dispatch.run(call, result)
    return result


def _buffer(name: str, given: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype, scores: Tensor) -> Tensor:
    if given is None:
        return scores.new_empty(shape, dtype=dtype)
    validate_buffer(name, given, shape, dtype, scores)
    return given


def _top_k_with_gradients(call: Call, indices: Tensor, counts: Tensor | None) -> TopKResult:
    """The backward pass needs plain columns, so the values and the paging come from torch here."""
    dispatch.run(call._replace(offsets=None, page_table=None, page_size=None), TopKResult(indices, None, counts))
    values = reference.gather_values(call.scores, indices)
    if call.offsets is not None or call.page_table is not None:
        indices.copy_(reference.locate(call, indices))
    return TopKResult(indices, values, counts)
