"""From a shape, dtype, k and target to a frozen kernel config and its grid. No DSL in here."""

import functools
from dataclasses import replace
from typing import NamedTuple

from dsa_indexer.kernels.archs import ARCHS, DRIVER_SHARED_BYTES, check_can_imitate
from dsa_indexer.kernels.select.sizes import CANDIDATE_BYTES, ITEMS_PER_BATCH, MAX_ITEMS_PER_THREAD
from dsa_indexer.kernels.top_k.config import (
    ITEM_BYTES,
    LINE_ITEMS,
    MAX_SKEW,
    TILE_BYTES,
    Config,
    fixed_regions,
    least_candidates,
    ring_bytes,
)
from dsa_indexer.kernels.top_k.config import MAX_COLS as MAX_COLS
from dsa_indexer.ops.target import Target

MAX_K = 4096
MAX_ROWS = 2**31 - 1
SCRATCH_BYTES = 32 * 2**20  # all the spill buffers of one launch

_THREADS_PER_SM = 1024  # leaves each thread 64 registers
_MERGE_COST = 22_000  # a block streams so many scores in the time that a cluster takes to merge its lists
_UNEVEN_ROW_BYTES = 2**20  # from here on, waiting for the SMs that got one more row costs more than merging halves
_OUTLIER_COLS = 2**19  # from here on, one full row among short ones would take several times as long without help
_CLUSTERED_SHARE = 0.8  # of the SMs that clusters can use, since each must lie within one GPC of some 16


class Grid(NamedTuple):
    teams: int  # blocks, or clusters of them. With fewer than there are rows, a cluster takes up to one for each block.
    team_size: int
    scratch_bytes: int


def bucket(k: int) -> int:
    """The `max_k` of the binaries that serve k."""
    return max(512, 1 << (k - 1).bit_length())


def variants(dtype: str, k: int, arch: str, like: str | None = None) -> tuple[Config, ...]:
    """Every config that `choose` can give for this dtype and k: plain blocks from small to large, then any cluster.

    With `like`, they are that arch's configs, built for `arch`.
    """
    if like and like != arch:
        check_can_imitate(arch, like)
        return tuple(replace(config, arch=arch, like=like) for config in variants(dtype, k, like))
    max_k = bucket(k)
    block_sizes = [threads for threads in (128, 256, 512) if max_k <= ITEMS_PER_BATCH * threads]
    blocks = [_size(dtype, max_k, arch, threads, False) for threads in block_sizes]
    clusters = [_size(dtype, max_k, arch, 512, True)] if ARCHS[arch].max_cluster > 1 else []
    return (*blocks, *clusters)


def shrunken(config: Config) -> Config:
    """The same kernel with buffers so small that small rows reach the spill, the refinement and the overflow."""
    return replace(
        config,
        resident_capacity=config.max_k + 128,
        candidate_capacity=config.threads,
        spill_capacity=config.max_k + TILE_BYTES // 2,
        sample_capacity=512,
        finalist_capacity=4,
        safety_margin=0.0,
        guesses_twice=config.threads == 256,  # one variant guesses again, and the others overflow often
        sharing_cost=0,
        misreads=True,
    )


def choose(rows: int, cols: int, dtype: str, k: int, target: Target) -> Config:
    """Long rows that would load the SMs unevenly get clusters. Others get the smallest block that suits them."""
    configs, cluster_size = variants(dtype, k, target.arch), _cluster_size(rows, cols, target)
    few_rows = 2 * rows <= target.sms and cols - cols / cluster_size > _MERGE_COST
    uneven = target.sms < rows <= 1.5 * target.sms and cols * ITEM_BYTES[dtype] >= _UNEVEN_ROW_BYTES
    may_hold_outliers = rows <= 2 * target.sms and cols >= _OUTLIER_COLS
    if cluster_size > 1 and (few_rows or uneven or may_hold_outliers):
        return configs[-1]
    blocks = [config for config in configs if not config.clustered]
    suited = (config for config in blocks if _holds(config, cols, k) and _fills(config, rows, cols, target))
    return next(suited, blocks[-1])


