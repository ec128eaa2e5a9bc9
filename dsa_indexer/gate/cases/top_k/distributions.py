"""The catalogue of scores that are hard wherever they stand, for the gate and the benchmark.

Each function gives a few rows of `n` scores, for any `n` above `k`.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from dsa_indexer.gate.cases.top_k.draw import TopKDraw, pack, tour
from dsa_indexer.gate.cases.top_k.patterns import PATTERNS
from dsa_indexer.ops.calls import TopKCall

Distribution = Callable[[TopKDraw, int, int], list[Tensor]]
INF = torch.inf


def at_every_length(distribution: Distribution, draw: TopKDraw) -> Iterator[TopKCall]:
    """Make a case of a distribution: its rows in each style, at every length that takes another path.

    The fewer of the lengths a call takes, the fewer rows it has, and the larger the clusters that they get.
    """
    plain, windowed, paged, ragged = tour(draw)
    for (style, k), step in ((plain, 99), (windowed, 1), (plain, 1), (windowed, 99), (paged, 4), (ragged, 2)):
        lengths = draw.row_lengths(k)[::-step]
        yield pack(draw, [row for n in lengths for row in distribution(draw, n, k)], k, style)


def ordinary(draw: TopKDraw, n: int, k: int) -> list[Tensor]:
    return [draw.bell(n), draw.bell(n, mean=0), draw.any_bits(n)]


def crowded_bin(draw: TopKDraw, n: int, k: int) -> list[Tensor]:
    """Put many distinct scores into the cutoff's bin."""
    close = [draw.shuffled(draw.neighbours(n, first)) for first in (1.0, -3.0)]
    with_outliers = draw.shuffled(draw.neighbours(n - 2, 1.0), draw.full(1, draw.largest), draw.full(1, -draw.largest))
    return [*close, with_outliers, draw.bell(n, mean=100)]


def beyond_fp16(draw: TopKDraw, n: int, k: int) -> list[Tensor]:
    """Make distinct scores that are all 0 or all infinite in fp16, and some whose differences overflow."""
    tiny = [draw.bell(n, mean=0, scale=1e-9), draw.shuffled(draw.neighbours(n, 0.0)), -draw.neighbours(n, 0.0)]
    huge = [draw.bell(n, mean=mean, scale=1e5) for mean in (1e6, -1e6)]
    return [*tiny, *huge, draw.bell(n, mean=0, scale=draw.largest / 3)]


def zero_plateau(draw: TopKDraw, n: int, k: int) -> list[Tensor]:
    """Make what a ReLU leaves: zeros under 0, 1, k - 1 and k positive scores."""
    return [draw.shuffled(draw.bell(above).abs() + 1, draw.full(n - above, 0.0)) for above in (0, 1, k - 1, k)]


def few_levels(draw: TopKDraw, n: int, k: int) -> list[Tensor]:
    return [draw.among(n, -1.0, 2.0), draw.integers(-4, 5, n).to(draw.dtype), draw.bell(n, scale=8).round()]


def signed_zeros(draw: TopKDraw, n: int, k: int) -> list[Tensor]:
    """Put the cutoff among the +0, exactly between the two zeros, and among the -0."""
    rows = [draw.shuffled(draw.full(plus, 0.0), draw.full(n - plus, -0.0)) for plus in (0, k // 2, k, k + 1)]
    return [*rows, _plateau(draw, n, k, lambda count: draw.among(count, 0.0, -0.0), above=1.0, below=-1.0)]


def infinities(draw: TopKDraw, n: int, k: int) -> list[Tensor]:
    top = _plateau(draw, n, k, lambda count: draw.full(count, INF), above=torch.nan, below=draw.largest)
    return [
        top,
        draw.full(n, INF),
        draw.among(n, INF, -INF),
        draw.shuffled(draw.full(k - 1, INF), draw.bell(n - k + 1)),
    ]


def no_safe_filler(draw: TopKDraw, n: int, k: int) -> list[Tensor]:
    """Make winners of the values that a kernel might use for "absent"."""
    lowest = -draw.largest
    masked = torch.cat([draw.full(n - k // 2, -INF), draw.bell(k // 2)])
    barely = draw.shuffled(draw.full(k - 1, lowest), draw.full(n - k + 1, -INF))
    return [draw.full(n, -INF), draw.full(n, lowest), draw.among(n, lowest, -INF), masked, barely]


def nans(draw: TopKDraw, n: int, k: int) -> list[Tensor]:
    """Make rows with fewer than k NaN, exactly k, more than k, and nothing else."""
    counts = (1, k - 1, k, (k + n + 1) // 2, n)
    return [draw.shuffled(draw.nans(count), draw.bell(n - count)) for count in counts]


def sorted_rows(draw: TopKDraw, n: int, k: int) -> list[Tensor]:
    """Make rows of which no part looks like the whole."""
    rising = draw.bell(n).sort().values
    peak = torch.cat([rising[::2], rising[1::2].flip(0)])
    return [rising, rising.flip(0), peak, draw.neighbours(n, 1.0)]


def periodic(draw: TopKDraw, n: int, k: int) -> list[Tensor]:
    """Make rows in which a strided sample sees only the high scores, or only the low ones."""
    column = torch.arange(n, device=draw.device)
    lifts = [(2, 20), (32, 20), (256, -20), (1024, 20), (max(n // k, 1), 20)]
    return [draw.bell(n) + lift * (column % period < max(period // 32, 1)) for period, lift in lifts]


def winners_together(draw: TopKDraw, n: int, k: int) -> list[Tensor]:
    """Put all winners into one thread block's share of the row."""
    block = min(n, 2 * k)
    row = torch.cat([draw.bell(block, mean=30), draw.bell(n - block)])
    return [row.roll(shift) for shift in (0, (n - block) // 2, n - block)]


def close_scores(draw: TopKDraw, n: int, k: int) -> list[Tensor]:
    return _patterned(draw, n, k, "crowded", "plateau", "constant", "neighbours", "outliers", "levels")


def trends(draw: TopKDraw, n: int, k: int) -> list[Tensor]:
    return _patterned(draw, n, k, "recency", "ascending", "descending", "ramp", "widening")


def masks(draw: TopKDraw, n: int, k: int) -> list[Tensor]:
    return _patterned(draw, n, k, "masked", "block-mask", "wide-mask")


def clumps(draw: TopKDraw, n: int, k: int) -> list[Tensor]:
    """Make neighbours alike, so that a chunk of the sample tells little more than one score would."""
    return _patterned(draw, n, k, "runs", "nested", "periodic", "stripes", "block")


def _patterned(draw: TopKDraw, n: int, k: int, *names: str) -> list[Tensor]:
    return [PATTERNS[name](draw.bell(1, n, mean=0).float(), k)[0].to(draw.dtype) for name in names]


def _plateau(draw: TopKDraw, n: int, k: int, level: Callable[[int], Tensor], above: float, below: float) -> Tensor:
    """Make a row whose cutoff lies in many equal scores, with others on both sides of them."""
    higher = k // 3
    lower = (n - k) // 2
    return draw.shuffled(draw.full(higher, above), level(n - higher - lower), draw.full(lower, below))


DISTRIBUTIONS: tuple[Distribution, ...] = (
    ordinary,
    crowded_bin,
    beyond_fp16,
    zero_plateau,
    few_levels,
    signed_zeros,
    infinities,
    no_safe_filler,
    nans,
    sorted_rows,
    periodic,
    winners_together,
    close_scores,
    trends,
    masks,
    clumps,
)
