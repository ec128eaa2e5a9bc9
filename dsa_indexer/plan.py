"""From a shape, dtype, k and target to a frozen kernel config and its grid. No DSL and no torch in here."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

MAX_K = 4096
MAX_COLS = 2**30
MAX_ROWS = 2**31 - 1

SCRATCH_BYTES = 32 * 2**20  # all the spill buffers of one launch
SPILL_ENTRY_BYTES = 8  # a score and its column
ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}

BINS = 1024
UNIT = 8  # scores that a thread of the selector takes at a time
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
    lookahead: int  # further tiles that it asks L2 to fetch
    arena_bytes: int  # shared memory for a whole row, or else for candidates and tiles
    resident_capacity: int  # the longest window that is held whole
    candidate_capacity: int  # candidates in shared memory
    spill_capacity: int  # further candidates in the block's spill buffer
    finalist_capacity: int  # so few scores left in the cutoff's bin are ranked by comparing all pairs
    sample_capacity: int
    tune: tuple = ()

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
        entries = max(self.resident_capacity + UNIT, self.candidate_capacity + self.spill_capacity)
        return {"arena": self.arena_bytes, **_selector_regions(entries, self.finalist_capacity)}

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
    blocks = [size_config(dtype, max_k, arch, threads) for threads in (128, 256, 512, 1024) if max_k <= 16 * threads]
    return (*blocks, size_config(dtype, max_k, arch, 512, clustered=True))


def size_config(
    dtype: str, max_k: int, arch: str, threads: int, clustered: bool = False, stages: int = 1, blocks_per_sm: int = 0
) -> Config:
    """Share the SM's memory among as many blocks as leave each one room for a useful number of candidates."""
    item, finalists, entries = ITEM_BYTES[dtype], 128, 64 * threads
    fixed = _DRIVER_SHARED_BYTES + sum(_selector_regions(entries, finalists).values())
    ring = threads // 32 * stages * TILE_BYTES
    needed = fixed + max(ring, 4 * max_k) + max(64 * threads, 5 * max_k)
    blocks_per_sm = blocks_per_sm or min(THREADS_PER_SM // threads, max(1, ARCHS[arch].shared_per_sm // needed))
    arena = _round_down(ARCHS[arch].shared_per_sm // blocks_per_sm - fixed, 128)
    candidates = min(_round_down((arena - max(ring, 4 * max_k)) // (item + 4), 32), entries // 2)
    return Config(
        dtype, max_k, arch, threads, blocks_per_sm, clustered, stages,
        lookahead=0,
        arena_bytes=arena,
        resident_capacity=min((arena - 4 * max_k) // item, entries) - UNIT,
        candidate_capacity=candidates,
        spill_capacity=entries - candidates if clustered else 8 * threads,
        finalist_capacity=finalists,
        sample_capacity=min(16 * threads, candidates * (item + 4) // item),
    )  # fmt: skip


def shrunken(config: Config) -> Config:
    """The same kernel with so little room that small rows reach the spill, the refinement and the re-read."""
    return replace(
        config,
        resident_capacity=config.max_k + 64,
        candidate_capacity=256,
        spill_capacity=config.max_k * 3 // 2,
        finalist_capacity=4,
        sample_capacity=512,
    )


@functools.lru_cache(maxsize=4096)
def plan(rows: int, cols: int, dtype: str, k: int, target: Target) -> Plan:
    *blocks, cluster = variants(dtype, k, target.arch)
    if 2 * rows <= target.sms and cols > cluster.resident_capacity:
        return lay_out(cluster, rows, cols, target)
    for config in blocks:
        roomy = cols <= config.resident_capacity or 1.75 * k <= config.candidate_capacity
        busy = 2 * rows > target.sms * config.blocks_per_sm or cols <= 16 * config.threads
        if roomy and busy:
            break
    return lay_out(config, rows, cols, target)


def lay_out(config: Config, rows: int, cols: int, target: Target) -> Plan:
    """The grid and the scratch with which `config` runs a shape."""
    cluster = 1
    if config.clustered:
        spare_sms = max(2, target.sms // max(rows, 1))
        cluster = min(ARCHS[config.arch].max_cluster, 1 << spare_sms.bit_length() - 1)
    blocks = SCRATCH_BYTES // (config.spill_capacity * SPILL_ENTRY_BYTES)
    scratch_bytes = SCRATCH_BYTES if cols > config.resident_capacity else 0
    return Plan(config, min(rows, blocks // cluster), cluster, scratch_bytes)


def _selector_regions(entries: int, finalists: int) -> dict[str, int]:
    return {
        "histogram": 4 * BINS,
        "marks": _round_up(2 * _round_up(entries, UNIT) // UNIT, 16),
        "finalists": 8 * _round_up(finalists, 32),
        "finalist_positions": 2 * _round_up(finalists, 32),
        "per_warp": 16 * 32,
        "scalars": 64,
    }


def _round_down(value: int, step: int) -> int:
    return value // step * step


def _round_up(value: int, step: int) -> int:
    return _round_down(value + step - 1, step)
