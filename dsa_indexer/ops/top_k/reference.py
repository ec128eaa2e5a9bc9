"""The contract in plain torch. It answers for CPU tensors and is what the kernel is checked against."""

from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor

from dsa_indexer.ops.calls import TopKCall
from dsa_indexer.ops.dispatch import carries_gradients
from dsa_indexer.ops.operator import Fault
from dsa_indexer.ops.paging import from_origins, locate, origins, table_rows
from dsa_indexer.ops.results import AnyResult, TopKOutputs, TopKResult, rows_of
from dsa_indexer.ops.windows import bounds, with_bounds

# Scores at a time, since the temporaries take some 40 bytes each. A GPU needs large chunks to be busy.
_CHUNK_SCORES = 2**20
_GPU_CHUNK_SCORES = 2**24
_BITS = {4: torch.int32, 2: torch.int16}


def top_k_reference(call: TopKCall) -> TopKResult:
    """The one answer that `deterministic=True` allows, with values and counts, on the scores' device."""
    return TopKResult(*top_k_outputs(call)[:3])


def top_k_outputs(call: TopKCall) -> TopKOutputs:
    """That answer, with its plain columns too."""
    (rows, cols), new = call.scores.shape, call.scores.new_empty
    indices, plain = new((rows, call.k), dtype=torch.int32), new((rows, call.k), dtype=torch.int32)
    values, counts = new((rows, call.k)), new(rows, dtype=torch.int32)
    for chunk, part in row_chunks(call):
        start, end = top_k_windows(part)
        columns = start.new_full((len(start), call.k), -1)
        columns[:, :cols] = _choose(part.scores.detach(), start, end, call.k, call.ties, call.drop_masked)
        indices[chunk], values[chunk] = locate(part, columns), gather_values(part.scores, columns)
        counts[chunk], plain[chunk] = (columns >= 0).sum(1), from_origins(part, columns)
    return TopKOutputs(indices, values, counts, plain)


def fill_reference(call: TopKCall, result: AnyResult) -> None:
    """Write that answer into the buffers that `result` has."""
    for buffer, answer in zip(TopKOutputs(*result), top_k_outputs(call), strict=True):
        if buffer is not None and answer is not None:
            buffer.copy_(answer)


