"""Calls that are hard for the bound by which keys are skipped. Most weights are negative, so that it bites."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from dsa_indexer.gate.cases.index.draw import IndexDraw, index_call, probed
from dsa_indexer.gate.cases.score.draw import paged
from dsa_indexer.kernels.index.config import BAND_ROWS
from dsa_indexer.ops.calls import IndexCall, ScoreCall

_K = 23
_POSITIVE_HEADS = 5
_ROWS = BAND_ROWS + 13  # a whole band, and one that ends within a row tile


def trained_heads(draw: IndexDraw) -> Iterator[IndexCall]:
    """Give most heads a negative weight and a habit of firing or not, in each layout and with padded heads."""
    call = _trained(draw)
    yield from (
        draw.selecting(each, _K)
        for each in (call, paged(draw, call, draw.random.choice((32, 64))), paged(draw, call, 8))
    )
    yield draw.selecting(_trained(draw, heads=draw.configs[0].heads // 2 + 1), _K)


def outlier_channels(draw: IndexDraw) -> Iterator[IndexCall]:
    """Make three channels 20 times the rest, in the keys and then in the queries too. FP8 products then err most."""
    call = _trained(draw)
    gains = torch.ones(draw.dim)
    gains[[0, 37, draw.dim - 1]] = 20
    call = call._replace(keys=(call.keys.float() * gains).to(draw.dtype))
    yield _selecting(call)
    yield _selecting(call._replace(queries=(call.queries.float() * gains).to(draw.dtype)))


def winners_by_a_dropped_head(draw: IndexDraw) -> Iterator[IndexCall]:
    """Make keys that differ only where the lightest head looks, first a negative and then a positive one."""
    for sign in -1, 1:
        call = _trained(draw)
        assert call.weights is not None
        keys, queries = call.keys.float(), call.queries.float()
        keys[::4] = keys[int(_first_row_scores(call).argmax())].clone()
        keys[:, -1] = draw.integers(1, 16, len(keys))
        queries[:] = queries[0].clone()
        queries[:, :, -1] = queries[:, -1] = 0
        queries[:, -1, -1] = 1
        weights = call.weights[:1].repeat(len(queries), 1)
        weights[:, -1] = sign * 2.0**-12
        yield _selecting(_with(call, queries, keys, weights)._replace(key_scales=None))


def winners_by_the_last_bit(draw: IndexDraw) -> Iterator[IndexCall]:
    """Repeat a good key under scales a few bits apart, and then under equal ones, which tie at the threshold."""
    call = _trained(draw)
    assert call.weights is not None and call.key_scales is not None
    keys = call.keys.float()
    keys[::3] = keys[int(_first_row_scores(call).argmax())].clone()
    call = _with(call, call.queries.float()[:1].expand_as(call.queries), keys, call.weights[:1].expand_as(call.weights))
    scales = 1 + draw.integers(0, 8, len(keys)) * 2.0**-23
    yield _selecting(call._replace(key_scales=scales))
    yield from (_selecting(call._replace(key_scales=None))._replace(ties=ties) for ties in ("first", "last"))


def weights_of_one_sign(draw: IndexDraw) -> Iterator[IndexCall]:
    """Make all weights negative, positive and zero, leave them out, and make them tiny and huge."""
    call = _trained(draw)
    assert call.weights is not None
    sizes = call.weights.abs()
    for weights in -sizes, sizes, 0 * sizes, None, call.weights * 1e-38, call.weights * 1e36:
        yield _selecting(call._replace(weights=weights))


def unbounded_scales(draw: IndexDraw) -> Iterator[IndexCall]:
    """Give a few keys a scale that is negative, zero, denormal, infinite, NaN or huge, and then give it to all."""
    call = _trained(draw)
    assert call.key_scales is not None
    for odd in -3.0, 0.0, -0.0, 1e-42, math.inf, math.nan, 3e38:
        scales = call.key_scales.clone()
        scales[5::611] = odd
        yield _selecting(call._replace(key_scales=scales))
    for factor in -1.0, 1e-42, 3e37:
        yield _selecting(call._replace(key_scales=call.key_scales * factor))


def nan_in_a_dropped_head(draw: IndexDraw) -> Iterator[IndexCall]:
    """Put NaN in a head without weight, in a weight and in a key. In 16 bits, let that head's products overflow too."""
    call = _trained(draw)
    assert call.weights is not None
    queries, keys, weights = call.queries.float(), call.keys.float(), call.weights.clone()
    weights[:, -1] = 0
    queries[::5, -1, 3] = weights[7, -2] = keys[100::900, 9] = math.nan
    yield _selecting(_with(call, queries, keys, weights))
    if draw.dtype is torch.bfloat16:
        queries, keys = call.queries.float(), call.keys.float()
        queries[:, :, 0] = keys[:, 0] = 0
        queries[:, -1, 0] = 1e38
        keys[::700, 0] = 16
        yield _selecting(_with(call, queries, keys, weights))
    if draw.dtype.itemsize == 2:
        keys[::700, 0] = -math.inf
        yield _selecting(_with(call, queries, keys, weights))


