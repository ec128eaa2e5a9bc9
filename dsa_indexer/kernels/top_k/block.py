"""What every phase works with: the kernel's arguments, and a block's shared memory and place in its cluster."""

# mypy: disable-error-code="valid-type"

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64, Uint8

from dsa_indexer.kernels.primitives import ptx, warp
from dsa_indexer.kernels.primitives.formats import Format
from dsa_indexer.kernels.primitives.group import Group, GroupStorage, NamedBarrier
from dsa_indexer.kernels.primitives.memory import VECTOR_BYTES, Array, checked_size, dynamic_shared, vector_aligned
from dsa_indexer.kernels.primitives.warp import LANES
from dsa_indexer.kernels.primitives.windows import Windows
from dsa_indexer.kernels.select.context import Context, selector_storage
from dsa_indexer.kernels.top_k.config import MAX_CLUSTER_SIZE, PATHS, TopKConfig


class TopKParams(NamedTuple):
    """The kernel's run-time arguments, as entry.py makes them. Strides count bytes. An address of 0 means None."""

    scores: Int64
    row_stride: Int64
    origin_mask: Int32  # a row's memory begins at the column `start & origin_mask`, which is 0 but in `index`
    max_length: Int32  # a row with a longer window is passed over, for `index`'s fused kernels to take
    first_row: Int32
    end_row: Int32
    rows_per_cluster: Int32  # that it takes at a time: see cluster.py
    early: Int32  # 1 only if each cluster has one row, whose window it may then look at early: see prologue.py
    k: Int32
    windows: Windows
    tie_flip: Int32  # see select/keys.py
    deterministic: Int32
    scratch: Int64
    signals: Int32  # 1 if the next kernel is one of the same call's, which waits, and so may start early


def _storage(config: TopKConfig) -> Any:
    @cute.struct
    class TopKStorage:
        arena: vector_aligned(Uint8, config.arena_bytes)
        probe: vector_aligned(Uint8, LANES * VECTOR_BYTES)
        selector: selector_storage(config.threads)
        group: GroupStorage
        peer_counts: vector_aligned(Int32, MAX_CLUSTER_SIZE)
        coarse_key: vector_aligned(Int32, 2)
        candidate_count: cute.struct.MemRange[Int32, 1]
        filled: cute.struct.MemRange[Int32, 1]

    return checked_size(TopKStorage, config.shared_bytes)


@dataclass(frozen=True)
class TopKShared:
    """A block's shared memory. The arena has two uses, and the winners overlay its end once the tiles are done with.

    A short row:  | scores ................................................ | winners |
    A long row:   | sample, then candidates, then the sort's bitmap | stages of tiles |

    `TopKConfig` checks that the parts which are live together fit.
    """

    arena: Array
    pipeline: Array  # the stages of every warp: see stream.py
    winners: Array  # their columns
    probe: Array  # a vector for each lane of one warp
    peer_counts: Array  # the `candidate_count` of each block of the cluster
    coarse_key: Array  # from the warp that fits it to the others
    candidate_count: Array  # of those that want a position
    filled: Array  # of those that got one, once the count has passed the list's capacity


@dataclass(frozen=True)
class TopKBlock:
    """A block's threads, its shared memory and its place in its cluster.

    The blocks of a cluster share a row, and that of rank 0 leads them. A block that takes a row alone counts as a
    cluster of one.
    """

    config: TopKConfig
    format: Format
    selector: Context
    shared: TopKShared
    cluster_rank: Int32
    cluster_size: Int32
    cluster_index: Int32
    clusters: Int32
    spill_index: Int32  # the spill buffers lie by cluster rank, and then by cluster

    @staticmethod
    def current(config: TopKConfig) -> "TopKBlock":
        storage = dynamic_shared(_storage(config), clustered=config.clustered)
        has_sm90 = config.limits.has_sm90_instructions
        group = Group.of(config.threads, Int32(cute.arch.thread_idx()[0]), NamedBarrier.BLOCK, storage.group)
        selector = Context.of(
            group, storage.selector, finalist_capacity=config.finalist_capacity, has_sm90_instructions=has_sm90
        )
        arena = Array.of(storage.arena)
        shared = TopKShared(
            arena=arena,
            pipeline=arena.at(config.arena_bytes - config.pipeline_bytes),
            winners=arena.at(config.arena_bytes - config.winner_bytes).viewed(4),
            probe=Array.of(storage.probe).viewed(VECTOR_BYTES),
            peer_counts=Array.of(storage.peer_counts),
            coarse_key=Array.of(storage.coarse_key),
            candidate_count=Array.of(storage.candidate_count),
            filled=Array.of(storage.filled),
        )
        x, y, _ = cute.arch.block_idx()
        width, height, _ = cute.arch.grid_dim()
        place = (x, width, y, height) if config.clustered else (0, 1, x, width)
        rank, cluster_size, cluster_index, clusters = map(Int32, place)
        format = Format(config.dtype, has_sm90)
        spill_index = rank * clusters + cluster_index
        return TopKBlock(config, format, selector, shared, rank, cluster_size, cluster_index, clusters, spill_index)

    def alone(self, when: Boolean) -> "TopKBlock":
        """Return this block as a cluster of one if `when` holds, and otherwise as it is."""
        rank = ptx.choose(when, 0, self.cluster_rank)
        size = ptx.choose(when, 1, self.cluster_size)
        return replace(self, cluster_rank=rank, cluster_size=size)

    @cute.jit
    def with_pinned_thread(self) -> "TopKBlock":
        """Return this block with a thread index from which nothing can be computed ahead of this call."""
        group = replace(self.group, thread=warp.pinned(self.group.thread), lane=warp.pinned(self.group.lane))
        return replace(self, selector=replace(self.selector, group=group))

    def count_path(self, scratch: Int64, path: str, when: Boolean | bool = True) -> None:
        """Count that a row took one of `PATHS`, if the config `counts_paths`."""
        if self.config.counts_paths:
            counter = Array(scratch, 4, "global").at(PATHS.index(path))
            counter.fetch_add(1, when=(self.group.thread == 0) & (self.cluster_rank == 0) & when)

    @property
    def group(self) -> Group:
        """Return the group of all the block's threads."""
        return self.selector.group

    @property
    def leads(self) -> Boolean | bool:
        return not self.config.clustered or self.cluster_rank == 0