def row_chunks(call: TopKCall) -> Iterator[tuple[slice, TopKCall]]:
    """The call cut into calls of a few rows each, with the place of those rows."""
    rows, cols = call.scores.shape
    step = max(1, _chunk_scores(call.scores) // max(cols, call.k))
    if rows <= step:
        yield slice(0, rows), call
        return
    start, end = top_k_windows(call)
    for first in range(0, rows, step):
        chunk = slice(first, min(first + step, rows))
        part = with_bounds(with_placement_of(call, chunk), start[chunk], end[chunk])
        yield chunk, part._replace(scores=call.scores[chunk])


def column_chunks(scores: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Column numbers and their scores: all at once, but for a row that is longer than a chunk by itself."""
    cols, step = scores.shape[-1], _chunk_scores(scores)
    for first in range(0, max(cols, 1), step):
        yield torch.arange(first, min(first + step, cols), device=scores.device), scores[..., first : first + step]


def with_placement_of(call: TopKCall, rows: slice) -> TopKCall:
    """`call` with the starts, the offsets and the pages of some rows, for `locate`."""
    table = call.page_table
    requests = None if table is None else table_rows(table, call.requests, len(call.scores))
    starts, offsets, requests = (None if each is None else each[rows] for each in (call.starts, call.offsets, requests))
    return call._replace(starts=starts, offsets=offsets, requests=requests)


def top_k_windows(call: TopKCall, cols: int | None = None) -> tuple[Tensor, Tensor]:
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


_WRONG_VALUE = "a value is not its column's score"


def find_top_k_fault(call: TopKCall, result: AnyResult, expected: AnyResult | None = None) -> Fault | None:
    """The first wrong row of `result`, or None. `expected` is `reference.top_k(call)`, if already at hand.

    Unless the call is deterministic, a kernel may choose among ties and order its slots as it likes.
    """
    expected = TopKOutputs(*(expected or top_k_outputs(call)))
    result, expected = TopKOutputs(*result), expected._replace(columns=expected.indices)  # for its shape alone
    for name, got, wanted in zip(TopKOutputs._fields, result, expected, strict=True):
        if got is not None and wanted is not None and got.shape != wanted.shape:
            return Fault(0, f"{name} has shape {list(got.shape)}, not {list(wanted.shape)}")
    for rows, part in row_chunks(call):
        if fault := _find_in_chunk(part, rows_of(result, rows), rows_of(expected, rows)):
            return fault._replace(row=rows.start + fault.row)
    return None


def _find_in_chunk(call: TopKCall, result: TopKOutputs, expected: TopKOutputs) -> Fault | None:
    assert expected.counts is not None
    valid = torch.arange(call.k, device=result.indices.device) < expected.counts[:, None]
    wrong = {"a slot past the window's length is not -1": ~valid & (result.indices != -1)}
    if result.columns is not None:
        columns = _absolute(call, result.columns)
        wrong["a plain column past the window's length is not -1"] = ~valid & (result.columns != -1)
        wrong |= _judge_columns(call, result._replace(indices=columns), expected, valid)
        wrong["a slot is not where its plain column lies"] = result.indices != locate(call, columns)
    elif call.offsets is None and call.page_table is None:
        wrong |= _judge_columns(call, result._replace(indices=_absolute(call, result.indices)), expected, valid)
    else:
        wrong |= _judge_locations(call, result, expected, valid)
    if call.deterministic:
        wrong["the slots differ from the deterministic answer"] = result.indices != expected.indices
    if result.counts is not None:
        wrong["the count is not the number of valid slots"] = (result.counts != expected.counts)[:, None]
    if not torch.stack([slots.any() for slots in wrong.values()]).any():  # one wait for the GPU, not one for each
        return None
    faults = [Fault(int(slots.any(1).nonzero()[0]), reason) for reason, slots in wrong.items() if slots.any()]
    return min(faults, key=lambda fault: fault.row)


def _absolute(call: TopKCall, columns: Tensor) -> Tensor:
    origin = origins(call)
    return columns if origin is None else (columns + origin).where(columns >= 0, columns)


def _judge_columns(call: TopKCall, result: TopKOutputs, expected: TopKOutputs, valid: Tensor) -> dict[str, Tensor]:
    """Plain columns are judged by the scores that they point at."""
    assert expected.values is not None
    indices = result.indices
    start, end = top_k_windows(call)
    inside = (indices >= start[:, None]) & (indices < end[:, None])
    values = gather_values(call.scores.detach(), indices.masked_fill(~inside, -1))
    ordered = indices.sort().values
    wrong = {
        "a valid slot holds no column of the window": valid & ~inside,
        "a column is chosen twice": (ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0),
        "the chosen scores are not the largest": _differ_as_sets(tie_keys(values), tie_keys(expected.values)),
    }
    if result.values is not None:
        wrong[_WRONG_VALUE] = order_keys(result.values) != order_keys(values)
    return wrong


def _judge_locations(call: TopKCall, result: TopKOutputs, expected: TopKOutputs, valid: Tensor) -> dict[str, Tensor]:
    """A page table cannot be undone, so a row is compared with the reference's, then with its scores if need be."""
    assert expected.values is not None
    other_set = _differ_as_sets(result.indices, expected.indices).any(1, keepdim=True)
    wrong = {"the slots are not those of the largest scores": other_set}
    if result.values is not None:
        pairs = _pair(result.indices, order_keys(result.values))
        expected_pairs = _pair(expected.indices, order_keys(expected.values))
        wrong[_WRONG_VALUE] = ~other_set & _differ_as_sets(pairs, expected_pairs) | ~valid & ~result.values.isneginf()
    start, end = top_k_windows(call)
    for row in other_set.flatten().nonzero().flatten().tolist():
        best = expected.values[row, valid[row]]
        if not _differs_only_in_ties(call, result, best, row, int(start[row]), int(end[row])):
            break  # only the first wrong row is reported
        other_set[row] = False
    return wrong


def _differs_only_in_ties(call: TopKCall, result: TopKOutputs, best: Tensor, row: int, start: int, end: int) -> bool:
    """Whether the row holds all that lies above the cutoff, and otherwise only what lies at it."""
    count = len(best)
    if count == 0:
        return False
    chosen = result.indices[row, :count]
    if result.values is not None:
        chosen = _pair(chosen, order_keys(result.values[row, :count]))
    cutoff, placement = tie_keys(best).min(), with_placement_of(call, slice(row, row + 1))
    required: Counter[int] = Counter()
    allowed: Counter[int] = Counter()
    for column, scores in column_chunks(call.scores[row, start:end].detach()):
        window, keys = locate(placement, start + column[None])[0], tie_keys(scores)
        if result.values is not None:
            window = _pair(window, order_keys(scores))
        required.update(window[keys > cutoff].tolist())
        allowed.update(window[(keys >= cutoff) & torch.isin(window, chosen)].tolist())
    return required <= Counter(chosen.tolist()) <= allowed


def tie_keys(scores: Tensor) -> Tensor:
    """Order keys under which the two zeros are equal."""
    return order_keys(scores + 0)


def _pair(indices: Tensor, keys: Tensor) -> Tensor:
    return indices.long() * 2**32 + keys


def _differ_as_sets(first: Tensor, second: Tensor) -> Tensor:
    return first.sort().values != second.sort().values
