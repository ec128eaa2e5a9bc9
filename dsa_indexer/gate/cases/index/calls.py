"""Calls that are hard for `index`: for its chunks, for the fused kernels' threshold, or for either of its steps."""

import functools
import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from dsa_indexer.gate.cases import slots
from dsa_indexer.gate.cases.hostile import scattered
from dsa_indexer.gate.cases.index.draw import IndexDraw, index_call, sampled
from dsa_indexer.gate.cases.score import large, layouts, values
from dsa_indexer.gate.cases.score.draw import in_each_layout, packed, paged
from dsa_indexer.gate.cases.top_k.distributions import Distribution
from dsa_indexer.gate.cases.top_k.draw import PAGED, PLAIN, WINDOWED, tour
from dsa_indexer.gate.suite import Trial, moved
from dsa_indexer.ops.calls import IndexCall, ScoreCall
from dsa_indexer.ops.score.widening import LEAST_WIDENING_ROWS

_SMALL_K = 23  # below the lengths of score's cases


def through_scales(distribution: Distribution, draw: IndexDraw) -> Iterator[IndexCall]:
    """Score as a distribution, in rows that top_k holds in shared memory and rows that it streams, packed and paged."""
    for (style, k), page_size in zip(draw.random.sample(tour(draw.scores), 2), (None, 64), strict=True):
        lengths = k + k // 4 + 3, max(draw.scores.longest_resident, 2 * k) + 37
        call = _giving(draw, [row for n in lengths for row in distribution(draw.scores, n, k)])
        yield draw.selecting(paged(draw, call, page_size) if page_size else call, k, style)


def misleading_threshold(draw: IndexDraw) -> Iterator[IndexCall]:
    """Try equal keys, every key better than the last, and a packed batch whose first request dwarfs the others."""
    k = draw.scores.max_k
    n = 2 * draw.scores.longest_resident + 5
    yield draw.selecting(_giving(draw, [torch.ones(n), torch.arange(float(n))]), k)
    ends = n * torch.arange(1, 4)[:, None] - torch.arange(5, -1, -1)
    call = draw.call(ends, 3 * n, normal=True, starts=(n * torch.arange(3)).repeat_interleave(6))
    assert call.key_scales is not None
    call.key_scales[:n] *= 1000
    yield draw.selecting(call, k)


def against_the_sample(draw: IndexDraw) -> Iterator[IndexCall]:
    """Make rows high or low in just the columns that the fused kernels sample, so that they are scored again."""
    k = draw.scores.max_k
    n = 2 * k + (1024 if draw.small else 8192)
    bias = 20 * sampled(3 * n).view(3, n) * torch.tensor([[1], [-1], [0]])
    call = _giving(draw, list(draw.scores.bell(3, n) + bias))
    yield from (
        draw.selecting(each, k) for each in (call, paged(draw, call, 64), paged(draw, call, 32), paged(draw, call, 8))
    )


def windows_around_k(draw: IndexDraw) -> Iterator[IndexCall]:
    """Put windows of at most k, which are not scored unless values are wanted, in one tile with longer ones."""
    k = draw.scores.max_k
    call = draw.call([k + 12], k + 12, normal=True, next_n=21, starts=[row % 3 for row in range(21)])
    yield from (draw.selecting(form.call, k) for form in in_each_layout(draw, call).forms)


def stored_beside_fused(draw: IndexDraw) -> Iterator[IndexCall]:
    """Mix windows that are just short enough to be stored with longer ones, which start anywhere in a cache line.

    The driver draws that line at the median length. In the second call they are documents of a pack, far apart.
    """
    k = draw.scores.max_k
    lengths = torch.tensor([k + 70, k + 71, 0, 2 * k, k + 69, k + 70, k, k + 71, k + 70] * 2)
    starts = 31 + 7 * torch.arange(len(lengths))
    call = draw.call((starts + lengths)[None], int((starts + lengths).max()), normal=True, starts=starts)
    yield from (draw.selecting(form.call, k) for form in in_each_layout(draw, call).forms)
    starts = lengths.cumsum(0) - lengths
    yield draw.selecting(packed(draw.call(starts + lengths, int(lengths.sum()), normal=True, starts=starts)), k)


def requests_across_chunks(draw: IndexDraw) -> Iterator[IndexCall]:
    """Make a paged prefill with each kind of lengths, and with its two tables by request and by row."""
    tokens = 37
    lengths = torch.tensor([300, 30, 2**31 - 1])
    staggered = draw.call(lengths, 256, normal=True, next_n=tokens, compress_ratio=2)
    each_row = staggered._replace(seq_lens=draw.indices(draw.integers(-9, 600, 3, tokens)))
    lowest = staggered._replace(seq_lens=torch.tensor([-(2**31), 400, 1 - 2**31], dtype=torch.int32))
    by_row = itertools.cycle(((), ("key_table",), ("page_table",)))
    for scoring in staggered, each_row, staggered._replace(seq_lens=None), lowest, staggered, each_row:
        call = draw.selecting(paged(draw, scoring, draw.random.choice((8, 16, 64))), _SMALL_K, PAGED)
        yield call._replace(**{name: getattr(call, name).repeat_interleave(tokens, 0) for name in next(by_row)})
    yield draw.selecting(packed(staggered), _SMALL_K)


