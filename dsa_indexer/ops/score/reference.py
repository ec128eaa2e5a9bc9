"""The contract in plain torch. It answers for CPU tensors and is what the kernel is checked against.

It works in fp64, on chunks of rows and keys, so it needs some 100 MB beside its output at any shape.
"""

import itertools
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from dsa_indexer.ops.calls import ScoreCall, ScoreResult, count_key_sets, result_shape, shape_of
from dsa_indexer.ops.operator import Fault
from dsa_indexer.ops.paging import entries, table_rows
from dsa_indexer.ops.score.mxfp4 import widen
from dsa_indexer.ops.score.widening import MXFP4_DTYPE
from dsa_indexer.ops.windows import bounds

_CHUNK_ITEMS = 2**22
_CHUNK_COLS = 4096
_BITS = {1: torch.uint8, 2: torch.int16}

_Convert = Callable[[Tensor], Tensor]


class _Keys(NamedTuple):
    """The keys at some columns, for each of some requests."""

    vectors: Tensor
    scales: Tensor | None
    exists: Tensor


@torch.no_grad()
def write_scores(call: ScoreCall, out: Tensor, convert: _Convert = Tensor.double) -> Tensor:
    """Write the windows of `out` or its `columns`, in its dtype, and return it. Every input goes through `convert`."""
    if not out.numel():
        return out
    return _write_windows(call, out, convert) if call.columns is None else _write_columns(call, out, convert)


def _write_windows(call: ScoreCall, out: Tensor, convert: _Convert) -> Tensor:
    rows, cols = out.shape
    _, heads, dim = call.queries.shape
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
        own_weights = None if weights is None else weights[chunk]
        for columns in _slices(int(start[chunk].min()), int(end[chunk].max()), _CHUNK_COLS):
            column = torch.arange(columns.start, columns.stop, device=out.device)
            values = _scores_of(own_queries, own_weights, _keys_at(call, chunk[0], column[None]), convert)
            target = scores[(*chunk, columns)]
            target.copy_(values.to(out.dtype).where((column >= start[chunk]) & (column < end[chunk]), target))
    return out


def _write_columns(call: ScoreCall, out: Tensor, convert: _Convert) -> Tensor:
    rows, slots = out.shape
    _, heads, dim = call.queries.shape
    row_step = _CHUNK_ITEMS // (min(slots, _CHUNK_COLS) * max(heads, dim))
    windows = bounds(call, *shape_of(call), out.device)
    for own_rows, own_slots in itertools.product(_slices(0, rows, row_step), _slices(0, slots, _CHUNK_COLS)):
        weights = None if call.weights is None else call.weights[own_rows, None]
        keys = _listed_keys(call, windows, own_rows, own_slots)
        out[own_rows, own_slots] = _scores_of(convert(call.queries[own_rows, None]), weights, keys, convert)[:, 0]
    return out


def _scores_of(queries: Tensor, weights: Tensor | None, keys: _Keys, convert: _Convert) -> Tensor:
    """Score converted queries of `[requests, rows, heads, dim]` on each request's keys."""
    terms = (queries.flatten(1, 2) @ convert(keys.vectors).mT).unflatten(1, queries.shape[1:3]).relu_()
    sums = _sum_heads(terms if weights is None else terms.mul_(convert(weights)[..., None]))
    scaled = sums if keys.scales is None else sums * convert(keys.scales)[:, None]
    return scaled.where(keys.exists[:, None], -torch.inf)


