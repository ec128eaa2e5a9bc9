"""From a shape, dtype, k and target to a frozen kernel config and its grid. No DSL in here."""

import functools
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

from dsa_indexer.kernels.archs import ARCHS, DRIVER_SHARED_BYTES, Limits, check_can_imitate
from dsa_indexer.ops.target import Target

MAX_K = 4096
MAX_COLS = 2**30
MAX_ROWS = 2**31 - 1

ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
CANDIDATE_BYTES = 8  # a score and its column
SCRATCH_BYTES = 32 * 2**20  # all the spill buffers of one launch
SCRATCH_ALIGNMENT = 16
PATHS = ("first_guess", "second_guess", "reread", "spill")  # an int32 counter each, with `Config.counts_paths`
TILE_BYTES = 2048  # what a warp of the streaming pass takes at a time
BINS = 1024
STEP = 8  # entries that a thread of the selector takes at a time

_ENTRIES_PER_THREAD = 32  # the selector keeps a bit for each, in one register
_THREADS_PER_SM = 1024  # leaves each thread 64 registers
_MAX_SKEW = 7  # a window keeps its offset from a 16-byte boundary in shared memory
_MAX_EDGES = 70  # scores of a window that lie outside its whole vectors
_MERGE_COST = 22_000  # a block streams so many scores in the time that a cluster takes to merge its lists
_UNEVEN_ROW_BYTES = 2**20  # from here on, waiting for the SMs that got one more row costs more than merging halves


@dataclass(frozen=True)
class Config:
    """Everything that a binary depends on. Any config is exact on any shape; they differ in speed alone."""

    entry: ClassVar[str] = "dsa_indexer.kernels.entry"
    sources: ClassVar[tuple[str, ...]] = ("kernels/**/*.py", "ops/top_k/plan.py")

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
    sample_capacity: int
    sample_sparsity: int  # a long row's sample takes one score in so many, where its capacity allows
    finalist_capacity: int = 64  # so few undecided scores are ranked by comparing all pairs
    safety_margin: float = 4.0  # standard deviations by which a guessed threshold errs on the low side
    guesses_twice: bool = True  # before the threshold is found by radix passes over the row
    like: str | None = None  # another arch, whose limits and instructions it keeps to, so that `arch` can test them
    counts_paths: bool = False  # for tests: the scratch starts with a count of the rows that took each of `PATHS`

    def __str__(self) -> str:
        return self.label  # profilers show it in the kernel's name

    @property
    def label(self) -> str:
        arch = f"{self.arch}-like-{self.like}" if self.like else self.arch
        return f"{self.dtype}-k{self.max_k}-{arch}-{'cluster' if self.clustered else 'block'}{self.threads}"

    @property
    def warm_flags(self) -> str:
        return f"--dtype {self.dtype} --k {self.max_k}"

    @property
    def limits(self) -> Limits:
        return ARCHS[self.like or self.arch]

    @property
    def counter_bytes(self) -> int:
        return 4 * len(PATHS) if self.counts_paths else 0

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.dtype]

    @property
    def ring_bytes(self) -> int:
        return _ring_bytes(self.threads, self.stages)

    @property
    def regions(self) -> dict[str, int]:
        """The bytes of each part of a block's shared memory, in order."""
        return {"arena": self.arena_bytes, **_selector_regions(self.threads)}

    @property
    def shared_bytes(self) -> int:
        return sum(self.regions.values())


class Grid(NamedTuple):
    teams: int  # blocks, or clusters of them; each takes every `teams`-th row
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
    blocks = [_size(dtype, max_k, arch, threads, False) for threads in (128, 256, 512) if max_k <= STEP * threads]
    clusters = [_size(dtype, max_k, arch, 512, True)] if ARCHS[arch].max_cluster > 1 else []
    return (*blocks, *clusters)


def shrunken(config: Config) -> Config:
    """The same kernel with so little room that small rows reach the spill, the refinement and the re-read."""
    return replace(
        config,
        resident_capacity=config.max_k + 128,
        candidate_capacity=config.threads,
        spill_capacity=config.max_k + TILE_BYTES // 2,
        sample_capacity=512,
        finalist_capacity=4,
        safety_margin=0.0,
        guesses_twice=config.threads == 256,  # one variant covers the second guess, and the others re-read often
    )


def choose(rows: int, cols: int, dtype: str, k: int, target: Target) -> Config:
    """Long rows that would load the SMs unevenly get clusters. Others get the smallest block that suits them."""
    configs, cluster_size = variants(dtype, k, target.arch), _cluster_size(rows, target)
    few_rows = 2 * rows <= target.sms and cols - cols / cluster_size > _MERGE_COST
    uneven = target.sms < rows <= 1.5 * target.sms and cols * ITEM_BYTES[dtype] >= _UNEVEN_ROW_BYTES
    if cluster_size > 1 and (few_rows or uneven):
        return configs[-1]
    blocks = [config for config in configs if not config.clustered]
    suited = (config for config in blocks if _has_room(config, cols, k) and _fills(config, rows, cols, target))
    return next(suited, blocks[-1])


