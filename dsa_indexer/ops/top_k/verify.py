"""Decides whether a result is one that the contract allows, and says what is wrong with it if not."""

from collections import Counter

import torch
from torch import Tensor

from dsa_indexer.ops.operator import Fault
from dsa_indexer.ops.placement import locate, origins
from dsa_indexer.ops.results import AnyResult, TopKOutputs, rows_of
from dsa_indexer.ops.top_k import reference
from dsa_indexer.ops.top_k.call import Call

_WRONG_VALUE = "a value is not its column's score"


def find_fault(call: Call, result: AnyResult, expected: AnyResult | None = None) -> Fault | None:
    """The first wrong row of `result`, or None. `expected` is `reference.top_k(call)`, if already at hand.

    Unless the call is deterministic, a kernel may choose among ties and order its slots as it likes.
    """
    expected = TopKOutputs(*(expected or reference.outputs(call)))
    result, expected = TopKOutputs(*result), expected._replace(columns=expected.indices)  # for its shape alone
    for name, got, wanted in zip(TopKOutputs._fields, result, expected, strict=True):
        if got is not None and wanted is not None and got.shape != wanted.shape:
            return Fault(0, f"{name} has shape {list(got.shape)}, not {list(wanted.shape)}")
    for rows, part in reference.row_chunks(call):
        if fault := _find_in_chunk(part, rows_of(result, rows), rows_of(expected, rows)):
            return fault._replace(row=rows.start + fault.row)
    return None


def _find_in_chunk(call: Call, result: TopKOutputs, expected: TopKOutputs) -> Fault | None:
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


def _absolute(call: Call, columns: Tensor) -> Tensor:
    origin = origins(call)
    return columns if origin is None else (columns + origin).where(columns >= 0, columns)


def _judge_columns(call: Call, result: TopKOutputs, expected: TopKOutputs, valid: Tensor) -> dict[str, Tensor]:
    """Plain columns are judged by the scores that they point at."""
    assert expected.values is not None
    indices = result.indices
    start, end = reference.windows(call)
    inside = (indices >= start[:, None]) & (indices < end[:, None])
    values = reference.gather_values(call.scores.detach(), indices.masked_fill(~inside, -1))
    ordered = indices.sort().values
    wrong = {
        "a valid slot holds no column of the window": valid & ~inside,
        "a column is chosen twice": (ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0),
        "the chosen scores are not the largest": _differ_as_sets(tie_keys(values), tie_keys(expected.values)),
    }
    if result.values is not None:
        wrong[_WRONG_VALUE] = reference.order_keys(result.values) != reference.order_keys(values)
    return wrong


def _judge_locations(call: Call, result: TopKOutputs, expected: TopKOutputs, valid: Tensor) -> dict[str, Tensor]:
    """A page table cannot be undone, so a row is compared with the reference's, then with its scores if need be."""
    assert expected.values is not None
    other_set = _differ_as_sets(result.indices, expected.indices).any(1, keepdim=True)
    wrong = {"the slots are not those of the largest scores": other_set}
    if result.values is not None:
        pairs = _pair(result.indices, reference.order_keys(result.values))
        expected_pairs = _pair(expected.indices, reference.order_keys(expected.values))
        wrong[_WRONG_VALUE] = ~other_set & _differ_as_sets(pairs, expected_pairs) | ~valid & ~result.values.isneginf()
    start, end = reference.windows(call)
    for row in other_set.flatten().nonzero().flatten().tolist():
        best = expected.values[row, valid[row]]
        if not _differs_only_in_ties(call, result, best, row, int(start[row]), int(end[row])):
            break  # only the first wrong row is reported
        other_set[row] = False
    return wrong


def _differs_only_in_ties(call: Call, result: TopKOutputs, best: Tensor, row: int, start: int, end: int) -> bool:
    """Whether the row holds all that lies above the cutoff, and otherwise only what lies at it."""
    count = len(best)
    if count == 0:
        return False
    chosen = result.indices[row, :count]
    if result.values is not None:
        chosen = _pair(chosen, reference.order_keys(result.values[row, :count]))
    cutoff, placement = tie_keys(best).min(), reference.with_placement_of(call, slice(row, row + 1))
    required: Counter[int] = Counter()
    allowed: Counter[int] = Counter()
    for column, scores in reference.column_chunks(call.scores[row, start:end].detach()):
        window, keys = locate(placement, start + column[None])[0], tie_keys(scores)
        if result.values is not None:
            window = _pair(window, reference.order_keys(scores))
        required.update(window[keys > cutoff].tolist())
        allowed.update(window[(keys >= cutoff) & torch.isin(window, chosen)].tolist())
    return required <= Counter(chosen.tolist()) <= allowed


def tie_keys(scores: Tensor) -> Tensor:
    """Order keys under which the two zeros are equal."""
    return reference.order_keys(scores + 0)


def _pair(indices: Tensor, keys: Tensor) -> Tensor:
    return indices.long() * 2**32 + keys


def _differ_as_sets(first: Tensor, second: Tensor) -> Tensor:
    return first.sort().values != second.sort().values