def cancelling_heads(draw: IndexDraw) -> Iterator[IndexCall]:
    """Give pairs of light heads large parts that cancel within the aggregate, though their rounding errors do not."""
    call = _trained(draw)
    queries, keys = call.queries.float(), call.keys.float()
    pairs = (queries.shape[1] - 16) // 2
    large = 64 * draw.numbers(len(queries), pairs, draw.dim // 2, normal=True)
    queries[:, -2 * pairs :, : draw.dim // 2] = torch.cat([large, -large], 1)
    keys[:, : draw.dim // 2] = keys[:, : draw.dim // 2] / 256
    keys[::97, : draw.dim // 2] = 8 * draw.numbers(len(keys[::97]), draw.dim // 2, normal=True)
    yield _selecting(_with(call, queries, keys, call.weights))


def misleading_probes(draw: IndexDraw) -> Iterator[IndexCall]:
    """Turn just the keys that the plan tries around, so that it is wrong about which heads fire."""
    call = _trained(draw)
    keys = call.keys.float()
    keys[probed(0, len(keys))] *= -1
    whole = call._replace(seq_lens=None, keys=keys.to(draw.dtype))
    yield _selecting(whole)


def disjoint_survivors(draw: IndexDraw) -> Iterator[IndexCall]:
    """Let the rows of a row tile favour keys of their own, and then let one of them keep all."""
    call = _trained(draw)
    assert call.weights is not None
    queries, keys, weights = call.queries.float() / 8, call.keys.float(), call.weights.clone()
    row, column = torch.arange(len(queries)), torch.arange(len(keys))
    queries[row, 0, row % 16] = 16
    keys[column, column % 64] = 8
    weights[:, 0] = 1
    yield _selecting(_with(call, queries, keys, weights))
    weights[3] = 0
    yield _selecting(_with(call, queries, keys, weights))


def ragged_bands(draw: IndexDraw) -> Iterator[IndexCall]:
    """Mix long, short and empty windows that start anywhere, over pages of which some are missing."""
    call = _trained(draw)
    rows, cols = len(call.queries), len(call.keys)
    starts = draw.integers(0, cols // 3, rows)
    ends = torch.where(torch.arange(rows) % 5 == 1, starts + draw.integers(0, 2 * _K, rows), cols - starts // 2)
    call = call._replace(starts=starts, seq_lens=ends[None])
    holey = paged(draw, call, 64)
    assert holey.key_table is not None
    holey.key_table[:, 3::7] = -1
    yield from (draw.selecting(each, _K) for each in (call, holey))


def _trained(draw: IndexDraw, heads: int | None = None) -> ScoreCall:
    """Make a causal call whose heads mostly fire or mostly do not, and of which only the first few are positive."""
    cols = 1500 if draw.small else 20_000
    call = draw.call((cols - torch.arange(_ROWS).flip(0))[None], cols, normal=True, heads=heads)
    assert call.weights is not None
    heads = call.queries.shape[1]
    common = torch.full((draw.dim,), draw.dim**-0.5)
    habits = 3 * draw.numbers(heads, 1, normal=True)
    queries = draw.numbers(heads, draw.dim, normal=True) + call.queries.float() / 2 + habits * common
    weights = (0.1 + call.weights.abs()) * torch.where(torch.arange(heads) < _POSITIVE_HEADS, 4, -0.5) / heads
    return _with(call, queries, draw.numbers(cols, draw.dim, normal=True) + 8 * common, weights)


def _with(call: ScoreCall, queries: Tensor, keys: Tensor, weights: Tensor | None) -> ScoreCall:
    dtype = call.queries.dtype
    weights = None if weights is None else weights.contiguous()
    return call._replace(queries=queries.contiguous().to(dtype), keys=keys.to(dtype), weights=weights)


def _first_row_scores(call: ScoreCall) -> Tensor:
    assert call.weights is not None
    return (call.keys.float() @ call.queries[0].float().T).relu() @ call.weights[0]


def _selecting(call: ScoreCall) -> IndexCall:
    return index_call(call, k=_K, deterministic=True)
