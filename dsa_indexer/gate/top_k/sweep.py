"""Random calls, for the faults that nobody has thought of."""

import math
from collections.abc import Iterator

import torch

from dsa_indexer.gate.top_k.distributions import DISTRIBUTIONS
from dsa_indexer.gate.top_k.draw import Draw
from dsa_indexer.gate.top_k.styles import Style, pack
from dsa_indexer.ops.calls import TopKCall


def random_calls(draw: Draw) -> Iterator[TopKCall]:
    for _ in range(10):
        yield _random_call(draw)


def _random_call(draw: Draw) -> TopKCall:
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


def _random_style(draw: Draw) -> Style:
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


def _log_uniform(draw: Draw, low: int, high: int) -> int:
    return round(math.exp(draw.random.uniform(math.log(low), math.log(high))))
