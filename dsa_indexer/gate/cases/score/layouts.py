"""Inputs that are hard for where they lie: caches, tables, strides and addresses."""

from collections.abc import Iterator

import torch
from torch import Tensor

from dsa_indexer.gate.cases.hostile import scattered, wild_windows
from dsa_indexer.gate.cases.score.draw import TABLE_PADDINGS, ScoreDraw, alike, in_each_layout, packed, paged, relaid
from dsa_indexer.gate.suite import Form, Trial
from dsa_indexer.ops.calls import ScoreCall
from dsa_indexer.ops.score.launch import KEY_ALIGNMENT
from dsa_indexer.ops.score.validation import PAGE_SIZES


def option_requests(draw: ScoreDraw) -> Iterator[Trial]:
    """Try requests that name no row, by request and by row, and a table with no rows. Then compare with packed keys."""
    call = draw.call([300, 1, 64, 190, 257, 300], 300, next_n=5)
    for page_size, dtype in (64, torch.int64), (16, torch.int32), (8, torch.int32):
        own = paged(draw, call, page_size)
        assert own.key_table is not None
        for table in own.key_table, own.key_table.repeat_interleave(5, 0):
            yield Trial([Form(_named(draw, own._replace(key_table=table), dtype, wild=0.4))])
        yield Trial([Form(own._replace(key_table=own.key_table[:0], requests=torch.zeros(6, dtype=dtype)))])
    yield alike([packed(call), *(_named(draw, paged(draw, call, size), torch.int32, wild=0) for size in (128, 4))])


