"""The sizes of the fused kernels, for a scorer and a k."""

import functools
import math
from collections.abc import Iterable
from dataclasses import replace

from dsa_indexer.kernels.archs import DRIVER_SHARED_BYTES
from dsa_indexer.kernels.index.config import OWNER_LEVELS, SURVIVOR_QUERY_TILES, IndexConfig, PruningConfig, level_bytes
from dsa_indexer.kernels.score.config import QUAD, WARPGROUP_WARPS, ScoreConfig
from dsa_indexer.kernels.select.sizes import MAX_ITEMS_PER_THREAD
from dsa_indexer.ops.score.launch import gathered_layout
from dsa_indexer.ops.top_k.launch import bucket

SPARSITY = 32
_STACK_DEPTH = 16  # a deeper stack is flushed less often
_SHALLOW_DEPTH = 6  # a stack under this is flushed so often that a narrower query tile is quicker
_LEAST_STAGES = 4
_MAX_ITEMS = 256  # the scratch holds the lists of few more row tiles
_SPARE_CANDIDATES = 2304  # beyond 2 k. The number that pass then exceeds the capacity in under one row of 10^8.
_SCREEN_HEADS = (16, 32)
_SURVIVOR_STAGES = 8
_SURVIVOR_TILE_BYTES = 16 * 1024  # a producer has one tile in flight, and waits for several loads before it


@functools.cache
def fused_variant(scorer: ScoreConfig, k: int) -> IndexConfig | None:
    """Return the fused config that goes with a scorer, whose pipeline gives up stages for the filter's stacks.

    There is none if, even so, every candidate would force a flush.
    """
    if scorer.mma != "wgmma":
        return None
    scorer = replace(scorer, max_items=min(scorer.max_items, _MAX_ITEMS), producers=WARPGROUP_WARPS)
    pruning = _pruning_for(scorer)
    shallow = _with_fewer_stages(scorer)
    # Half the rows have over twice as deep stacks, which outweighs reading the keys twice as often.
    halves = (
        scorer.width == 64 and scorer.lane_rows == QUAD and scorer.lane_keys < _stack_depth(shallow) < _SHALLOW_DEPTH
    )
    scorer = _with_fewer_stages(replace(scorer, width=scorer.width // 2)) if halves else shallow
    if _stack_depth(scorer) <= scorer.lane_keys:
        return None
    max_k = bucket(k)
    capacity = 2 * max_k + _SPARE_CANDIDATES
    threads = next(count for count in (128, 256, 512) if capacity <= MAX_ITEMS_PER_THREAD * count)
    shared_capacity = min(capacity, 16 * threads)
    return IndexConfig(
        scorer, max_k, SPARSITY, _stack_depth(scorer), capacity, threads, shared_capacity, pruning=pruning
    )


def _with_fewer_stages(scorer: ScoreConfig) -> ScoreConfig:
    """Give up stages until the stacks are deep enough, or the pipeline would be too short."""
    for stages in range(scorer.max_stages, min(scorer.max_stages, _LEAST_STAGES) - 1, -scorer.warpgroups):
        arena_bytes = scorer.warpgroups * scorer.query_tile_bytes + stages * scorer.key_tile_bytes
        scorer = replace(scorer, max_stages=stages, arena_bytes=min(scorer.arena_bytes, arena_bytes))
        if _stack_depth(scorer) == _STACK_DEPTH:
            break
    return scorer


def _pruning_for(scorer: ScoreConfig) -> PruningConfig | None:
    """Return the scorers that prune, for a prefill's variant of a model with over 16 heads and usual keys."""
    screens = tuple(replace(scorer, heads=heads) for heads in _SCREEN_HEADS if heads < scorer.heads)
    if not screens or scorer.width < 128 or scorer.key_bytes not in (128, 256) or scorer.mxfp4:
        return None
    survivors = replace(
        scorer,
        layout=gathered_layout(scorer.layout),
        gathers="marked",
        tile_keys=_SURVIVOR_TILE_BYTES // scorer.key_bytes,
        max_stages=_SURVIVOR_STAGES,
        arena_bytes=SURVIVOR_QUERY_TILES * scorer.query_tile_bytes + _SURVIVOR_STAGES * _SURVIVOR_TILE_BYTES,
    )
    return PruningConfig(screens, survivors, _stack_depth(survivors))


def fused_variants(scorers: Iterable[ScoreConfig], k: int) -> list[IndexConfig]:
    """Return the fused configs that go with any of these scorers."""
    return list(dict.fromkeys(filter(None, (fused_variant(scorer, k) for scorer in scorers))))


def shrunken_fused(config: IndexConfig) -> IndexConfig:
    """Shrink a config's buffers, so that samples are folded, candidates flushed at once and most rows rescored.

    Only that for packed keys still prunes, since those kernels take long to compile.
    """
    pruning = None
    if config.pruning and not config.scorer.paged:
        pruning = replace(config.pruning, stack_depth=config.survivor_scorer.lane_keys)
    depth = config.scorer.lane_keys
    capacity = config.max_k + 256
    return replace(
        config,
        stack_depth=depth,
        capacity=capacity,
        shared_capacity=config.threads,
        risk=0.5,
        always_folds=True,
        pruning=pruning,
    )


@functools.cache
def sample_rank(k: int, sparsity: int, risk: float) -> int:
    """Return a rank that the sample's winners stay under, but for `risk`. Their number is Poisson, or steadier."""
    expected = k / sparsity
    rank = 0
    tail = 1.0
    while tail > risk:
        tail -= math.exp(rank * math.log(expected) - expected - math.lgamma(rank + 1))
        rank += 1
    return rank


def _stack_depth(scorer: ScoreConfig) -> int:
    room = scorer.limits.shared_per_sm - DRIVER_SHARED_BYTES - scorer.shared_bytes
    return min(_STACK_DEPTH, room // (scorer.lane_rows * level_bytes(scorer)) - OWNER_LEVELS)