def runs_across_chunks(draw: IndexDraw) -> Iterator[IndexCall]:
    """Make a paged prefill of unequal requests, in which each row names its own."""
    for trial in layouts.runs_of_requests(draw):
        yield index_call(trial.forms[0].call, k=_SMALL_K, deterministic=True)


def option_chunks(draw: IndexDraw) -> Iterator[IndexCall]:
    """Repeat `requests_across_chunks` with lengths and indices that count from a start, and with wild `requests`."""
    for number, call in enumerate(requests_across_chunks(draw)):
        rows = len(call.queries)
        lengths = call.seq_lens
        if number % 2 == 0 and lengths is not None and lengths.dim() == 1:
            lengths = lengths[:, None]
        tables = {name: table for name in ("key_table", "page_table") if (table := getattr(call, name)) is not None}
        height = max(map(len, tables.values()), default=0)
        seed = draw.random.random()
        named: dict[str, Any] = {}
        for name, table in tables.items():  # under one seed, so that the same requests serve both
            even = table.repeat_interleave(height // len(table), 0)
            named[name], named["requests"] = scattered(even, random.Random(seed), torch.int64)
        starts = draw.indices(draw.integers(-2, 30, rows))
        yield call._replace(seq_lens=lengths, starts=starts, relative="both", drop_masked=number % 2 == 1, **named)


def widened_ahead(draw: IndexDraw) -> Iterator[IndexCall]:
    """Give packed keys so many rows that MXFP4 ones are widened into the scratch."""
    for cols in 1, 193:
        yield _of_lengths(draw, [cols] * LEAST_WIDENING_ROWS, _SMALL_K)


def option_masked(draw: IndexDraw) -> Iterator[IndexCall]:
    """Lay windows around k over missing pages. Even the short ones must be scored, to know what to drop."""
    k = draw.scores.max_k
    call = draw.call([k + 12], k + 12, normal=True, next_n=21, starts=[row % 3 for row in range(21)])
    for page_size, style in (64, PLAIN), (8, PAGED), (16, WINDOWED):
        holey = paged(draw, call, page_size)
        assert holey.key_table is not None
        holey.key_table[:, 1::3] = -1
        yield draw.selecting(holey, k, style)._replace(drop_masked=True)


def wrapping_pages(draw: IndexDraw) -> Iterator[Trial]:
    """Map the winners through pages whose slots are negative, or would wrap."""
    max_k = draw.scores.max_k
    return slots.wrapping_pages(functools.partial(_of_lengths, draw), max_k, 3 * max_k, draw.random)


def wrapping_offsets(draw: IndexDraw) -> Iterator[Trial]:
    """Shift the winners by offsets whose sums are negative, or would wrap."""
    max_k = draw.scores.max_k
    return slots.wrapping_offsets(functools.partial(_of_lengths, draw), max_k, 3 * max_k, draw.random)


def as_scored(build: Callable[[IndexDraw], Iterator[Trial]], draw: IndexDraw) -> Iterator[IndexCall]:
    """Select from one form of each trial of a case of `score`."""
    for trial in build(draw):
        yield draw.selecting(draw.random.choice(trial.forms).call, _SMALL_K)


def stale_schedule(draw: IndexDraw) -> Iterator[IndexCall]:
    """Repeat the same shapes with other lengths and new tables, as the replays of a graph do."""
    for trial in large.stale_schedule(draw):
        yield draw.selecting(trial.forms[1].call, draw.scores.max_k, PAGED._replace(strided_indices=False))


def creeping_memory(draw: IndexDraw) -> Iterator[IndexCall]:
    """Grow a prefill in 64 steps, to a million keys."""
    rows, step = (4, 64) if draw.small else (128, 2**14)
    call = moved(draw.call([step], step, normal=True, next_n=rows), draw.device)
    keys = call.keys.view(torch.uint8).repeat(64, 1).view(draw.dtype)
    scales = (1 + draw.numbers(len(keys), normal=True).abs()).to(draw.device)
    for cols in range(step, len(keys) + 1, step):
        grown = call._replace(keys=keys[:cols], key_scales=scales[:cols], seq_lens=draw.indices([cols]))
        yield index_call(grown, k=draw.scores.max_k)


def _of_lengths(draw: IndexDraw, lengths: list[int], k: int) -> IndexCall:
    """Make a deterministic call on packed keys whose windows have these lengths, and start at various columns."""
    starts = draw.integers(0, 41, len(lengths))
    ends = starts + torch.tensor(lengths)
    scoring = draw.call(ends, int(ends.max()), normal=True, starts=starts)
    return index_call(scoring, k=k, deterministic=True)


def _giving(draw: IndexDraw, rows: list[Tensor]) -> ScoreCall:
    """Make a packed batch whose windows score as `rows`."""
    ends = torch.tensor([len(row) for row in rows]).cumsum(0)
    call = values.giving(draw, torch.cat(rows), len(rows))
    return call._replace(seq_lens=draw.indices(ends), starts=draw.indices([0, *ends[:-1]]))
