"""A seeded random search for the scores on which `top_k` is slowest. It is a suite too long to finish."""

import random
import re
from collections.abc import Iterator

from dsa_indexer.gate.cases.top_k.patterns import PATTERNS
from dsa_indexer.kernels.top_k.config import ITEM_BYTES
from dsa_indexer.ops.top_k.launch import MAX_K

from ..tasks import K, TimedSuite
from .inputs import gate_rows
from .suites import TopKCase

_KERNELS = ("ours", "torch")
_SHAPES = 2000
_MOST_COLS = 16 * K * K
_MOST_SCORES = 2**27  # larger cases would use up the time


def at_random(seed: int) -> TimedSuite:
    """Draw the cases from the seed alone, so that a longer search begins with those of a shorter one."""
    return TimedSuite(list(dict.fromkeys(_draw_cases(random.Random(seed)))), _KERNELS, rounds=3)


def repeating(name: str) -> TimedSuite:
    """Make a suite of one case and its bell-shaped twin, timed in full. The name says all, so no seed is needed."""
    match = re.fullmatch(rf"({'|'.join(ITEM_BYTES)}) ([1-9]\d*)x(\d+) k(\d+) full (\S+)", name)
    if not match:
        raise ValueError(f"--repeat takes a name like 'bfloat16 100x262144 k2048 full block-mask', got {name!r}")
    dtype, rows, cols, k, scores = match.groups()
    case = TopKCase(dtype, int(rows), int(cols), int(k), scores=scores, dtype=dtype)
    if scores not in (kinds := [*PATTERNS, *gate_rows()]):
        raise ValueError(f"no scores are called {scores!r}; there are {', '.join(kinds)}")
    if not 1 <= case.k <= min(MAX_K, case.cols - 1):
        raise ValueError(f"k must be from 1 to {MAX_K} and below the {cols} columns, got {k}")
    return TimedSuite(list(dict.fromkeys([case._replace(scores="bell"), case])), _KERNELS)


def _draw_cases(chance: random.Random) -> Iterator[TopKCase]:
    """Yield each shape with bell-shaped scores first, so that the time may end anywhere."""

    def log_uniform(low: int, high: int) -> int:
        return round(low * (high / low) ** chance.random())

    patterns = [name for name in PATTERNS if name != "bell"]
    rows_of_gate = gate_rows()
    for _ in range(_SHAPES):
        dtype = chance.choice(list(ITEM_BYTES))
        k = chance.choice([log_uniform(1, MAX_K), 2 ** chance.randint(9, 12)])
        cols = log_uniform(max(K, k + 1), _MOST_COLS)
        cols += (-cols) % chance.choice((1, 64, K))  # rounds up to a multiple
        rows = log_uniform(1, min(16 * K, _MOST_SCORES // cols))
        for scores in ("bell", *chance.sample(patterns, 5), *chance.sample(rows_of_gate, 2)):
            yield TopKCase(dtype, rows, cols, k, scores=scores, dtype=dtype)
