"""A thread's place in its block and team, the block's shared memory, and its collectives."""

import itertools
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from dsa_indexer.kernels import ptx, warp
from dsa_indexer.kernels.keys import Format
from dsa_indexer.kernels.memory import Array
from dsa_indexer.kernels.warp import LANES
from dsa_indexer.plan import Config


@dataclass(frozen=True)
class Shared:
    """The arena has two uses, and the winners overlay its end once the tiles are done with.

    A short row or a sample:  | scores ..................................... | winners |
    A streamed row:           | candidate scores | their columns | ring of tiles ..... |
    """

    scores: Array
    columns: Array
    ring: Array
    winners: Array
    histogram: Array
    marks: Array
    finalists: Array
    finalist_positions: Array
    per_warp: Array  # four words for each warp
    found_bin: Array
    cutoff: Array
    finalist_count: Array
    candidate_count: Array

    @staticmethod
    def carve(config: Config) -> "Shared":
        base = Int32(cute.arch.get_dyn_smem(cutlass.Uint8, alignment=128).toint())
        offsets = itertools.accumulate(config.regions.values(), initial=0)
        start = {name: base + offset for name, offset in zip(config.regions, offsets, strict=False)}
        arena_end = start["arena"] + config.arena_bytes
        return Shared(
            scores=Array(start["arena"], config.item_bytes),
            columns=Array(start["arena"] + config.candidate_capacity * config.item_bytes),
            ring=Array(arena_end - config.ring_bytes, 1),
            winners=Array(arena_end - 4 * config.max_k),
            histogram=Array(start["histogram"]),
            marks=Array(start["marks"], 2),
            finalists=Array(start["finalists"], 8),
            finalist_positions=Array(start["finalist_positions"], 2),
            per_warp=Array(start["per_warp"]),
            found_bin=Array(start["scalars"]),
            cutoff=Array(start["scalars"] + 16),
            finalist_count=Array(start["scalars"] + 24),
            candidate_count=Array(start["scalars"] + 28),
        )


@dataclass(frozen=True)
class Block:
    """The blocks that share a row are a team: a cluster, or one block alone. The block of rank 0 leads it."""

    config: Config
    format: Format
    shared: Shared
    thread: Int32
    lane: Int32
    warp: Int32
    rank: Int32
    team_size: Int32

    @staticmethod
    def current(config: Config) -> "Block":
        thread = Int32(cute.arch.thread_idx()[0])
        return Block(
            config,
            Format(config.dtype),
            Shared.carve(config),
            thread,
            lane=thread & (LANES - 1),
            warp=warp.read_lane(ptx.divide(thread, LANES), 0),  # the shuffle tells the compiler that it is uniform
            rank=Int32(cute.arch.block_idx_in_cluster() if config.clustered else 0),
            team_size=Int32(cute.arch.block_in_cluster_dim()[0] if config.clustered else 1),
        )

    @property
    def threads(self) -> int:
        return self.config.threads

    @property
    def warps(self) -> int:
        return self.threads // LANES

    def sync(self) -> None:
        ptx.do("bar.sync 0;")

    def sum_before(self, value: Int32) -> Int32:
        """The sum over the lower threads. All threads call it, and sync before the next collective."""
        running = warp.running_sum(value)
        self.shared.per_warp.store(self.warp, running, when=self.lane == LANES - 1)
        self.sync()
        return warp.reduce("add", self.shared.per_warp.load(self.lane, when=self.lane < self.warp)) + running - value

    def maxima(self, values: list[Int32]) -> list[Int32]:
        """The block's maximum of each of four values. All threads call it, and sync before the next collective."""
        per_warp = self.shared.per_warp
        per_warp.store_words(4 * self.warp, [warp.reduce("max", value) for value in values], when=self.lane == 0)
        self.sync()
        return [warp.reduce("max", value) for value in per_warp.load_words(4 * (self.lane & (self.warps - 1)), 4)]
