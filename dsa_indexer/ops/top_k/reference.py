"""The contract in plain torch. It answers for CPU tensors and is what the kernel is checked against."""

from collections.abc import Iterator

import torch
from torch import Tensor

from dsa_indexer.ops.dispatch import carries_gradients
from dsa_indexer.ops.placement import from_origins, locate
from dsa_indexer.ops.requests import table_rows
from dsa_indexer.ops.results import AnyResult, TopKOutputs, TopKResult
from dsa_indexer.ops.top_k.call import Call
from dsa_indexer.ops.windows import bounds, with_bounds

# Scores at a time, since the temporaries take some 40 bytes each. A GPU needs large chunks to be busy.
_CHUNK_SCORES = 2**20
_GPU_CHUNK_SCORES = 2**24
_BITS = {4: torch.int32, 2: torch.int16}


def top_k(call: Call) -> TopKResult:
    """The one answer that `deterministic=True` allows, with values and counts, on the scores' device."""
    return TopKResult(*outputs(call)[:3])


def outputs(call: Call) -> TopKOutputs:
    """That answer, with its plain columns too."""
    (rows, cols), new = call.scores.shape, call.scores.new_empty
    indices, plain = new((rows, call.k), dtype=torch.int32), new((rows, call.k), dtype=torch.int32)
    values, counts = new((rows, call.k)), new(rows, dtype=torch.int32)
    for chunk, part in row_chunks(call):
        start, end = windows(part)
        columns = start.new_full((len(start), call.k), -1)
        columns[:, :cols] = _choose(part.scores.detach(), start, end, call.k, call.ties, call.drop_masked)
        indices[chunk], values[chunk] = locate(part, columns), gather_values(part.scores, columns)
        counts[chunk], plain[chunk] = (columns >= 0).sum(1), from_origins(part, columns)
    return TopKOutputs(indices, values, counts, plain)


def fill(call: Call, result: AnyResult) -> None:
    """Write that answer into the buffers that `result` has."""
    for buffer, answer in zip(TopKOutputs(*result), outputs(call), strict=True):
        if buffer is not None and answer is not None:
            buffer.copy_(answer)


def row_chunks(call: Call) -> Iterator[tuple[slice, Call]]:
    """The call cut into calls of a few rows each, with the place of those rows."""
    rows, cols = call.scores.shape
    step = max(1, _chunk_scores(call.scores) // max(cols, call.k))
    if rows <= step:
        yield slice(0, rows), call
        return
    start, end = windows(call)
    for first in range(0, rows, step):
        chunk = slice(first, min(first + step, rows))
        part = with_bounds(with_placement_of(call, chunk), start[chunk], end[chunk])
        yield chunk, part._replace(scores=call.scores[chunk])


def column_chunks(scores: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Column numbers and their scores: all at once, but for a row that is longer than a chunk by itself."""
    cols, step = scores.shape[-1], _chunk_scores(scores)
    for first in range(0, max(cols, 1), step):
        yield torch.arange(first, min(first + step, cols), device=scores.device), scores[..., first : first + step]


def with_placement_of(call: Call, rows: slice) -> Call:
    """`call` with the starts, the offsets and the pages of some rows, for `locate`."""
    table = call.page_table
    requests = None if table is None else table_rows(table, call.requests, len(call.scores))
    starts, offsets, requests = (None if each is None else each[rows] for each in (call.starts, call.offsets, requests))
    return call._replace(starts=starts, offsets=offsets, requests=requests)


def windows(call: Call, cols: int | None = None) -> tuple[Tensor, Tensor]:
    """Each row's `[start, end)` as int64, with `0 <= start <= end <= cols`. `cols` defaults to the scores' width."""
    rows, width = call.scores.shape
    return bounds(call, rows, width if cols is None else cols, call.scores.device)


def order_keys(scores: Tensor) -> Tensor:
    """Integers that rank as the scores do: NaN (all equal) > +inf > ... > +0 > -0 > ... > -inf."""
    bits = scores.view(_BITS[scores.element_size()])
    top = torch.iinfo(bits.dtype).max
    return torch.where(bits < 0, bits ^ top, bits).masked_fill(scores.isnan(), top)


def gather_values(scores: Tensor, columns: Tensor) -> Tensor:
    """The scores at `columns`, and -inf where a column is -1. Differentiable."""
    if scores.shape[1] == 0:
        scores = torch.nn.functional.pad(scores, (0, 1))
    if carries_gradients(scores):
        values = scores.gather(1, columns.long().clamp(min=0))
    else:  # as integers, because a 16-bit gather may pass through fp32 and rewrite a NaN's payload
        values = scores.view(_BITS[scores.element_size()]).gather(1, columns.long().clamp(min=0)).view(scores.dtype)
    return values.masked_fill(columns < 0, -torch.inf)


def _chunk_scores(scores: Tensor) -> int:
    return _CHUNK_SCORES if scores.is_cpu else _GPU_CHUNK_SCORES


def _choose(scores: Tensor, start: Tensor, end: Tensor, k: int, ties: str, drop_masked: bool) -> Tensor:
    """The `min(k, cols)` best columns of each window, ascending, then -1."""
    cols, outside = scores.shape[1], torch.iinfo(torch.int64).min
    best = None
    for column, part in column_chunks(scores):
        # The column fills the low half of the rank, so no two are equal and topk has no choice to make.
        rank = order_keys(part).long() * 2**32 + (cols - column if ties == "first" else column)
        rank.masked_fill_((column < start[:, None]) | (column >= end[:, None]), outside)
        if drop_masked:
            rank.masked_fill_(part.isneginf(), outside)
        rank = rank if best is None else torch.cat([best, rank], 1)
        best = rank.topk(min(k, rank.shape[1]), sorted=False).values
    assert best is not None
    low_half = best & (2**32 - 1)
    ascending = (cols - low_half if ties == "first" else low_half).masked_fill(best == outside, cols).sort().values
    return ascending.masked_fill(ascending == cols, -1)
