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
from dsa_indexer.ops.top_k.plan import CANDIDATE_BYTES, Config


@dataclass(frozen=True)
class Shared:
    """The arena has two uses, and the winners overlay its end once the tiles are done with.

    A short row:     | scores ........................... | winners |
    A streamed row:  | sample, then candidates | ring of tiles .... |
    """

    scores: Array
    candidates: Array
    ring: Array
    winners: Array
    probe: Array
    histogram: Array
    late_winners: Array  # a mask for each thread
    finalists: Array
    finalist_owners: Array
    warp_sums: Array
    warp_extremes: Array
    peer_counts: Array
    found_bin: Array
    cutoff: Array
    coarse_key: Array
    finalist_count: Array
    candidate_count: Array

    @staticmethod
    def carve(config: Config) -> "Shared":
        base = Int32(cute.arch.get_dyn_smem(cutlass.Uint8, alignment=128).toint())
        # The address holds the block's rank in its top byte. Left alone, the compiler reads that again at every use.
        base = warp.reduce("max", base) if config.clustered else base & 0xFFFFFF
        offsets = itertools.accumulate(config.regions.values(), initial=0)
        start = {name: base + offset for name, offset in zip(config.regions, offsets, strict=False)}
        arena_end = start["arena"] + config.arena_bytes
        return Shared(
            scores=Array(start["arena"], config.item_bytes),
            candidates=Array(start["arena"], CANDIDATE_BYTES),
            ring=Array(arena_end - config.ring_bytes, 1),
            winners=Array(arena_end - 4 * config.max_k),
            probe=Array(start["probe"], 16),
            histogram=Array(start["histogram"]),
            late_winners=Array(start["late_winners"]),
            finalists=Array(start["finalists"], 8),
            finalist_owners=Array(start["finalist_owners"], 2),
            warp_sums=Array(start["warp_sums"]),
            warp_extremes=Array(start["warp_extremes"], 8),
            peer_counts=Array(start["peer_counts"]),
            found_bin=Array(start["scalars"]),
            cutoff=Array(start["scalars"] + 16),
            coarse_key=Array(start["scalars"] + 32),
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
    team: Int32
    teams: Int32

    @staticmethod
    def current(config: Config) -> "Block":
        thread = Int32(cute.arch.thread_idx()[0])
        (x, y, _), (width, height, _) = cute.arch.block_idx(), cute.arch.grid_dim()
        rank, team_size, team, teams = map(Int32, (x, width, y, height) if config.clustered else (0, 1, x, width))
        lane, warp_index = thread & (LANES - 1), ptx.divide(thread, LANES)
        shared, format = Shared.carve(config), Format(config.dtype, config.limits.has_sm90_instructions)
        return Block(config, format, shared, thread, lane, warp_index, rank, team_size, team, teams)

    @property
    def threads(self) -> int:
        return self.config.threads

    @property
    def warps(self) -> int:
        return self.threads // LANES

    @property
    def leads(self) -> cutlass.Boolean | bool:
        return not self.config.clustered or self.rank == 0

    def sync(self) -> None:
        ptx.do("bar.sync 0;")

    def sum_before(self, value: Int32) -> Int32:
        """The sum over the lower threads. All threads call it, and sync before the next sum."""
        running = warp.running_sum(value)
        self.shared.warp_sums.store(self.warp, running, when=self.lane == LANES - 1)
        self.sync()
        return warp.reduce("add", self.shared.warp_sums.load(self.lane, when=self.lane < self.warp)) + running - value

    def sum(self, value: Int32) -> Int32:
        """All threads call it, and sync before the next sum."""
        self.shared.warp_sums.store(self.warp, warp.reduce("add", value), when=self.lane == 0)
        self.sync()
        return warp.reduce("add", self.shared.warp_sums.load(self.lane, when=self.lane < self.warps))

    def extremes(self, lowest: Int32, highest: Int32, slot: int) -> tuple[Int32, Int32]:
        """The block's minimum of the one and maximum of the other. All threads call it, and sync before they use
        the same `slot`, 0 or 1, again."""
        per_warp = self.shared.warp_extremes.at(slot * self.warps)
        per_warp.store_words(self.warp, [warp.reduce("min", lowest), warp.reduce("max", highest)], when=self.lane == 0)
        self.sync()
        lowest, highest = per_warp.load_words(self.lane & (self.warps - 1), 2)
        return warp.reduce("min", lowest), warp.reduce("max", highest)