def lay_out(config: Config, rows: int, cols: int, target: Target) -> Grid:
    """The grid and the scratch with which `config` runs a shape. Every block owns a spill buffer."""
    team_size = _cluster_size(rows, target) if config.clustered else 1
    if config.clustered and team_size < 2:
        raise ValueError(f"{config.label} needs clusters, and none fits the current stream's part of the GPU")
    blocks = (SCRATCH_BYTES - config.counter_bytes) // (config.spill_capacity * CANDIDATE_BYTES)
    wave = target.sms * config.blocks_per_sm
    if blocks > wave and not config.clustered:
        blocks = _round_down(blocks, wave)
    may_stream = cols + _MAX_SKEW > config.resident_capacity
    return Grid(min(rows, blocks // team_size), team_size, SCRATCH_BYTES if may_stream else 0)


def _has_room(config: Config, cols: int, k: int) -> bool:
    """Whether a row fits whole, or else the most candidates that its sample is likely to let pass."""
    sparsity = max(min(cols / (STEP * config.threads), config.sample_sparsity), cols / config.sample_capacity)
    candidates = 2 * k + 32 * sparsity
    return cols <= config.resident_capacity or candidates <= config.candidate_capacity + config.spill_capacity


def _fills(config: Config, rows: int, cols: int, target: Target) -> bool:
    """Whether so small a block keeps the GPU as busy as a larger one would."""
    wave = target.sms * config.blocks_per_sm
    if cols <= STEP * config.threads and config.threads >= 256:  # more would be idle, and fewer slow on the histogram
        return True
    if cols * config.item_bytes > 128 * 1024:  # a last, partial wave of slow blocks would leave memory idle
        return wave / 2 < rows <= wave
    return wave / 2 < rows


def _cluster_size(rows: int, target: Target) -> int:
    """A cluster must lie within one GPC of some 16 SMs. That wastes up to a fifth of them, and more at other sizes."""
    fitting = (size for size in (16, 8, 6, 5, 4, 3) if rows * size <= 0.8 * target.sms)
    return min(next(fitting, 2), target.max_cluster, ARCHS[target.arch].max_cluster)


@functools.cache
def _size(dtype: str, max_k: int, arch: str, threads: int, clustered: bool) -> Config:
    """Share the SM's memory among as many blocks as leave each one room for a useful number of candidates."""
    item, shared_per_sm, entries = ITEM_BYTES[dtype], ARCHS[arch].shared_per_sm, _ENTRIES_PER_THREAD * threads
    stages = 2 if threads == 512 and shared_per_sm > 200 * 1024 else 1  # fewer blocks need more in flight each
    winner_bytes = 4 * max_k
    overlay_bytes = max(_ring_bytes(threads, stages), winner_bytes)
    fixed_bytes = DRIVER_SHARED_BYTES + sum(_selector_regions(threads).values())
    least_bytes = fixed_bytes + overlay_bytes + STEP * threads * CANDIDATE_BYTES
    blocks_per_sm = min(_THREADS_PER_SM // threads, shared_per_sm // least_bytes)
    arena_bytes = _round_down(shared_per_sm // blocks_per_sm - fixed_bytes, 128)
    candidates = min(_round_down((arena_bytes - overlay_bytes) // CANDIDATE_BYTES, threads), entries - STEP * threads)
    # The re-read's last resort lets a whole tile of ties pass beyond the k winners, and the edges join them.
    least_spill = -_round_down(candidates - (max_k + TILE_BYTES // item + _MAX_EDGES), threads)
    return Config(
        dtype,
        max_k,
        arch,
        threads,
        blocks_per_sm,
        clustered,
        stages,
        arena_bytes,
        resident_capacity=min(_round_down((arena_bytes - winner_bytes) // item, 64), entries),
        candidate_capacity=candidates,
        spill_capacity=entries - candidates if clustered else max(STEP * threads, least_spill),
        sample_capacity=2 * STEP * threads,
        sample_sparsity=max(32, threads // 8),
    )


def _ring_bytes(threads: int, stages: int) -> int:
    return threads // 32 * stages * TILE_BYTES


def _selector_regions(threads: int) -> dict[str, int]:
    return {
        "probe": 16 * 32,
        "histogram": 4 * BINS + 16,  # and the word that takes the counts of lanes that are off
        "late_winners": 4 * threads,
        "finalists": 8 * Config.finalist_capacity,
        "finalist_owners": 2 * Config.finalist_capacity,
        "warp_sums": 4 * 32,
        "warp_extremes": 8 * 32,
        "peer_counts": 4 * 16,
        "scalars": 48,
    }


def _round_down(value: int, step: int) -> int:
    return value // step * step
