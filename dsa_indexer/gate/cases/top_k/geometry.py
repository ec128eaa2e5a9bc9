"""Calls that are hard for their sizes, lengths or layout rather than for their scores."""

import itertools
from collections.abc import Iterator

import torch

from dsa_indexer.gate.cases.hostile import INT32, INT64
from dsa_indexer.gate.cases.top_k.draw import PAGED, PLAIN, WINDOWED, TopKDraw, pack, surround, tour, with_outputs
from dsa_indexer.kernels.select.sizes import ITEMS_PER_BATCH
from dsa_indexer.ops.calls import TopKCall


def bins_at_capacity(draw: TopKDraw) -> Iterator[TopKCall]:
    """Fill the cutoff's bin to one under a buffer's size, to it and past it, with distinct scores and equal ones."""
    for (style, k), fill in zip(tour(draw), (draw.neighbours, draw.neighbours, draw.full, draw.full), strict=True):
        rows = []
        for count in _around(draw.capacities()):
            above = k - min(k, (count + 1) // 2)
            for below in (9, draw.longest_resident + 9):
                rows.append(draw.shuffled(draw.bell(above, mean=50), fill(count, 1.0), draw.bell(below, mean=-50)))
        yield pack(draw, rows, k, style)


def lengths_at_capacity(draw: TopKDraw) -> Iterator[TopKCall]:
    """Make windows just under, at and over k, each buffer's size, and one vector for every thread."""
    sweeps = {config.threads * 16 // draw.dtype.itemsize for config in draw.configs}
    for style, k in tour(draw):
        yield pack(draw, [draw.bell(n) for n in _around([1, k, *sweeps, *draw.capacities()])], k, style)


def untrusted_lengths(draw: TopKDraw) -> Iterator[TopKCall]:
    """Try every pair of wild bounds, so also starts past their ends, and int64 ones that wrap to sane ones."""
    k = draw.max_k
    cols = 2 * draw.max_k + 11
    narrow = [INT32.min, -1, 0, 1, k, cols - 1, cols, cols + 1, INT32.max]
    wide = [*narrow, INT64.min, 5 - 2**32, 2**31, 2**32 + 5, INT64.max]
    for bounds in (draw.indices(narrow), draw.indices(wide, torch.int64)):
        starts, ends = torch.cartesian_prod(bounds, bounds).unbind(1)
        call = TopKCall(draw.bell(len(ends), cols), ends, k, starts=starts)
        yield surround(draw, call, padding=3)
        yield surround(draw, call._replace(compress_ratio=3, deterministic=True))


def speculative_decode(draw: TopKDraw) -> Iterator[TopKCall]:
    """Put staggered and compressed lengths beside idle requests, then give a length for each draft token."""
    cols = draw.longest_resident + draw.max_k + 5
    for (style, k), next_n, ratio in zip(tour(draw), (2, 3, 4, 5), (1, 4, 3, 1), strict=True):
        tokens = [INT32.min, -1, 0, 1, next_n, k * ratio + 1, 3 * k * ratio, cols * ratio + 1, INT32.max]
        seq_lens = draw.indices(tokens, style.index_dtype)
        call = TopKCall(draw.bell(len(tokens) * next_n, cols), seq_lens, k, next_n=next_n, compress_ratio=ratio)
        yield with_outputs(draw, surround(draw, call), style)
    per_token = draw.integers(-2, 2 * cols, 3, 4).T
    call = TopKCall(draw.bell(12, cols), per_token, draw.max_k, next_n=3, compress_ratio=2)
    yield with_outputs(draw, surround(draw, call), PAGED)


def short_rows_in_wide_buffer(draw: TopKDraw) -> Iterator[TopKCall]:
    """Put short windows into a wide buffer, which is what a CUDA graph sees most of the time."""
    k = draw.max_k
    yield surround(draw, TopKCall(draw.bell(9, 4 * draw.longest_resident), draw.integers(0, 3 * k, 9), k))


def uneven_rows(draw: TopKDraw) -> Iterator[TopKCall]:
    """Make so many rows that a cluster takes several. None, some or all of them are long enough to be shared."""
    k = draw.max_k
    long = draw.longest_resident + 100
    for rows, longest, percent_long in (70, 2 * long, 30), (125, 6 * long, 10), (230, 8 * long, 60):
        ends = draw.integers(0, k + k // 8, rows)
        row = draw.bell(longest)
        ends = ends.where(draw.integers(0, 100, rows) >= percent_long, draw.integers(long, longest, rows))
        ends[3] = longest
        ends[17] = long
        ends[19] = longest - 5
        ends[-1] = longest // 2 + 99
        if rows > 200:  # plateaus and a rising trend, which overflow the lists
            row = row.float().round().sort().values.to(draw.dtype)
        yield TopKCall(row.expand(rows, -1), ends, k, draw.integers(0, 9, rows), deterministic=rows < 200)
    yield TopKCall(draw.bell(longest).expand(2 * 63, -1), 3 * ends[:63], k, next_n=2, compress_ratio=3)


def brimful_rows(draw: TopKDraw) -> Iterator[TopKCall]:
    """Make calls as wide as a narrow kernel takes, or one more, with windows at every alignment that just fill it."""
    starts = draw.indices([*range(9), 0, 0, 0, 0, 0, 0, 0])
    widths = {cols + more for config in draw.configs for cols in config.widths[:-1] for more in (0, 1)}
    for cols, (style, k) in zip(sorted(widths), itertools.cycle(tour(draw)), strict=False):
        scores = draw.bell(len(starts), cols)
        # the scores that wrap around win, or tie with all others
        scores[::2, -5:] = 9.0
        scores[1::4] = 1.0
        call = TopKCall(scores, None, k, starts)
        yield with_outputs(draw, surround(draw, call, padding=1 + cols % 2, offset=1), style)


def degenerate_shapes(draw: TopKDraw) -> Iterator[TopKCall]:
    """Try no rows, no columns, one column, and widths on both sides of k."""
    k = draw.max_k
    for rows, cols, wanted in ((3, k - 1, k), (0, 100, k), (3, 0, k), (3, 1, 1), (1, 1, k), (1, 2, 1), (2, k + 1, k)):
        yield TopKCall(draw.bell(rows, cols), None, wanted)


def unaligned_windows(draw: TopKDraw) -> Iterator[TopKCall]:
    """Try every short window at every alignment. Some end before their first whole vector."""
    starts, lengths = torch.cartesian_prod(draw.indices(range(9)), draw.indices(range(20))).unbind(1)
    for offset in range(1, 8):
        call = TopKCall(draw.bell(len(starts), 27), starts + lengths, 1 + offset % 3, starts, deterministic=offset > 4)
        yield surround(draw, call, padding=5, offset=offset)


def windows_at_a_step(draw: TopKDraw) -> Iterator[TopKCall]:
    """Start windows at several places in a cache line, and end them at or just past a block's whole batches."""
    k = draw.max_k // 4
    places = draw.indices([0, 1, 3, 4, 7, 8, 31, 33, 63])
    for threads in sorted({config.threads for config in draw.configs}):
        bounds = [batches * ITEMS_PER_BATCH * threads + over for batches in (1, 2, 3) for over in (0, 1)]
        starts, ends = torch.cartesian_prod(places, draw.indices(bounds)).unbind(1)
        yield surround(draw, TopKCall(draw.bell(len(ends), bounds[-1] + 63), ends, k, starts, deterministic=True))


def table_bounds(draw: TopKDraw) -> Iterator[TopKCall]:
    """Put a window's first or last position just inside or outside the page table."""
    k = draw.max_k
    start = 5
    for page_size, index_dtype in ((64, torch.int32), (1, torch.int32), (48, torch.int32), (64, torch.int64)):
        covered = 2 * k // page_size * page_size
        lengths = draw.indices([k - 1, k, k + 1]).repeat_interleave(4)
        firsts = [first for n in (k - 1, k, k + 1) for first in (-1, 0, covered - n, covered - n + 1)]
        scores = draw.full(12 * (k + 9), 1.0).view(12, -1)
        offsets = draw.indices(firsts) - start
        scores[:, start + 1] = 0.0  # the one to drop, so that both ends win
        table = draw.integers(0, 2**20, 12, covered // page_size).to(index_dtype)
        call = TopKCall(scores, start + lengths, k, torch.full_like(lengths, start), deterministic=True)
        yield call._replace(offsets=offsets, page_table=table, page_size=page_size)


def odd_strides(draw: TopKDraw) -> Iterator[TopKCall]:
    """Make whole rows of an odd width that are padded, repeated, overlapping, or not contiguous at all."""
    k = draw.max_k
    cols = (draw.longest_resident + draw.max_k + 2) | 1
    yield surround(draw, TopKCall(draw.bell(9, cols), None, k), padding=6, offset=3)
    yield TopKCall(draw.bell(cols).expand(3, cols), None, k, deterministic=True)
    yield TopKCall(draw.bell(cols + 8).unfold(0, cols, 1), None, k)
    yield TopKCall(draw.bell(2 * k + 1, 3).T, None, k)


def stale_state(draw: TopKDraw) -> Iterator[TopKCall]:
    """Make more rows than can be in flight, so that each block meets long, short, tied and crowded ones in turn."""
    rows = 1500
    k = draw.max_k
    part = draw.longest_resident // 3 + draw.max_k
    row = torch.cat([draw.full(part, -9.0), draw.shuffled(draw.neighbours(part, -7.0)), draw.bell(part)])
    ends = draw.integers(0, 4 * part, rows)
    starts = (ends - draw.integers(0, 3 * k, rows)) * draw.integers(0, 2, rows)
    yield TopKCall(row.expand(rows, -1), ends, k, starts, deterministic=True)


def long_rows(draw: TopKDraw) -> Iterator[TopKCall]:
    """Make rows of up to a million scores that are distinct, mostly zero, crowded or all equal."""
    k = draw.max_k
    for n, style in itertools.product((70_001, 2**20 + 3), (PLAIN, WINDOWED)):
        rows = [draw.bell(n), draw.bell(n).relu(), draw.shuffled(draw.neighbours(n, 1.0)), draw.full(n, 0.0)]
        yield pack(draw, rows, k, style)


def runs_of_equal_scores(draw: TopKDraw) -> Iterator[TopKCall]:
    """Repeat each score 32 times, so that the sample's thresholds fail. A miscompiled retry died on this."""
    rows = 16
    cols = 2**17
    scores = draw.bell(rows, cols // 32).repeat_interleave(32, dim=1)
    yield TopKCall(scores, None, min(2048, draw.max_k))
    for _ in range(3):  # other lengths give other samples
        yield TopKCall(scores, draw.integers(cols - 1000, cols, rows), min(2048, draw.max_k))


def _around(sizes: list[int]) -> list[int]:
    return sorted({size + step for size in sizes for step in (-1, 0, 1)})
