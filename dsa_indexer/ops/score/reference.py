"""The contract in plain torch. It answers for CPU tensors and is what the kernel is checked against.

It works in fp64, on chunks of rows and keys, so it needs some 100 MB beside its output at any shape.
"""

import itertools
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from dsa_indexer.ops.calls import ScoreCall, ScoreResult, count_key_sets, shape_of
from dsa_indexer.ops.operator import Fault
from dsa_indexer.ops.paging import entries, table_rows
from dsa_indexer.ops.windows import bounds

_CHUNK_ITEMS = 2**22
_CHUNK_COLS = 4096
_BITS = {1: torch.uint8, 2: torch.int16}


@torch.no_grad()
def write_windows(call: ScoreCall, out: Tensor, convert: Callable[[Tensor], Tensor] = Tensor.double) -> Tensor:
    """Write the windows of `out`, in its own dtype, and return it. Every input passes through `convert`."""
    (rows, cols), (_, heads, dim) = out.shape, call.queries.shape
    if not rows or not cols:
        return out
    requests = count_key_sets(call)
    by_request = (requests, rows // requests)
    start, end = (bound.view(*by_request, 1) for bound in bounds(call, rows, cols, out.device))
    queries, scores = call.queries.unflatten(0, by_request), out.unflatten(0, by_request)
    weights = None if call.weights is None else call.weights.unflatten(0, by_request)

    width = max(min(cols, _CHUNK_COLS), dim)
    row_step = min(by_request[1], _CHUNK_ITEMS // (width * heads))
    request_step = _CHUNK_ITEMS // (width * max(row_step * heads, dim))
    for chunk in itertools.product(_slices(0, requests, request_step), _slices(0, by_request[1], row_step)):
        own_queries = convert(queries[chunk])
        for columns in _slices(int(start[chunk].min()), int(end[chunk].max()), _CHUNK_COLS):
            column = torch.arange(columns.start, columns.stop, device=out.device)
            keys, scales, exists = _keys_at(call, chunk[0], column)
            terms = (own_queries.flatten(1, 2) @ convert(keys).mT).unflatten(1, (-1, heads)).relu_()
            sums = _sum_heads(terms if weights is None else terms.mul_(convert(weights[chunk])[..., None]))
            values = (sums if scales is None else sums * convert(scales)[:, None]).where(exists[:, None], -torch.inf)
            target = scores[(*chunk, columns)]
            target.copy_(values.to(out.dtype).where((column >= start[chunk]) & (column < end[chunk]), target))
    return out


def _sum_heads(terms: Tensor) -> Tensor:
    """Over dimension 2, overwriting `terms`. `sum` would add in an order that depends on a column's place."""
    while (heads := terms.shape[2]) > 1:
        terms[:, :, : heads // 2].add_(terms[:, :, heads - heads // 2 :])
        terms = terms[:, :, : heads - heads // 2]
    return terms[:, :, 0] + 0  # a sum of zeros is +0


def _keys_at(call: ScoreCall, requests: slice, column: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
    """For each request and column: its key, its scale, and whether its page exists."""
    keys, scales = call.keys, call.key_scales
    if call.key_table is None:
        place: tuple[Tensor, ...] = (column[None],)
        exists = torch.ones_like(place[0], dtype=torch.bool)
    else:
        pages, page_size, dim = keys.shape
        table_row = table_rows(call.key_table, call.requests, count_key_sets(call))[requests]
        page = entries(call.key_table, table_row[:, None], column // page_size)
        exists = (page >= 0) & (page < pages)
        place = (page.where(exists, 0), column % page_size)
        if not pages:
            keys, scales = keys.new_zeros(1, page_size, dim), None
    gathered = keys.view(_BITS[keys.itemsize])[place].view(keys.dtype)  # torch cannot index FP8 everywhere
    return gathered, None if scales is None else scales[place], exists


def _slices(start: int, end: int, step: int) -> list[slice]:
    return [slice(first, min(first + step, end)) for first in range(start, end, step)]


# exact:      for inputs on which no sum rounds, in any order.
# contract:   for long rows of normal inputs, a share of the row's largest score.
# magnitudes: a share of what the score would be if nothing cancelled. It takes rounding errors to have random signs.
Accuracy = Literal["exact", "contract", "magnitudes"]

# By the bytes of an item. Hopper's tensor cores sum FP8 products in some 14 bits.
_SHARE_OF_LARGEST = {1: 1e-3, 2: 1e-4}
_SHARE_OF_MAGNITUDE = {1: 2**-9, 2: 2**-16}


class ExpectedScores(NamedTuple):
    scores: Tensor  # fp64
    tolerance: Tensor | float
    inside: Tensor  # whether a score lies in its row's window


def expected_scores(call: ScoreCall, accuracy: Accuracy = "magnitudes") -> ExpectedScores:
    (rows, cols), device, item_bytes = shape_of(call), call.queries.device, call.queries.itemsize
    scores = write_windows(call, torch.zeros(rows, cols, dtype=torch.float64, device=device))
    tolerance: Tensor | float = 0.0
    if accuracy == "contract" and cols:
        tolerance = _SHARE_OF_LARGEST[item_bytes] * scores.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True)
    elif accuracy == "magnitudes":
        magnitudes = write_windows(call, torch.zeros_like(scores), lambda inputs: inputs.double().abs())
        tolerance = _SHARE_OF_MAGNITUDE[item_bytes] * magnitudes
    (start, end), column = bounds(call, rows, cols, device), torch.arange(cols, device=device)
    return ExpectedScores(scores, tolerance, (column >= start[:, None]) & (column < end[:, None]))


def find_score_fault(
    call: ScoreCall, result: ScoreResult, expected: ExpectedScores | None = None, outside: float = -math.inf
) -> Fault | None:
    """The first wrong score, or None. Around the windows there must be `outside`, such as what `out` held before."""
    wanted, tolerance, inside = expected or expected_scores(call)
    if result.scores.shape != wanted.shape:
        return Fault(0, f"the scores have shape {list(result.scores.shape)}, not {list(wanted.shape)}")
    got = result.scores.double()
    close = ((got - wanted).abs() <= tolerance) & got.isfinite() & wanted.isfinite()
    wrong = ~torch.where(inside, close | (got == wanted) | (got.isnan() & wanted.isnan()), got == outside)
    if not wrong.any():
        return None
    place = row, column = divmod(int(wrong.flatten().byte().argmax()), wrong.shape[1])
    found, others = f"column {column} is {float(got[place]):.9g}", f"({int(wrong.sum())} wrong in all)"
    if not inside[place]:
        return Fault(row, f"{found}, though it is outside the window {others}")
    allowed = float(torch.as_tensor(tolerance).expand_as(wanted)[place])
    return Fault(row, f"{found}, not {float(wanted[place]):.9g} within {allowed:.3g} {others}")
