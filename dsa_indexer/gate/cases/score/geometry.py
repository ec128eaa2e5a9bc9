"""Shapes and windows at the edges of the kernel's tiles, pipeline and waves. A case's first trial is small."""

import itertools
from collections.abc import Iterator

import torch

from dsa_indexer.gate.cases.score.draw import ScoreDraw, alike, in_each_layout, packed, paged, relaid
from dsa_indexer.gate.suite import Form, Trial
from dsa_indexer.ops.calls import ScoreCall


def odd_widths(draw: ScoreDraw) -> Iterator[Trial]:
    """Use widths at which a store that is rounded up to a tile would land in the next row, or past the last."""
    for cols in (257, 300, 513, 1, 64, 127):
        yield in_each_layout(draw, draw.call([[cols] * 3], cols))


def draft_tokens(draw: ScoreDraw) -> Iterator[Trial]:
    """Try 1 to 8 draft tokens, some with compression. Their ends straddle a tile's edge, and some are negative."""
    for next_n in (3, 5, 7, 1, 2, 4, 6, 8):
        ratio = 4 if next_n in (5, 8) else 1
        lengths = torch.tensor([128 * ratio + 2, 2, 65 * ratio])
        call = draw.call(lengths, 140, normal=True, next_n=next_n, compress_ratio=ratio)
        each_row = call._replace(seq_lens=draw.indices(lengths[:, None] - torch.arange(next_n).flip(0)))
        calls = [
            packed(call),
            paged(draw, call, 64),
            paged(draw, call, 16),
            paged(draw, call, 8),
            packed(each_row),
            paged(draw, each_row, 64),
        ]
        yield alike(calls, "magnitudes")


def no_work(draw: ScoreDraw) -> Iterator[Trial]:
    """Give the kernel no tile at all, then fewer tiles than SMs, then no rows and no columns."""
    for batch, length, ratio in ((33, 0, 1), (8192, 1, 4), (31, 1, 4), (32, 0, 1)):
        call = _with_rows(draw, torch.full((batch,), length), 64)._replace(compress_ratio=ratio)
        yield in_each_layout(draw, call, page_sizes=(64, 16, 8))
    for lengths, cols in (([0] * 32 + [1], 64), ([], 64), ([5, 0], 0)):
        yield in_each_layout(draw, draw.call(lengths, cols))


