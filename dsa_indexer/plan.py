"""From a shape, dtype, k and target to a frozen kernel config and its grid. No DSL and no torch in here."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

MAX_K = 4096
MAX_COLS = 2**30
MAX_ROWS = 2**31 - 1

SCRATCH_BYTES = 32 * 2**20  # all the spill buffers of one launch
CANDIDATE_BYTES = 8  # a score and its column
ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}

BINS = 1024
ENTRIES_PER_THREAD = 32  # the selector keeps a bit for each, in one register
TILE_BYTES = 2048  # what a warp of the streaming pass takes at a time
THREADS_PER_SM = 1024  # leaves each thread 64 registers
_DRIVER_SHARED_BYTES = 1024  # reserved beside every block


class Limits(NamedTuple):
    shared_per_sm: int
    max_cluster: int


ARCHS = {
    "sm_90a": Limits(228 * 1024, 16),
    "sm_100a": Limits(228 * 1024, 16),
    "sm_103a": Limits(228 * 1024, 16),
    "sm_120a": Limits(100 * 1024, 8),
    "sm_121a": Limits(100 * 1024, 8),
}


class Target(NamedTuple):
    arch: str
    sms: int

    @property
    def shared_per_sm(self) -> int:
        return ARCHS[self.arch].shared_per_sm


@dataclass(frozen=True)
class Config:
    """Everything that a binary depends on. Any config is exact on any shape; they differ in speed alone."""

    dtype: str
    max_k: int
    arch: str
    threads: int
    blocks_per_sm: int
    clustered: bool
    stages: int  # tiles that a warp has in flight
    arena_bytes: int  # shared memory for a whole row, or else for candidates and tiles
    resident_capacity: int  # the longest window that is held whole
    candidate_capacity: int  # candidates in shared memory
    spill_capacity: int  # further candidates in the block's spill buffer
    finalist_capacity: int  # so few scores left in the cutoff's bin are ranked by comparing all pairs
    sample_capacity: int
    sample_sparsity: int  # a sample takes one score in so many, where its capacity allows
    safety_margin: float  # standard deviations by which a guessed threshold errs on the low side
    guesses: int  # before the threshold is found by radix passes over the row
    merge_cost: int  # the time that a cluster's merge takes, in scores streamed
    tune: tuple = ()

    def __str__(self) -> str:
        return self.label  # profilers show it in the kernel's name

    @property
    def label(self) -> str:
        return f"{self.dtype}-k{self.max_k}-{self.arch}-{'cluster' if self.clustered else 'block'}{self.threads}"

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.dtype]

    @property
    def ring_bytes(self) -> int:
        return self.threads // 32 * self.stages * TILE_BYTES

    @property
    def regions(self) -> dict[str, int]:
        """The bytes of each part of a block's shared memory, in order."""
        return {"arena": self.arena_bytes, **_selector_regions(self.threads, self.finalist_capacity)}

    @property
    def shared_bytes(self) -> int:
        return sum(self.regions.values())


class Plan(NamedTuple):
    config: Config
    teams: int  # blocks, or clusters of them; each takes every `teams`-th row
    cluster: int
    scratch_bytes: int


def bucket(k: int) -> int:
    """The `max_k` of the binaries that serve k."""
    return max(512, 1 << (k - 1).bit_length())


def variants(dtype: str, k: int, arch: str) -> tuple[Config, ...]:
    """Every config that `plan` can choose for this dtype and k: plain blocks from small to large, then the cluster."""
    return _variants(dtype, bucket(k), arch)


@functools.cache
def _variants(dtype: str, max_k: int, arch: str) -> tuple[Config, ...]:
    blocks = [size_config(dtype, max_k, arch, threads) for threads in (128, 256, 512) if max_k <= 8 * threads]
    return (*blocks, size_config(dtype, max_k, arch, 512, clustered=True))