def lay_out(config: Config, rows: int, cols: int, target: Target) -> Grid:
    """The grid and the scratch with which `config` runs a shape. Every block owns a spill buffer."""
    team_size = _cluster_size(rows, cols, target) if config.clustered else 1
    if config.clustered and team_size < 2:
        raise ValueError(f"{config.label} needs clusters, and none fits the current stream's part of the GPU")
    blocks = (SCRATCH_BYTES - config.counter_bytes) // (config.spill_capacity * CANDIDATE_BYTES)
    wave = wave_of(config, target)
    if blocks > wave and not config.clustered:
        blocks = _round_down(blocks, wave)
    may_stream = cols + MAX_SKEW * config.clustered > config.resident_capacity
    teams = rows
    if config.clustered and _has_a_row_for_each_block(rows, cols, target):
        # As many clusters as fit at once, or a few of them would be left with all the long rows.
        teams = max(-(-rows // team_size), int(_CLUSTERED_SHARE * wave) // team_size)
    return Grid(min(teams, rows, blocks // team_size), team_size, SCRATCH_BYTES if may_stream else 0)


def wave_of(config: Config, target: Target) -> int:
    """The blocks that the GPU holds at once."""
    return target.sms * config.blocks_per_sm


def _holds(config: Config, cols: int, k: int) -> bool:
    """Whether a row fits whole, or else the most candidates that its sample is likely to let pass."""
    sparsity = max(
        min(cols / (ITEMS_PER_BATCH * config.threads), config.sample_sparsity), cols / config.sample_capacity
    )
    candidates = 2 * k + 32 * sparsity
    return cols <= config.resident_capacity or candidates <= config.candidate_capacity + config.spill_capacity


def _fills(config: Config, rows: int, cols: int, target: Target) -> bool:
    """Whether so small a block keeps the GPU as busy as a larger one would."""
    wave = wave_of(config, target)
    if (
        cols <= ITEMS_PER_BATCH * config.threads and config.threads >= 256
    ):  # more would be idle, and fewer slow on the histogram
        return True
    if cols * config.item_bytes > 128 * 1024:  # a last, partial wave of slow blocks would leave memory idle
        return wave / 2 < rows <= wave
    return wave / 2 < rows


def _cluster_size(rows: int, cols: int, target: Target) -> int:
    usable_sms = _CLUSTERED_SHARE * target.sms
    size = next((size for size in (16, 8, 6, 5, 4, 3) if rows * size <= usable_sms), 2)  # other sizes waste more
    if _has_a_row_for_each_block(rows, cols, target):
        size = 8 if rows <= 2 * usable_sms else 4
    return min(size, target.max_cluster, ARCHS[target.arch].max_cluster)


def _has_a_row_for_each_block(rows: int, cols: int, target: Target) -> bool:
    """Such rows fill the GPU, so a cluster takes several, and shares just those that are worth it."""
    halves_pay = target.sms < rows <= 1.5 * target.sms and cols < _OUTLIER_COLS
    return 2 * rows > target.sms and not halves_pay


@functools.cache
def _size(dtype: str, max_k: int, arch: str, threads: int, clustered: bool) -> Config:
    """Share the SM's memory among as many blocks as can each hold a batch of candidates for every thread."""
    shared_per_sm = ARCHS[arch].shared_per_sm
    batch, largest_pool = ITEMS_PER_BATCH * threads, MAX_ITEMS_PER_THREAD * threads
    stages = 2 if threads == 512 and shared_per_sm > 200 * 1024 else 1  # fewer blocks need more in flight each
    winner_bytes = 4 * max_k
    overlay_bytes = max(ring_bytes(threads, stages), winner_bytes)  # they share the arena's end
    fixed_bytes = DRIVER_SHARED_BYTES + sum(fixed_regions(threads).values())
    least_bytes = fixed_bytes + overlay_bytes + batch * CANDIDATE_BYTES
    blocks_per_sm = min(_THREADS_PER_SM // threads, shared_per_sm // least_bytes)
    arena_bytes = _round_down(shared_per_sm // blocks_per_sm - fixed_bytes, 128)
    candidates = min(_round_down((arena_bytes - overlay_bytes) // CANDIDATE_BYTES, threads), largest_pool - batch)
    least_spill = _round_down(least_candidates(dtype, max_k) - candidates + threads - 1, threads)
    return Config(
        dtype,
        max_k,
        arch,
        threads,
        blocks_per_sm,
        clustered,
        stages,
        arena_bytes,
        resident_capacity=min(_round_down((arena_bytes - winner_bytes) // ITEM_BYTES[dtype], LINE_ITEMS), largest_pool),
        candidate_capacity=candidates,
        spill_capacity=largest_pool - candidates if clustered else max(batch, least_spill),
        sample_capacity=2 * batch,
        sample_sparsity=max(32, threads // 8),
    )


def _round_down(value: int, multiple: int) -> int:
    return value // multiple * multiple
