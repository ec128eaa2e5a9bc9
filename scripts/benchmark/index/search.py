"""A seeded random search for the batches on which one call of `index` is furthest behind our other ways."""

import random
from collections.abc import Iterator

from dsa_indexer.kernels.score.config import FP8

from ..score.suites import BF16, ScoreCase
from ..tasks import K, TimedSuite
from .suites import OUR_WAYS

_DRAWS = 2000
_SHORT_COLS = 6 * K  # that `short` requests reach
# Larger cases would use up the time.
_MOST_ROWS = 32 * K
_MOST_KEYS = 4 * K * K
_MOST_SCORES = 2**29


def at_random(seed: int) -> TimedSuite:
    """Draw the cases from the seed alone, so that a longer search begins with those of a shorter one."""
    return TimedSuite(list(dict.fromkeys(_draw_cases(random.Random(seed)))), OUR_WAYS, rounds=3)


def _draw_cases(chance: random.Random) -> Iterator[ScoreCase]:
    """Yield packs, paged prefills and decode steps, of full, mixed or short requests, for various models."""

    def log_uniform(low: int, high: int) -> int:
        return round(low * (high / low) ** chance.random())

    for _ in range(_DRAWS):
        group = chance.choice(("prefill", "train", "decode"))
        lengths = chance.choice(("full", "mixed", "short"))
        is_paged = group == "decode" or (group == "prefill" and chance.random() < 0.3)
        cols = log_uniform(_SHORT_COLS if lengths == "short" else 2 * K, K * K) // 64 * 64
        shortest = {"full": cols, "mixed": K, "short": 256}[lengths]
        longest = _SHORT_COLS if lengths == "short" else cols
        tokens = chance.choice((1, 1, 2, 4, 6)) if group == "decode" else log_uniform(8, shortest)
        case = ScoreCase(
            group,
            requests=log_uniform(1, 256 if group == "decode" else 64),
            tokens=tokens,
            cols=cols if is_paged else longest,
            heads=chance.choice((4, 32, 64)),
            lengths=lengths,
            dtype=BF16 if group == "train" else FP8,
            page_size=64 if is_paged else None,
            k=chance.choice((512, 2048)),
        )
        if case.rows <= _MOST_ROWS and case.requests * longest <= _MOST_KEYS and case.rows * case.cols <= _MOST_SCORES:
            yield case