def _sum_heads(terms: Tensor) -> Tensor:
    """Sum `terms` over dimension 2, overwriting them. `sum` would add in an order that depends on a column's place."""
    while (heads := terms.shape[2]) > 1:
        terms[:, :, : heads // 2].add_(terms[:, :, heads - heads // 2 :])
        terms = terms[:, :, : heads - heads // 2]
    return terms[:, :, 0] + 0  # a sum of zeros is +0


def _keys_at(call: ScoreCall, requests: slice | Tensor, columns: Tensor) -> _Keys:
    """Fetch some requests' keys at `columns`, which has a row for each of them or one for all."""
    keys, scales = call.keys, call.key_scales
    if call.key_table is None:
        place: tuple[Tensor, ...] = (columns,)
        exists = torch.ones_like(columns, dtype=torch.bool)
    else:
        pages, page_size, _ = keys.shape
        table_row = table_rows(call.key_table, call.requests, count_key_sets(call))[requests]
        page = entries(call.key_table, table_row[:, None], columns // page_size)
        exists = (page >= 0) & (page < pages)
        place = (page.where(exists, 0), columns % page_size)
    if not len(keys):
        return _Keys(call.queries.new_zeros(*exists.shape, call.queries.shape[2]), None, exists)
    gathered = keys.view(_BITS[keys.itemsize])[place].view(keys.dtype)  # torch cannot index FP8 everywhere
    if keys.dtype is MXFP4_DTYPE and scales is not None:
        return _Keys(*widen(gathered, scales.view(torch.uint8)[place]), exists)
    return _Keys(gathered, None if scales is None else scales[place], exists)


def _listed_keys(call: ScoreCall, windows: tuple[Tensor, Tensor], rows: slice, slots: slice | Tensor) -> _Keys:
    """Fetch the keys that some rows' `columns` name in some slots. Those outside the windows do not exist."""
    assert call.columns is not None
    columns = call.columns[rows, slots].long()
    start, end = (bound[rows, None] for bound in windows)
    inside = (columns >= start) & (columns < end)
    requests = torch.arange(rows.start, rows.stop, device=columns.device) // (len(call.queries) // count_key_sets(call))
    keys = _keys_at(call, requests, columns.where(inside, 0))
    return keys._replace(exists=keys.exists & inside)


def _slices(start: int, end: int, step: int) -> list[slice]:
    return [slice(first, min(first + step, end)) for first in range(start, end, step)]


# exact:      for inputs on which no sum rounds, in any order.
# contract:   for long rows of normal inputs, a share of the row's largest score.
# magnitudes: a share of what the score would be if nothing cancelled. It takes rounding errors to have random signs.
Accuracy = Literal["exact", "contract", "magnitudes"]

# By the bytes of an item. Hopper's tensor cores sum FP8 products in some 14 bits.
_SHARE_OF_LARGEST = {1: 1e-3, 2: 1e-4}
_SHARE_OF_MAGNITUDE = {1: 2**-9, 2: 2**-16}


_FP32_MAX = torch.finfo(torch.float32).max
_FP32_STEP = 2.0**-149  # between neighbouring subnormals
_PRODUCTS_PER_ROUNDING = 8  # tensor cores round a running sum to fp32 at most this often


class ExpectedScores(NamedTuple):
    scores: Tensor  # fp64
    tolerance: Tensor | None  # for each score or each row, or None if the scores must be exact
    inside: Tensor  # whether a score lies in its row's window. At given `columns`, all count as inside.


def expected_scores(call: ScoreCall, accuracy: Accuracy = "magnitudes") -> ExpectedScores:
    """Compute what `find_score_fault` compares with, once for any number of results."""
    rows, cols = result_shape(call)
    device = call.queries.device
    scores = write_scores(call, torch.zeros(rows, cols, dtype=torch.float64, device=device))
    tolerance = None
    if accuracy == "contract" and cols:
        largest = scores.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True)
        tolerance = _SHARE_OF_LARGEST[call.queries.itemsize] * largest
    elif accuracy == "magnitudes":
        magnitudes = write_scores(call, torch.zeros_like(scores), lambda inputs: inputs.double().abs())
        tolerance = magnitudes.mul_(_SHARE_OF_MAGNITUDE[call.queries.itemsize])
    if call.columns is not None:
        return ExpectedScores(scores, tolerance, torch.ones_like(scores, dtype=torch.bool))
    start, end = bounds(call, rows, cols, device)
    column = torch.arange(cols, device=device)
    return ExpectedScores(scores, tolerance, (column >= start[:, None]) & (column < end[:, None]))


def find_score_fault(
    call: ScoreCall, result: ScoreResult, expected: ExpectedScores | None = None, outside: float = -math.inf
) -> Fault | None:
    """Return the first wrong score, or None. Around the windows there must be `outside`, such as what `out` held."""
    expected = expected or expected_scores(call)
    if result.scores.shape != expected.scores.shape:
        return Fault(0, f"the scores have shape {list(result.scores.shape)}, not {list(expected.scores.shape)}")
    differs = _differing(result.scores, expected, outside)
    tolerance = None if expected.tolerance is None else expected.tolerance.expand_as(differs)
    _, heads, dim = call.queries.shape
    for row in differs.any(1).nonzero().flatten().tolist():
        for columns in differs[row].nonzero().flatten().split(_CHUNK_ITEMS // (heads * dim)):
            if tolerance is not None:
                explained = _fp32_can_give(call, row, columns, result.scores[row, columns], tolerance[row, columns])
                columns = columns[~(explained & expected.inside[row, columns])]
            if len(columns):
                column = int(columns[0])
                place = "column" if call.columns is None else "slot"
                found = f"{place} {column} is {float(result.scores[row, column]):.9g}"
                others = f"({int(differs.sum())} differ in all)"
                if not expected.inside[row, column]:
                    return Fault(row, f"{found}, though it is outside the window {others}")
                allowed = 0.0 if tolerance is None else float(tolerance[row, column])
                wanted = float(expected.scores[row, column])
                return Fault(row, f"{found}, not {wanted:.9g} within {allowed:.3g} {others}")
    return None


def _differing(scores: Tensor, expected: ExpectedScores, outside: float) -> Tensor:
    """Mark the scores that are neither the expected ones, rounded to fp32, nor within the tolerance of them."""
    rows, cols = scores.shape
    differs = torch.empty_like(expected.inside)
    for chunk in _slices(0, rows, max(_CHUNK_ITEMS // max(cols, 1), 1)):
        got = scores[chunk]
        wanted = expected.scores[chunk]
        matches = (got == wanted.float()) | (got.isnan() & wanted.isnan())
        if expected.tolerance is not None:
            matches |= ((got - wanted).abs() <= expected.tolerance[chunk]) & got.isfinite() & wanted.isfinite()
        differs[chunk] = ~torch.where(expected.inside[chunk], matches, got == outside)
    return differs


def _fp32_can_give(call: ScoreCall, row: int, columns: Tensor, got: Tensor, tolerance: Tensor) -> Tensor:
    """Mark the scores of a row that overflow or underflow on the way explains, though fp64 gives another.

    A kernel holds each dot product, and then their weighted sum, in fp32. Where neither comes near the ends of its
    range, this allows nothing beyond `tolerance`.
    """
    if call.columns is None:
        request = row // (len(call.queries) // count_key_sets(call))
        keys, scales, exists = _keys_at(call, slice(request, request + 1), columns[None])
    else:
        windows = bounds(call, *shape_of(call), got.device)
        keys, scales, exists = _listed_keys(call, windows, slice(row, row + 1), columns)
    products = keys[0, :, None].double() * call.queries[row].double()  # [columns, heads, dim]
    heads = products.shape[1]
    weights = products.new_ones(heads) if call.weights is None else call.weights[row].double()
    scales = products.new_ones(len(columns)) if scales is None else scales[0].double()
    positive = weights.clamp(min=0)
    negative = weights.clamp(max=0)
    dots = _bound_dots(products, _SHARE_OF_MAGNITUDE[call.queries.itemsize])

    # Each step of the weighted sum, and the scaling, may round to a subnormal.
    sum_error = _FP32_STEP * (heads + dots.highest.sum(1))
    lowest_sum = dots.lowest @ positive + dots.highest @ negative - sum_error
    highest_sum = dots.highest @ positive + dots.lowest @ negative + sum_error
    ends = torch.stack([lowest_sum, highest_sum]) * scales
    lowest = ends.amin(0) - tolerance - _FP32_STEP
    highest = ends.amax(0) + tolerance + _FP32_STEP

    # The heads may be summed in any order, so the terms of one sign may come first.
    terms = (dots.largest * weights).nan_to_num(0, math.inf, -math.inf)
    sum_rises = terms.clamp(min=0).sum(1) >= _FP32_MAX
    sum_falls = terms.clamp(max=0).sum(1) <= -_FP32_MAX
    nan_term = dots.can_be_nan | (dots.largest.isinf() & (weights == 0))
    can_be_nan = nan_term.any(1) | (sum_rises & sum_falls) | ((sum_rises | sum_falls) & (scales == 0))
    can_rise = (sum_rises & (scales > 0)) | (sum_falls & (scales < 0)) | (highest >= _FP32_MAX)
    can_fall = (sum_falls & (scales > 0)) | (sum_rises & (scales < 0)) | (lowest <= -_FP32_MAX)

    explained = got.isfinite() & dots.can_be_finite.all(1) & (got >= lowest) & (got <= highest)
    explained |= (got.isnan() & can_be_nan) | (got.isposinf() & can_rise) | (got.isneginf() & can_fall)
    has_nan_input = products.isnan().any(2).any(1) | weights.isnan().any() | scales.isnan()
    return explained & exists[0] & ~has_nan_input


class _DotBounds(NamedTuple):
    """What fp32 can make of each dot product, after the ReLU."""

    can_be_finite: Tensor
    lowest: Tensor  # of the finite outcomes, but for the ordinary rounding errors
    highest: Tensor
    largest: Tensor  # of all outcomes, with those errors. It may be infinite.
    can_be_nan: Tensor


def _bound_dots(products: Tensor, rounding_share: float) -> _DotBounds:
    """Bound the sums of exact fp64 `products` over their last dimension, as tensor cores compute them."""
    dots = products.sum(-1)
    gains = products.clamp(min=0).sum(-1)
    losses = products.clamp(max=0).sum(-1)
    rounding = (rounding_share * (gains - losses)).nan_to_num(0, 0, 0)
    can_rise = gains + rounding >= _FP32_MAX
    can_fall = losses - rounding <= -_FP32_MAX

    # Near zero, tensor cores cut each product short at half a step or finer, and each running sum at a whole step.
    cut = products.fmod(_FP32_STEP / 2).nan_to_num(0)
    steps = _FP32_STEP * products.shape[-1] / _PRODUCTS_PER_ROUNDING
    lowest = (dots - cut.clamp(min=0).sum(-1) - steps).relu()
    highest = (dots - cut.clamp(max=0).sum(-1) + steps).relu()

    # A sum that reaches -inf stays there, and the ReLU makes it 0 whatever it should have been. That would excuse
    # nearly any finite score if it were allowed in any order, so it is allowed in the vector's order alone.
    deepest = torch.minimum(products.cumsum(-1).amin(-1), products.amin(-1))
    can_vanish = deepest - rounding <= -_FP32_MAX
    fits = dots - rounding <= _FP32_MAX
    return _DotBounds(
        can_be_finite=fits | can_vanish,
        lowest=lowest.where(fits & ~can_vanish, 0),
        highest=highest.where(fits, 0),
        largest=(dots + rounding).relu().masked_fill(can_rise, math.inf),
        can_be_nan=can_rise & can_fall,
    )
