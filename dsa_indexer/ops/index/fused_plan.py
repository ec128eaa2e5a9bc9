"""Which calls the fused kernels take, with which config, and their sample's rank. No DSL and no torch in here."""

import functools
import math
from collections.abc import Iterable
from dataclasses import replace

from dsa_indexer.kernels.archs import DRIVER_SHARED_BYTES
from dsa_indexer.kernels.fused.config import OWNER_LEVELS, Config, level_bytes
from dsa_indexer.kernels.indexer.config import Config as ScorerConfig
from dsa_indexer.kernels.select.sizes import MAX_ITEMS_PER_THREAD
from dsa_indexer.ops.top_k.plan import bucket

SPARSITY = 32
_STACK_DEPTH = 16  # a deeper stack is flushed less often
_LEAST_STAGES = 4
_MAX_ITEMS = 256  # the scratch holds the lists of few more row tiles
_SPARE_CANDIDATES = 3072  # beyond 2 k. The number that pass is then eight standard deviations short of the capacity.
# By the bytes of a key's item. In shorter rows so many scores pass that listing them costs more than storing all.
# 16-bit keys leave room for only shallow stacks.
_LEAST_COLS = {1: 48 * 1024, 2: 256 * 1024}


def pays(cols: int, item_bytes: int) -> bool:
    """Whether they beat a matrix of scores that must be cut into chunks."""
    return cols >= _LEAST_COLS[item_bytes]


@functools.cache
def variant(scorer: ScorerConfig, k: int) -> Config | None:
    """The ring gives up stages for the sieve's stacks. None if even so every candidate would force a flush."""
    if scorer.mma != "wgmma":
        return None
    scorer = replace(scorer, max_items=min(scorer.max_items, _MAX_ITEMS), extended=True)
    while _stack_depth(scorer) < _STACK_DEPTH and (stages := scorer.max_stages - scorer.warpgroups) >= _LEAST_STAGES:
        arena_bytes = scorer.warpgroups * scorer.query_tile_bytes + stages * scorer.key_tile_bytes
        scorer = replace(scorer, max_stages=stages, arena_bytes=min(scorer.arena_bytes, arena_bytes))
    if _stack_depth(scorer) <= scorer.lane_keys:
        return None
    max_k = bucket(k)
    capacity = 2 * max_k + _SPARE_CANDIDATES
    threads = next(count for count in (128, 256, 512) if capacity <= MAX_ITEMS_PER_THREAD * count)
    return Config(scorer, max_k, SPARSITY, _stack_depth(scorer), capacity, threads, min(capacity, 16 * threads))


def variants(scorers: Iterable[ScorerConfig], k: int) -> list[Config]:
    """Those that go with any of these scorers."""
    return list(dict.fromkeys(filter(None, (variant(scorer, k) for scorer in scorers))))


def shrunken(config: Config) -> Config:
    """The same kernels with buffers so small that every candidate is flushed at once, and most rows are rescored."""
    depth, capacity = config.scorer.lane_keys, config.max_k + 256
    return replace(config, stack_depth=depth, capacity=capacity, shared_capacity=config.threads, risk=0.5)


@functools.cache
def sample_rank(k: int, sparsity: int, risk: float) -> int:
    """The sample holds a Poisson number of winners, or a steadier one. But for `risk`, it holds fewer than this."""
    expected, rank, tail = k / sparsity, 0, 1.0
    while tail > risk:
        tail -= math.exp(rank * math.log(expected) - expected - math.lgamma(rank + 1))
        rank += 1
    return rank


def _stack_depth(scorer: ScorerConfig) -> int:
    room = scorer.limits.shared_per_sm - DRIVER_SHARED_BYTES - scorer.shared_bytes
    return min(_STACK_DEPTH, room // (scorer.lane_rows * level_bytes(scorer)) - OWNER_LEVELS)
