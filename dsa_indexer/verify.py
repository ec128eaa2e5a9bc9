"""Decides whether a result is one that the contract allows, and says what is wrong with it if not."""

from typing import NamedTuple

import torch
from torch import Tensor

from dsa_indexer import reference
from dsa_indexer.call import Call, TopKResult


class Fault(NamedTuple):
    row: int
    reason: str

    def __str__(self) -> str:
        return f"row {self.row}: {self.reason}"


def find_fault(call: Call, result: TopKResult, expected: TopKResult | None = None) -> Fault | None:
    """The first wrong row of `result`, or None. `expected` is `reference.top_k(call)`, if already at hand.

    Plain columns are judged by their scores, so any kernel may choose among ties and order its slots as it likes.
    Offsets and page tables cannot be undone in general, so a call with them must give the reference's set.
    """
    expected = expected or reference.top_k(call)
    assert expected.values is not None and expected.counts is not None
    indices = result.indices
    valid = torch.arange(call.k, device=indices.device) < expected.counts[:, None]
    wrong = {"a slot past the window's length is not -1": ~valid & (indices != -1)}
    if call.offsets is None and call.page_table is None:
        start, end = reference.windows(call)
        inside = (indices >= start[:, None]) & (indices < end[:, None])
        values = reference.gather_values(call.scores.detach(), indices.masked_fill(~inside, -1))
        ordered = indices.sort().values
        wrong["a valid slot holds no column of the window"] = valid & ~inside
        wrong["a column is chosen twice"] = (ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)
        wrong["the chosen scores are not the largest"] = _ranked(values + 0) != _ranked(expected.values + 0)
        if result.values is not None:
            keys = reference.order_keys
            wrong["a value is not its column's score"] = keys(result.values) != keys(values)
    else:
        wrong["the slots are not those of the largest scores"] = indices.sort().values != expected.indices.sort().values
        if result.values is not None:
            wrong["a value is not its column's score"] = _paired(result) != _paired(expected)
    if call.deterministic:
        wrong["the slots differ from the deterministic answer"] = indices != expected.indices
    if result.counts is not None:
        wrong["the count is not the number of valid slots"] = (result.counts != expected.counts)[:, None]
    faults = [Fault(int(slots.any(1).nonzero()[0]), reason) for reason, slots in wrong.items() if slots.any()]
    return min(faults, key=lambda fault: fault.row, default=None)


def _ranked(values: Tensor) -> Tensor:
    """Sorted keys. Callers add 0 first, which makes the two zeros equal."""
    return reference.order_keys(values).sort().values


def _paired(result: TopKResult) -> Tensor:
    """Each row's (index, value) pairs, in an order that does not depend on the slots'."""
    assert result.values is not None
    return (result.indices.long() * 2**32 + reference.order_keys(result.values)).sort().values