def size_config(
    dtype: str, max_k: int, arch: str, threads: int, clustered: bool = False, stages: int = 0, blocks_per_sm: int = 0
) -> Config:
    """Share the SM's memory among as many blocks as leave each one room for a useful number of candidates."""
    item, finalists, entries = ITEM_BYTES[dtype], 64, ENTRIES_PER_THREAD * threads
    fixed = _DRIVER_SHARED_BYTES + sum(_selector_regions(threads, finalists).values())
    stages = stages or (2 if threads == 512 and ARCHS[arch].shared_per_sm > 200 * 1024 else 1)
    ring = threads // 32 * stages * TILE_BYTES
    needed = fixed + max(ring, 4 * max_k) + max(64 * threads, 5 * max_k)
    blocks_per_sm = blocks_per_sm or min(THREADS_PER_SM // threads, max(1, ARCHS[arch].shared_per_sm // needed))
    arena = _round_down(ARCHS[arch].shared_per_sm // blocks_per_sm - fixed, 128)
    candidates = min(_round_down((arena - max(ring, 4 * max_k)) // CANDIDATE_BYTES, threads), entries - 8 * threads)
    return Config(
        dtype, max_k, arch, threads, blocks_per_sm, clustered, stages,
        arena_bytes=arena,
        resident_capacity=min(_round_down((arena - 4 * max_k) // item, 64), entries),
        candidate_capacity=candidates,
        spill_capacity=entries - candidates if clustered else 8 * threads,
        finalist_capacity=finalists,
        sample_capacity=min(16 * threads, candidates * CANDIDATE_BYTES // item),
        sample_sparsity=max(32, threads // 8),
        safety_margin=4.0,
        guesses=2,
        merge_cost=20 * 1024 if item == 4 else 32 * 1024,
    )  # fmt: skip


def shrunken(config: Config) -> Config:
    """The same kernel with so little room that small rows reach the spill, the refinement and the re-read."""
    return replace(
        config,
        resident_capacity=config.max_k + 128,
        candidate_capacity=config.threads,
        spill_capacity=config.max_k + TILE_BYTES // 2,
        finalist_capacity=4,
        sample_capacity=512,
        safety_margin=0.0,
        guesses=1,
        merge_cost=config.max_k,
    )


@functools.lru_cache(maxsize=4096)
def plan(rows: int, cols: int, dtype: str, k: int, target: Target) -> Plan:
    """Long rows that would leave SMs idle get clusters. Others get the smallest block that suits them."""
    *blocks, clustered = variants(dtype, k, target.arch)
    if 2 * rows <= target.sms and cols > 1.5 * clustered.merge_cost:
        return lay_out(clustered, rows, cols, target)
    suited = (config for config in blocks if _has_room(config, cols, k) and _is_busy(config, rows, cols, target))
    return lay_out(next(suited, blocks[-1]), rows, cols, target)


def _has_room(config: Config, cols: int, k: int) -> bool:
    """Whether a row fits whole, or else the most candidates that its sample is likely to let pass."""
    sparsity = max(min(cols / (8 * config.threads), config.sample_sparsity), cols / config.sample_capacity)
    return cols <= config.resident_capacity or 2 * k + 32 * sparsity <= config.candidate_capacity + config.spill_capacity


def _is_busy(config: Config, rows: int, cols: int, target: Target) -> bool:
    """Whether there are rows enough for so small a block to fill the GPU, or too few columns for a larger one."""
    return 2 * rows > target.sms * config.blocks_per_sm or cols <= 8 * config.threads


def _cluster_size(rows: int, target: Target) -> int:
    """A cluster must lie within one GPC of some 16 SMs. That wastes up to a fifth of them, and more at other sizes."""
    fitting = (size for size in (16, 8, 6, 5, 4, 3) if rows * size <= 0.8 * target.sms)
    return min(next(fitting, 2), ARCHS[target.arch].max_cluster)


def lay_out(config: Config, rows: int, cols: int, target: Target) -> Plan:
    """The grid and the scratch with which `config` runs a shape."""
    cluster = _cluster_size(rows, target) if config.clustered else 1
    blocks = SCRATCH_BYTES // (config.spill_capacity * CANDIDATE_BYTES)
    if blocks > target.sms * config.blocks_per_sm:
        blocks = _round_down(blocks, target.sms * config.blocks_per_sm)
    scratch_bytes = SCRATCH_BYTES if cols + 7 > config.resident_capacity else 0
    return Plan(config, min(rows, blocks // cluster), cluster, scratch_bytes)


def _selector_regions(threads: int, finalists: int) -> dict[str, int]:
    return {
        "probe": 16 * 32,
        "histogram": 4 * BINS + 16,
        "late_winners": 4 * threads,
        "finalists": 8 * _round_up(finalists, 32),
        "finalist_owners": 2 * _round_up(finalists, 32),
        "warp_sums": 4 * 32,
        "warp_extremes": 8 * 32,
        "peer_counts": 4 * 16,
        "scalars": 48,
        "clock": 512,
    }


def _round_down(value: int, step: int) -> int:
    return value // step * step


def _round_up(value: int, step: int) -> int:
    return _round_down(value + step - 1, step)
