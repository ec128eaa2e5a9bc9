"""A block's place in its team, and its shared memory."""

# mypy: disable-error-code="valid-type"

from dataclasses import dataclass, replace
from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64, Uint8

from dsa_indexer.kernels.primitives import ptx, warp
from dsa_indexer.kernels.primitives.formats import Format
from dsa_indexer.kernels.primitives.group import Group, GroupStorage
from dsa_indexer.kernels.primitives.memory import VECTOR_BYTES, Array, checked_size, dynamic_shared, vector_aligned
from dsa_indexer.kernels.primitives.warp import LANES
from dsa_indexer.kernels.select.context import Context, selector_storage
from dsa_indexer.kernels.top_k.config import MAX_TEAM_SIZE, PATHS, TopKConfig


def _storage(config: TopKConfig) -> Any:
    @cute.struct
    class Storage:
        arena: vector_aligned(Uint8, config.arena_bytes)
        probe: vector_aligned(Uint8, LANES * VECTOR_BYTES)
        selector: selector_storage(config.threads)
        group: GroupStorage
        peer_counts: vector_aligned(Int32, MAX_TEAM_SIZE)
        coarse_key: vector_aligned(Int32, 2)
        candidate_count: cute.struct.MemRange[Int32, 1]
        filled: cute.struct.MemRange[Int32, 1]

    return checked_size(Storage, config.shared_bytes)


@dataclass(frozen=True)
class Shared:
    """The arena has two uses, and the winners overlay its end once the tiles are done with.

    A short row:  | scores ............................................. | winners |
    A long row:   | sample, then candidates, then the sort's bitmap | ring of tiles |

    `Config` checks that the parts which are live together fit.
    """

    arena: Array
    ring: Array
    winners: Array  # their columns
    probe: Array  # a vector for each lane of one warp
    peer_counts: Array  # the `candidate_count` of each block of the team
    coarse_key: Array  # from the warp that fits it to the others
    candidate_count: Array  # of those that want a position
    filled: Array  # of those that got one, once the count has passed the list's capacity


@dataclass(frozen=True)
class Block:
    """The blocks that share a row are a team: a cluster, or one block alone. That of cluster rank 0 leads it."""

    config: TopKConfig
    format: Format
    selector: Context
    shared: Shared
    cluster_rank: Int32
    team_size: Int32
    team: Int32
    teams: Int32
    spill_index: Int32  # the spill buffers lie by cluster rank, and then by team

    @staticmethod
    def current(config: TopKConfig) -> "Block":
        storage = dynamic_shared(_storage(config), clustered=config.clustered)
        has_sm90 = config.limits.has_sm90_instructions
        group = Group.of(config.threads, Int32(cute.arch.thread_idx()[0]), 0, storage.group)
        selector = Context.of(
            group, storage.selector, finalist_capacity=config.finalist_capacity, has_sm90_instructions=has_sm90
        )
        arena = Array.of(storage.arena)
        shared = Shared(
            arena=arena,
            ring=arena.at(config.arena_bytes - config.ring_bytes),
            winners=arena.at(config.arena_bytes - config.winner_bytes).viewed(4),
            probe=Array.of(storage.probe).viewed(VECTOR_BYTES),
            peer_counts=Array.of(storage.peer_counts),
            coarse_key=Array.of(storage.coarse_key),
            candidate_count=Array.of(storage.candidate_count),
            filled=Array.of(storage.filled),
        )
        (x, y, _), (width, height, _) = cute.arch.block_idx(), cute.arch.grid_dim()
        place = (x, width, y, height) if config.clustered else (0, 1, x, width)
        rank, team_size, team, teams = map(Int32, place)
        format = Format(config.dtype, has_sm90)
        return Block(config, format, selector, shared, rank, team_size, team, teams, rank * teams + team)

    def alone(self, when: Boolean) -> "Block":
        """A cluster's block as a team of its own."""
        rank, size = ptx.choose(when, 0, self.cluster_rank), ptx.choose(when, 1, self.team_size)
        return replace(self, cluster_rank=rank, team_size=size)

    def with_pinned_thread(self) -> "Block":
        """Nothing that is derived from the result's thread index can be computed ahead of this call."""
        group = replace(self.group, thread=warp.pinned(self.group.thread), lane=warp.pinned(self.group.lane))
        return replace(self, selector=replace(self.selector, group=group))

    def count_path(self, scratch: Int64, path: str, when: Boolean | bool = True) -> None:
        if self.config.counts_paths:
            counter = Array(scratch, 4, "global").at(PATHS.index(path))
            counter.fetch_add(1, when=(self.group.thread == 0) & (self.cluster_rank == 0) & when)

    @property
    def group(self) -> Group:
        """All of the block's threads."""
        return self.selector.group

    @property
    def leads(self) -> Boolean | bool:
        return not self.config.clustered or self.cluster_rank == 0
