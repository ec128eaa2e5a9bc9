"""Calls with `requests`, `relative` and `drop_masked`."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from dsa_indexer.gate.cases.hostile import INT64, scattered, wild_windows
from dsa_indexer.gate.cases.top_k.distributions import DISTRIBUTIONS
from dsa_indexer.gate.cases.top_k.draw import (
    PAGED,
    PLAIN,
    WINDOWED,
    Style,
    TopKDraw,
    pack,
    surround,
    tour,
    with_outputs,
)
from dsa_indexer.ops.calls import TopKCall
from dsa_indexer.ops.top_k.reference import top_k_windows


def random_calls(draw: TopKDraw) -> Iterator[TopKCall]:
    for _ in range(10):
        yield _random_call(draw)


_INDEX_DTYPES = (torch.int32, torch.int64)


def option_requests(draw: TopKDraw) -> Iterator[TopKCall]:
    """Requests that name no row, by request and by row, with both ways of paging; then a table with no rows."""
    k, cols = draw.max_k, draw.longest_resident + draw.max_k + 5
    lengths = draw.indices([cols, 3, k + 2, 2 * k, cols - 9])[:, None]
    call = surround(draw, TopKCall(draw.bell(15, cols), lengths, k, next_n=3))
    for style, dtype in zip((PLAIN._replace(page_size=64), PAGED), _INDEX_DTYPES, strict=True):
        paged = with_outputs(draw, call, style)
        assert paged.page_table is not None
        for table in paged.page_table, paged.page_table.repeat_interleave(3, 0):
            taller, requests = scattered(table, draw.random, dtype)
            yield paged._replace(page_table=taller, requests=requests)
    yield call._replace(page_table=draw.integers(0, 9, 0, 4), page_size=64, requests=draw.indices([0, -1, 1, 0, 0]))


def option_relative(draw: TopKDraw) -> Iterator[TopKCall]:
    """Wild starts and lengths, with offsets that wrap once the start is taken off; then staggered lengths."""
    k, cols = draw.max_k, 2 * draw.max_k + 11
    for dtype in _INDEX_DTYPES:
        starts, lengths = wild_windows(cols, dtype, draw.device)
        call = TopKCall(draw.bell(len(starts), cols), lengths, k, starts)
        for relative, style in ("both", PLAIN._replace(page_size=64)), ("lengths", WINDOWED), ("indices", PLAIN):
            yield with_outputs(draw, surround(draw, call._replace(relative=relative), padding=3), style)
    offsets = draw.indices([INT64.min, INT64.max, -1, 0, 1, 2**32], torch.int64)
    starts = draw.indices([7, 1, 40, k, 0, 3])
    call = TopKCall(draw.bell(6, cols), draw.indices([2 * cols, 3 * k + 1]), k, starts, 3, 3, relative="both")
    yield with_outputs(draw, surround(draw, call), PAGED)._replace(offsets=offsets)


def option_masked(draw: TopKDraw) -> Iterator[TopKCall]:
    """Windows of every path with no, one, half, all but one and all of their winners masked, in any slots."""
    for style, k in tour(draw):
        lengths = 0, 1, k - 1, k, k + 1, 2 * k + 3, draw.longest_resident + k + 9
        rows = [_mostly_masked(draw, n, min(kept, n)) for n in lengths for kept in (0, 1, k // 2, k - 1, k)]
        yield pack(draw, rows, k, style)._replace(drop_masked=True)


def option_mix(draw: TopKDraw) -> Iterator[TopKCall]:
    """Random calls with random options, and some with none."""
    for number, call in enumerate(random_calls(draw)):
        if number % 5 == 4:
            yield call
            continue
        call = call._replace(drop_masked=draw.random.random() < 0.5, relative=draw.random.choice((None, "indices")))
        if draw.random.random() < 0.5:
            start, end = top_k_windows(call)
            relative = "both" if call.relative else "lengths"
            call = call._replace(seq_lens=(end - start) * call.compress_ratio, relative=relative)
        if call.page_table is not None:
            table, requests = scattered(call.page_table, draw.random, draw.random.choice(_INDEX_DTYPES))
            call = call._replace(page_table=table, requests=requests)
        yield call


def _mostly_masked(draw: TopKDraw, length: int, kept: int) -> Tensor:
    """The kept scores lie as near to -inf as any can, in value or in their bits."""
    others = draw.among(kept, -draw.largest, -torch.nan, torch.inf, -0.0, 1.0)
    return draw.shuffled(others, draw.full(length - kept, -torch.inf))


def _random_call(draw: TopKDraw) -> TopKCall:
    """Sizes are uniform in their logarithm, and each row has its own length and kind of scores."""
    chance = draw.random
    k = chance.choice([draw.max_k, chance.randint(1, draw.max_k), _log_uniform(draw, 1, draw.max_k)])
    longest = _log_uniform(draw, k + 2, 6 * max(draw.longest_resident, k))
    rows = []
    for _ in range(_log_uniform(draw, 1, 24)):
        n = chance.choice([longest, chance.randint(0, longest)])
        rows.append(chance.choice(chance.choice(DISTRIBUTIONS)(draw, n, k)) if n > k + 1 else draw.bell(n))
    copies = _log_uniform(draw, 1, max(1, min(100, 2**22 // (len(rows) * longest))))
    return pack(draw, rows * copies, k, _random_style(draw))


def _random_style(draw: TopKDraw) -> Style:
    pick, flag = draw.random.choice, (False, True)
    return Style(
        deterministic=pick(flag),
        ties=pick(("first", "last")),
        windows=pick(flag),
        misaligned=pick(flag),
        index_dtype=pick((torch.int32, torch.int64)),
        strided_indices=pick(flag),
        compress_ratio=pick((1, 1, 3, 4)),
        offsets=pick((False, False, True)),
        page_size=pick((None, None, None, 1, 48, 64)),
    )


def _log_uniform(draw: TopKDraw, low: int, high: int) -> int:
    return round(math.exp(draw.random.uniform(math.log(low), math.log(high))))
