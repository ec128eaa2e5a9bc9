"""Five known faults of public kernels, at the shapes where they were met."""

import itertools
from collections.abc import Iterator

import torch

from dsa_indexer.gate.cases.top_k.draw import PLAIN, WINDOWED, TopKDraw, pack, surround
from dsa_indexer.ops.calls import TopKCall


def padding_lanes(draw: TopKDraw) -> Iterator[TopKCall]:
    """Make rows with fewer than k finite scores, where lanes past the end, filled with -inf, became candidates."""
    masked = torch.ones(633, 768, dtype=torch.bool, device=draw.device).triu(1)
    scores = draw.bell(633, 768).masked_fill(masked, -torch.inf)
    yield surround(draw, TopKCall(scores, draw.indices([633] * 633), min(512, draw.max_k)))


def fp16_overflow(draw: TopKDraw) -> Iterator[TopKCall]:
    """Make scores below -65504, which an fp16 key turns into -inf, so that padding became a candidate."""
    sunk = draw.integers(0, 4310, 862, 4310) < 2240
    scores = draw.bell(862, 4310, mean=-1e6, scale=1e5).where(sunk, draw.bell(862, 4310))
    yield surround(draw, TopKCall(scores, draw.integers(4300, 4311, 862), min(2048, draw.max_k)))
    yield TopKCall(scores, None, min(2048, draw.max_k), deterministic=True)


def nothing_found(draw: TopKDraw) -> Iterator[TopKCall]:
    """Make rows that run out of scores or hold only NaN, where a search stored through its "not found" index."""
    k = draw.max_k
    short, *_, long = draw.row_lengths(k)
    exhausted = [draw.bell(0), draw.bell(k - 1), draw.bell(1)]
    lowest = [draw.full(n, -torch.inf) for n in (short, long, k + 1)]
    unordered = [draw.nans(n) for n in (long, k + 1, short)]
    for first, middle, last in (unordered, lowest, exhausted):
        yield pack(draw, [first, draw.bell(short), middle, draw.bell(long), last], k, PLAIN)
    yield pack(draw, [draw.bell(short), draw.bell(long)], k, WINDOWED)  # a normal call must work afterwards


def packed_batch(draw: TopKDraw) -> Iterator[TopKCall]:
    """Pack several requests, for which a reference sized its per-request array as for a batch of 1."""
    k = min(128, draw.max_k)
    for repeat in range(30):
        lengths = draw.random.sample(range(1, 2 * k), 2 + repeat % 3)
        firsts = [0, *itertools.accumulate(lengths)]
        starts = [first for first, length in zip(firsts, lengths, strict=False) for _ in range(length)]
        tokens = len(starts)
        call = TopKCall(draw.bell(tokens, tokens), draw.indices(range(1, tokens + 1)), k, starts=draw.indices(starts))
        yield surround(draw, call._replace(deterministic=repeat % 2 == 1))


def wrapped_grid(draw: TopKDraw) -> Iterator[TopKCall]:
    """Make so many rows that a grid's size wrapped, and the last ones were never written."""
    rows = 2**16 + 9
    cols = 24
    k = 5
    lengths = draw.integers(0, k + 1, rows)
    lengths[::499] = lengths[-12:] = cols
    yield surround(draw, TopKCall(draw.bell(rows, cols), lengths, k))