def causal_edges(draw: ScoreDraw) -> Iterator[Trial]:
    """End, and then start, neighbouring rows on both sides of a key tile's edge, in full tiles and partial ones."""
    for rows in dict.fromkeys((draw.row_tile + 1, draw.row_tile // 2, max(draw.row_tile // 4, 1), 3 * draw.row_tile)):
        edge = 129 - (rows + 1) // 2 + torch.arange(rows)
        yield in_each_layout(draw, draw.call(edge[None], 260, normal=True), "magnitudes")
        yield in_each_layout(draw, draw.call(edge[None] + 128, 400, starts=edge))


def two_requests_in_a_tile(draw: ScoreDraw) -> Iterator[Trial]:
    """Pack requests with keys of their own and a gap between them. Then use a table with a row for each draft."""
    firsts = torch.tensor([0, 333, 131])
    for rows in (3, draw.row_tile + 1):
        lengths = firsts[:, None] + 60 + torch.arange(rows)
        starts = firsts.repeat_interleave(rows)
        yield in_each_layout(draw, draw.call(lengths, 470, starts=starts))
    call = draw.call([[70, 3, 200], [129, 64, 0]], 200, next_n=3)
    assert call.seq_lens is not None
    by_row = call._replace(seq_lens=call.seq_lens.flatten(), next_n=1)
    yield alike([paged(draw, by_row, size)._replace(seq_lens=call.seq_lens, next_n=3) for size in (64, 16, 8)])


def lone_row(draw: ScoreDraw) -> Iterator[Trial]:
    """Give the dimensions of size 1 arbitrary strides, as torch allows."""

    def with_any_strides(call: ScoreCall) -> ScoreCall:
        table = None if call.key_table is None else relaid(call.key_table, 2**33 + 1, 1)
        queries = relaid(call.queries, 7, draw.dim, 1)
        weights = relaid(call.weights, 0, 1)
        return call._replace(queries=queries, weights=weights, seq_lens=relaid(call.seq_lens, 5), key_table=table)

    trial = in_each_layout(draw, draw.call([300], 300)).changed(with_any_strides)
    yield trial._replace(forms=[form._replace(out_stride=3) for form in trial.forms])


def untrusted_lengths(draw: ScoreDraw) -> Iterator[Trial]:
    """Try negative, huge and crossed bounds, also those that look sound once cut to 32 bits."""
    narrow = [-(2**31), -1, 0, 70, 201, 2**31 - 1]
    wide = [-(2**63), -(2**32) + 70, 2**31, 2**32 + 70, 2**63 - 1]
    yield in_each_layout(draw, draw.call([[*narrow, *wide]], 200, starts=[*wide, *narrow][::-1]))
    for bounds in narrow, wide:
        lengths, starts = zip(*itertools.product(bounds, [*bounds, 5]), strict=True)
        yield in_each_layout(draw, draw.call(lengths, 200, starts=starts))
        yield in_each_layout(draw, draw.call(bounds, 200, next_n=3, compress_ratio=2))
    yield in_each_layout(draw, draw.call([256] * 4, 256)._replace(seq_lens=None, next_n=2))


def ring_laps(draw: ScoreDraw) -> Iterator[Trial]:
    """Make one block reuse its pipeline's stages, with tile counts that divide evenly among none of its warps."""
    lap = max(config.max_stages * config.tile_keys for config in draw.configs)
    for rows in (1, draw.row_tile, max(draw.row_tile // 2, 1)):
        ends = [lap + 1, 129] if draw.small else [2 * lap + 1, 1, 0, 64, 3 * 64 - 5, lap, 5 * 64, 7 * 128]
        lengths = torch.tensor(ends)[:, None].expand(-1, rows).contiguous()
        call = draw.call(lengths, max(ends), normal=True)
        yield in_each_layout(draw, call, "magnitudes", (16 if rows == 1 else 64, 4))._replace(few_sms=1)


def many_waves(draw: ScoreDraw) -> Iterator[Trial]:
    """Make more row tiles than a wave lists, few of them live. Then just fill the list of one block."""
    listed = max(config.max_items for config in draw.configs)
    lengths = torch.zeros(2 * listed + 5, draw.row_tile, dtype=torch.int64)
    lengths[[0, listed, -1]] = 20
    if not draw.small:
        lengths[::7] = draw.integers(0, 21, *lengths[::7].shape)
    yield in_each_layout(draw, _with_rows(draw, lengths, 20), page_sizes=(64, 16, 8))
    full = _with_rows(draw, draw.integers(1, 9, listed, draw.row_tile), 8)
    yield in_each_layout(draw, full, page_sizes=(64, 4))._replace(few_sms=1)


def batch_invariance(draw: ScoreDraw) -> Iterator[Trial]:
    """Score one query alone, in a prefill, and in a decode batch, with its keys at other columns each time."""
    cols = 200
    alone = draw.call([cols], cols, normal=True)
    forms = list[Form]()
    batches = ((1, 1, 0), (1, 9, 37), (2, 3, 64)) if draw.small else ((1, 1, 0), (4, 256, 37), (11, 3, 64))
    for requests, rows, shift in batches:
        lengths = torch.full((requests, rows), shift + cols)
        starts = [shift] * (requests * rows)
        call = draw.call(lengths, shift + cols, normal=True, starts=starts)
        row = requests * rows * 2 // 3
        for name, place in ("queries", row), ("weights", row), ("keys", shift), ("key_scales", shift):
            own = getattr(alone, name)
            getattr(call, name)[place : place + len(own)] = own
        shared = slice(row, row + 1), slice(shift, shift + cols)
        forms += [form._replace(shared=shared) for form in in_each_layout(draw, call).forms]
    yield Trial(forms, "magnitudes")


def _with_rows(draw: ScoreDraw, lengths: torch.Tensor, cols: int) -> ScoreCall:
    """Make a call of very many rows. To save memory, each row's heads begin one vector after the last row's."""
    rows = lengths.numel()
    dim = draw.dim
    queries = draw.vectors(rows + draw.heads).as_strided((rows, draw.heads, dim), (dim, dim, 1))
    weights = draw.numbers(rows, draw.heads)
    seq_lens = draw.indices(lengths)
    return draw.call([0], cols)._replace(queries=queries, weights=weights, seq_lens=seq_lens)