def runs_of_requests(draw: ScoreDraw) -> Iterator[Trial]:
    """Give each row its request, in runs of unequal lengths that cross row tiles, warps and waves.

    Then let some runs name no row of the table, or one that an earlier run has named.
    """
    tall = draw.row_tile
    runs = [1, 1, 2, tall + 1, 3, 35, 1, tall // 2 + 1]
    if not draw.small:
        runs += [max(config.max_items for config in draw.configs), 1, tall, 2 * tall - 1, 5]
    requests = torch.arange(len(runs)).repeat_interleave(torch.tensor(runs))
    cols = 300
    call = draw.call(draw.integers(0, cols + 1, len(requests)), cols, starts=draw.integers(0, 70, len(requests)))
    for page_size in 64, 16, 8:
        pages = paged(draw, draw.call([cols] * len(runs), cols), page_size)
        assert pages.key_scales is not None
        pages.key_scales.mul_(2.0 ** draw.integers(-2, 3, len(pages.keys), 1))  # so that the requests' keys differ
        own = call._replace(keys=pages.keys, key_scales=pages.key_scales, key_table=pages.key_table)
        wild = draw.integers(-1, len(runs) + 1, len(runs))[requests]
        yield Trial([Form(own._replace(requests=draw.indices(requests)))], few_sms=1)
        yield Trial([Form(own._replace(requests=draw.indices(wild)))])


def cache_layout(draw: ScoreDraw) -> Iterator[Trial]:
    """Lay a server's pages back to back, padded, and among those of other layers. Then part keys from scales."""
    call = draw.call([[130, 131], [200, 64]], 200)
    yield alike([paged(draw, call, size, gap) for size in (64, 16, 8) for gap in (0, 48, 3 * 64 * (draw.dim + 4))])
    key_stride = draw.dim + KEY_ALIGNMENT // draw.dtype.itemsize

    def apart(call: ScoreCall) -> ScoreCall:
        pages, page_size, _ = call.keys.shape
        keys = relaid(call.keys, page_size * key_stride, key_stride, 1)
        return call._replace(keys=keys, key_scales=relaid(call.key_scales, 1, pages))

    yield alike([apart(paged(draw, call, size)) for size in (128, 32, 4)])


def page_sizes(draw: ScoreDraw) -> Iterator[Trial]:
    """Try every page size, with tables that have no spare column."""
    yield in_each_layout(draw, draw.call([[512, 511], [257, 1]], 512, normal=True), "magnitudes", PAGE_SIZES)


def stale_pages(draw: ScoreDraw) -> Iterator[Trial]:
    """Begin and end windows within a page, or at its edge, with each kind of padding in the table."""
    call = draw.call([1, 63, 64, 65, 200], 256, starts=[0, 17, 0, 64, 129])
    yield alike([paged(draw, call, size, padding=padding) for size in (64, 16, 8) for padding in TABLE_PADDINGS])


def missing_pages(draw: ScoreDraw) -> Iterator[Trial]:
    """Put entries that name no page inside the windows. The int64 ones would name one if cut to 32 bits."""

    def with_holes(size: int, dtype: torch.dtype) -> ScoreCall:
        call = paged(draw, draw.call([[640, 639]], 640), size)
        assert call.key_table is not None
        table = call.key_table.to(dtype)
        pages = len(call.keys)
        holes = [-1, pages, 2**30, -(2**31), 2**31 - 1] if dtype is torch.int32 else [2**32 + 1, 1 - 2**32, -(2**63)]
        table[0, draw.permutation(table.shape[1])[: len(holes)]] = torch.tensor(holes, dtype=dtype)
        return call._replace(key_table=table)

    for dtype in torch.int64, torch.int32:
        yield _unrelated([with_holes(size, dtype) for size in (64, 16, 8)])


def degenerate_caches(draw: ScoreDraw) -> Iterator[Trial]:
    """Try no page at all, one page, and pages that all lie at the same address."""

    def of_pages(size: int, pages: int) -> ScoreCall:
        call = draw.call([[3 * size, 3 * size - 1]], size)
        assert call.key_scales is not None
        keys = call.keys[None][:pages].expand(pages, -1, -1)
        scales = call.key_scales[None][:pages].expand(pages, -1)
        return call._replace(keys=keys, key_scales=scales, key_table=draw.indices([[2, 0, 1]]))

    for pages in (0, 3, 1):
        yield _unrelated([of_pages(size, pages) for size in (64, 16, 8)])


def alignment(draw: ScoreDraw) -> Iterator[Trial]:
    """Slice packed keys and scales from a later token, then leave gaps between them."""
    call = draw.call([[133] * 4], 133, starts=[0, 1, 2, 3])
    sliced = [
        call._replace(keys=relaid(call.keys, offset=token * draw.dim), key_scales=relaid(call.key_scales, offset=token))
        for token in (1, 2, 3, 5)
    ]
    yield alike([*sliced, paged(draw, call, 64), paged(draw, call, 2)])
    items = KEY_ALIGNMENT // draw.dtype.itemsize
    keys = relaid(call.keys, draw.dim + items, 1, offset=items)
    scales = relaid(call.key_scales, 3)
    yield alike([call._replace(keys=keys, key_scales=scales)])


def query_strides(draw: ScoreDraw) -> Iterator[Trial]:
    """Try queries that are read in place though not contiguous, and those that have to be copied."""
    rows = 5
    heads = draw.heads
    dim = draw.dim
    trial = in_each_layout(draw, draw.call([[100] * rows], 100))
    padded = (heads * (dim + 16) + 32, dim + 16, 1)
    heads_first = (dim, rows * dim, 1)
    dense = (heads * dim, dim, 1)
    for strides, offset in (padded, 16), (dense, 1), (heads_first, 0), ((heads * dim + 1, 1, heads), 0):
        yield _with(trial, queries=relaid(trial.forms[0].call.queries, *strides, offset=offset))


def index_strides(draw: ScoreDraw) -> Iterator[Trial]:
    """Pass lengths, starts and tables that are views of something else."""

    def strided(call: ScoreCall) -> ScoreCall:
        table = None if call.key_table is None else relaid(call.key_table, 1, 3, offset=1)
        lengths = relaid(call.seq_lens, 1, 5)
        starts = relaid(call.starts, 2, offset=1)
        return call._replace(seq_lens=lengths, starts=starts, key_table=table)

    yield in_each_layout(draw, draw.call([[70, 9, 200], [129, 64, 1]], 200, starts=range(6))).changed(strided)


def weight_formats(draw: ScoreDraw) -> Iterator[Trial]:
    """Pass 16-bit weights, transposed and at an odd address. They must give the bits of their fp32 copy."""
    rows = 5
    call = draw.call([[100] * rows], 100, normal=True)
    for dtype in torch.bfloat16, torch.float16:
        weights = draw.numbers(rows, draw.heads, normal=True).to(dtype)
        trial = in_each_layout(draw, call._replace(weights=relaid(weights, 1, rows + 2, offset=1)), "magnitudes")
        in_fp32 = packed(call._replace(weights=relaid(weights.float(), 2 * draw.heads + 1, 2)))
        yield trial._replace(forms=[*trial.forms, Form(in_fp32)])


def absent_factors(draw: ScoreDraw) -> Iterator[Trial]:
    """Leave out the weights, the scales, or both."""
    call = draw.call([[100, 130, 7]], 130)
    for weights, scales in (None, None), (None, call.key_scales), (call.weights, None):
        yield in_each_layout(draw, call._replace(weights=weights, key_scales=scales))


def _unrelated(calls: list[ScoreCall]) -> Trial:
    """Make a trial of calls that share no scores."""
    return Trial([Form(call, shared=(slice(0), slice(0))) for call in calls])


def _with(trial: Trial, queries: Tensor) -> Trial:
    return trial.changed(lambda call: call._replace(queries=queries))


def option_relative(draw: ScoreDraw) -> Iterator[Trial]:
    """Try wild starts and lengths, then staggered and compressed lengths of shape `[batch, 1]`."""
    for dtype in torch.int32, torch.int64:
        starts, lengths = wild_windows(256, dtype)
        call = draw.call([0] * len(starts), 256)
        yield in_each_layout(draw, call._replace(seq_lens=lengths, starts=starts, relative="lengths"))
    call = draw.call([300, 2, 129], 256, next_n=4, compress_ratio=2, starts=range(0, 240, 20))
    assert call.seq_lens is not None
    yield in_each_layout(draw, call._replace(seq_lens=call.seq_lens[:, None], relative="lengths"))


def _named(draw: ScoreDraw, call: ScoreCall, dtype: torch.dtype, wild: float) -> ScoreCall:
    assert call.key_table is not None
    table, requests = scattered(call.key_table, draw.random, dtype, wild)
    return call._replace(key_table=table, requests=requests)
