"""Calls that are hard for their options, and random calls, for the faults that nobody has thought of."""

import functools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from dsa_indexer.gate.cases import slots
from dsa_indexer.gate.cases.hostile import INDEX_DTYPES, INT64, scattered, wild_windows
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
from dsa_indexer.gate.suite import Trial
from dsa_indexer.ops.calls import TopKCall
from dsa_indexer.ops.top_k.reference import top_k_windows


def random_calls(draw: TopKDraw) -> Iterator[TopKCall]:
    """Yield ten calls of random sizes, scores and styles."""
    for _ in range(10):
        yield _random_call(draw)


def option_requests(draw: TopKDraw) -> Iterator[TopKCall]:
    """Try requests that name no row, by request and by row, with both ways of paging; then a table with no rows."""
    k = draw.max_k
    cols = draw.longest_resident + draw.max_k + 5
    lengths = draw.indices([cols, 3, k + 2, 2 * k, cols - 9])[:, None]
    call = surround(draw, TopKCall(draw.bell(15, cols), lengths, k, next_n=3))
    for style, dtype in zip((PLAIN._replace(page_size=64), PAGED), INDEX_DTYPES, strict=True):
        paged = with_outputs(draw, call, style)
        assert paged.page_table is not None
        for table in paged.page_table, paged.page_table.repeat_interleave(3, 0):
            taller, requests = scattered(table, draw.random, dtype)
            yield paged._replace(page_table=taller, requests=requests)
    yield call._replace(page_table=draw.integers(0, 9, 0, 4), page_size=64, requests=draw.indices([0, -1, 1, 0, 0]))


def option_relative(draw: TopKDraw) -> Iterator[TopKCall]:
    """Try wild starts and lengths, then staggered lengths with offsets that wrap once the start is taken off."""
    k = draw.max_k
    cols = 2 * draw.max_k + 11
    for dtype in INDEX_DTYPES:
        starts, lengths = wild_windows(cols, dtype, draw.device)
        call = TopKCall(draw.bell(len(starts), cols), lengths, k, starts)
        for relative, style in ("both", PLAIN._replace(page_size=64)), ("lengths", WINDOWED), ("indices", PLAIN):
            yield with_outputs(draw, surround(draw, call._replace(relative=relative), padding=3), style)
    offsets = draw.indices([INT64.min, INT64.max, -1, 0, 1, 2**32], torch.int64)
    starts = draw.indices([7, 1, 40, k, 0, 3])
    call = TopKCall(draw.bell(6, cols), draw.indices([2 * cols, 3 * k + 1]), k, starts, 3, 3, relative="both")
    yield with_outputs(draw, surround(draw, call), PAGED)._replace(offsets=offsets)


def option_masked(draw: TopKDraw) -> Iterator[TopKCall]:
    """Mask no, one, half, all but one and all of the winners, in any slots, in windows of every path."""
    for style, k in tour(draw):
        lengths = 0, 1, k - 1, k, k + 1, 2 * k + 3, draw.longest_resident + k + 9
        rows = [_mostly_masked(draw, n, min(kept, n)) for n in lengths for kept in (0, 1, k // 2, k - 1, k)]
        yield pack(draw, rows, k, style)._replace(drop_masked=True)


def option_mix(draw: TopKDraw) -> Iterator[TopKCall]:
    """Give random calls random options, and leave every fifth without any."""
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
            table, requests = scattered(call.page_table, draw.random, draw.random.choice(INDEX_DTYPES))
            call = call._replace(page_table=table, requests=requests)
        yield call


def wrapping_pages(draw: TopKDraw) -> Iterator[Trial]:
    """Map the winners through pages whose slots are negative, or would wrap."""
    longest = draw.longest_resident + draw.max_k
    return slots.wrapping_pages(functools.partial(_without_ties, draw), draw.max_k, longest, draw.random)


def wrapping_offsets(draw: TopKDraw) -> Iterator[Trial]:
    """Shift the winners by offsets whose sums are negative, or would wrap."""
    longest = draw.longest_resident + draw.max_k
    return slots.wrapping_offsets(functools.partial(_without_ties, draw), draw.max_k, longest, draw.random)


def _without_ties(draw: TopKDraw, lengths: list[int], k: int) -> TopKCall:
    """Make windows whose k winners stand out, since the checker is slow on mapped slots that differ by ties."""
    rows = {n: draw.shuffled(draw.bell(min(n, k), mean=50), draw.bell(max(n - k, 0))) for n in sorted(set(lengths))}
    style = Style(deterministic=draw.random.random() < 0.5, windows=True)
    return pack(draw, [rows[n] for n in lengths], k, style)


def _mostly_masked(draw: TopKDraw, length: int, kept: int) -> Tensor:
    """Make a row of -inf but for `kept` scores, which lie as near to -inf as any can, in value or in their bits."""
    others = draw.among(kept, -draw.largest, -torch.nan, torch.inf, -0.0, 1.0)
    return draw.shuffled(others, draw.full(length - kept, -torch.inf))


def _random_call(draw: TopKDraw) -> TopKCall:
    """Draw a call whose sizes are uniform in their logarithm. Each row has its own length and kind of scores."""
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
    pick = draw.random.choice
    flag = (False, True)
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
