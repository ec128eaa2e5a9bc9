"""Everything that a fused binary depends on, and the preconditions on its sizes. No DSL in here."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from dsa_indexer.kernels.archs import DRIVER_SHARED_BYTES
from dsa_indexer.kernels.score.config import FP8, WARPGROUP_THREADS, WARPGROUP_WARPS, ScoreConfig
from dsa_indexer.kernels.select import sizes
from dsa_indexer.kernels.select.sizes import CANDIDATE_BYTES, ITEMS_PER_BATCH, require

HEADER_BYTES = 128  # of a list, so that its candidates start on a line
OWNER_LEVELS = 2  # the room below a stack that says whose it is
THRESHOLD_THREADS = 128
MAXIMA = ITEMS_PER_BATCH * THRESHOLD_THREADS  # to which a sample is reduced
RESCORE_THREADS = 2 * WARPGROUP_THREADS  # that score and select. One more warpgroup holds the producers.

PRUNING_THREADS = 512  # in the kernels of prune/ that are not scorers
PROBED_KEYS = PRUNING_THREADS // 4  # a quad loads each
BAND_ROWS = 32
LEAST_KEYS_PER_WINNER = 52  # in a shorter window too many keys survive
SURVIVOR_QUERY_TILES = 2  # with more rows more keys survive in one of them, and with fewer L2 cannot supply the keys
BITMAP_ALIGNMENT = 128  # in columns: a whole key tile
VERDICT_BYTES = 128
KEY_NORM_BYTES = 32  # for each block that measures keys
MAX_MEASURING_BLOCKS = 128


@dataclass(frozen=True)
class PruningConfig:
    """The scorers of the kernels in prune/."""

    screens: tuple[ScoreConfig, ...]  # the filter's, with fewer heads
    survivors: ScoreConfig  # the filter's, but gathering
    stack_depth: int  # beside that one


@dataclass(frozen=True)
class IndexConfig:
    """A variant of the fused kernels. Any that can be built is exact on any shape; they differ in speed alone."""

    entry: ClassVar[str] = "dsa_indexer.kernels.index.entry"
    sources: ClassVar[tuple[str, ...]] = ("kernels/**/*.py",)

    scorer: ScoreConfig  # the filter's
    max_k: int
    sparsity: int  # the sample takes one key in so many
    stack_depth: int  # candidates that a lane of the filter holds for each of its rows
    capacity: int  # candidates in a row's list
    threads: int  # that finish a row
    shared_capacity: int  # candidates that they copy to shared memory
    risk: float = 1e-8  # that a row's threshold is too high, unless its scores were built against the sample
    always_folds: bool = False  # for tests: even a sample that would fit is folded, see threshold.py
    pruning: PruningConfig | None = None

    def __post_init__(self) -> None:
        max_k = self.max_k
        capacity = self.capacity
        require(self.scorer.mma == "wgmma", f"a scorer over {self.scorer.mma}: the sizes are those of SM90")
        require(self.stack_depth >= self.scorer.lane_keys, f"stacks of {self.stack_depth}: a tile's scores must fit")
        require(capacity % 2 == 0, f"a capacity of {capacity}: candidates are copied two at a time")
        require(self.shared_capacity <= capacity, f"{self.shared_capacity} of {capacity} candidates in shared memory")
        require(
            self.rescore_capacity >= max_k + self.scorer.tile_keys, f"a capacity of {capacity}: no tile fits past k"
        )
        sizes.batches_for(capacity, self.threads)  # which refuses too large a pool
        require(4 * max_k <= self.sparsity * MAXIMA, f"a sparsity of {self.sparsity}: the maxima must hold the rank")
        require(
            self.filter_bytes + DRIVER_SHARED_BYTES <= self.scorer.limits.shared_per_sm,
            f"a filter of {self.filter_bytes} bytes: an SM has {self.scorer.limits.shared_per_sm}",
        )
        if self.pruning:
            require(len(self.screens) in (1, 2), f"{len(self.screens)} screens: a route has room for two")
            require(self.scorer.key_bytes in (128, 256), "pruning other keys: a lane takes one or two of their words")

    def __str__(self) -> str:
        return self.label  # profilers show it in the kernels' names

    @property
    def arch(self) -> str:
        return self.scorer.arch

    @property
    def label(self) -> str:
        return f"fused-k{self.max_k}{self.scorer.label.removeprefix('score')}"

    @property
    def warm_flags(self) -> str:
        return f"--k {self.max_k} {self.scorer.warm_flags}"

    @property
    def sampler(self) -> ScoreConfig:
        return replace(self.scorer, sparsity=self.sparsity)

    @property
    def rescorer(self) -> ScoreConfig:
        """Return rescore.py's scorer: two warpgroups on one query tile, so that threads have registers to select."""
        own = self.scorer
        stages = 4 if own.key_tile_bytes <= 16 * 1024 else 2
        arena_bytes = own.query_tile_bytes + stages * own.key_tile_bytes
        threads = replace(own, warpgroups=2, producers=WARPGROUP_WARPS, max_stages=stages, max_items=1)
        return replace(threads, arena_bytes=arena_bytes)

    @property
    def rescore_capacity(self) -> int:
        return min(self.capacity, sizes.MAX_ITEMS_PER_THREAD * RESCORE_THREADS)

    @property
    def stack_bytes(self) -> int:
        """Return the bytes of all threads' stacks, for one of each lane's rows."""
        return (OWNER_LEVELS + self.stack_depth) * level_bytes(self.scorer)

    @property
    def filter_bytes(self) -> int:
        return self.scorer.shared_bytes + self.scorer.lane_rows * self.stack_bytes

    @property
    def list_bytes(self) -> int:
        """Return the least bytes of a row's scratch. Its sample lies where its candidates will."""
        return HEADER_BYTES + max(max(self.capacity, MAXIMA) * CANDIDATE_BYTES, self._screen_bytes(0))

    @property
    def screens(self) -> tuple[ScoreConfig, ...]:
        return self.pruning.screens if self.pruning else ()

    @property
    def survivor_filter(self) -> "IndexConfig":
        """Return the config with which filter.py takes the survivors."""
        assert self.pruning
        return replace(self, scorer=self.pruning.survivors, stack_depth=self.pruning.stack_depth, pruning=None)

    @property
    def survivor_scorer(self) -> ScoreConfig:
        return self.survivor_filter.scorer

    @property
    def survivor_rows(self) -> int:
        """Count the rows that share their survivors."""
        return SURVIVOR_QUERY_TILES * self.scorer.query_tile_rows

    def screen_offset(self, screen: int) -> int:
        """Return where a row's screen lies in its scratch: its vectors, and then their weights."""
        return self.list_bytes - self._screen_bytes(screen)

    def bitmap_bytes(self, span: Any) -> Any:
        """Return the bytes that a row tile's survivors take, for a multiple of `BITMAP_ALIGNMENT` columns."""
        return span // 8 + 4 * (span // self.survivor_scorer.tile_keys + 1)

    def pruning_bytes(self, span: Any, rows: Any, rows_per_request: Any) -> Any:
        """Return the bytes that pruning takes beside the lists, for a chunk of whole requests."""
        row_tiles = rows // rows_per_request * ((rows_per_request + self.survivor_rows - 1) // self.survivor_rows)
        return VERDICT_BYTES + MAX_MEASURING_BLOCKS * KEY_NORM_BYTES + row_tiles * self.bitmap_bytes(span)

    def _screen_bytes(self, first: int) -> int:
        return sum(screen.heads * (screen.key_bytes + 4) for screen in self.screens[first:])


def aggregate_heads(config: ScoreConfig) -> int:
    """Count the heads of a screen that hold its aggregate: see prune/aggregate.py."""
    return 2 if config.dtype == FP8 else 1


def level_bytes(config: ScoreConfig) -> int:
    """Return the bytes of one level of the stacks, which has a candidate for each thread of the math warps."""
    return config.warpgroups * WARPGROUP_THREADS * CANDIDATE_BYTES
