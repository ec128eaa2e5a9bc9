"""All that the blocks of a cluster do together: they share out its rows, and merge their lists of candidates.

Every cluster barrier of the kernel is here. A cluster has only one, so each arrive must be followed by a wait before
the next. For each pass over a row:

    merge_lists        arrive, wait    every block's list and count are complete
                       arrive, wait    only if a block has spilled: its buffer in global memory is visible too
                       ...             the leader copies the other blocks' lists
                       arrive          this block has read all that it wants of the others
    ...                                the leader selects, without waiting for them
    release            wait            nobody reads this block any more: it may reuse its list, or exit

If the lists do not fit together, nothing is copied. Then `release` and the rest of the filter are followed by:

    merge_in_rounds    arrive, wait    every block's list and count are complete, its spill buffer too
                       ...             the leader copies as much of the lists as fits, keeps the best, and so on
                       arrive          as above, for another `release`

A block that takes a row alone needs none of them. All blocks of a cluster see the same counts, so they take the
same branches. All threads of the cluster call each function.
"""

from collections.abc import Callable
from dataclasses import replace

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32

from dsa_indexer.kernels.primitives import ptx, warp
from dsa_indexer.kernels.primitives.warp import LANES
from dsa_indexer.kernels.primitives.windows import window
from dsa_indexer.kernels.select.pool import Candidates
from dsa_indexer.kernels.top_k.block import TopKBlock, TopKParams
from dsa_indexer.kernels.top_k.config import MAX_CLUSTER_SIZE
from dsa_indexer.kernels.top_k.row import length_of

_CANDIDATES_PER_LOAD = 2  # one vector
_WARP_LOAD = _CANDIDATES_PER_LOAD * LANES

assert MAX_CLUSTER_SIZE <= 16, "the jobs are two masks in one word"


@cute.jit
def merge_lists(block: TopKBlock, candidates: Candidates) -> Int32:
    """Append the other blocks' lists to the leader's, if they fit, and give every block the total."""
    total = Int32(0)
    if cutlass.const_expr(block.config.clustered):
        if block.cluster_size > 1:  # noqa: SIM108 - a run-time branch
            total = _merge_with_peers(block, candidates)
        else:
            total = _own_count(block)
    else:
        total = _own_count(block)
    return total


@cute.jit
def release(block: TopKBlock) -> None:
    """Wait until nobody reads this block's list. It follows a merge: before another pass, or a cluster's next row."""
    if cutlass.const_expr(block.config.clustered):
        if block.cluster_size > 1:
            cute.arch.cluster_wait()
        else:
            block.group.sync()
    else:
        block.group.sync()


def _own_count(block: TopKBlock) -> Int32:
    """Wait until the block's own list is complete, and return its count."""
    block.group.sync()
    return block.shared.candidate_count.load()


@cute.jit
def _merge_with_peers(block: TopKBlock, candidates: Candidates) -> Int32:
    """Merge the lists of a cluster of several blocks, as `merge_lists` describes."""
    _sync_cluster_shared()
    counts = _read_counts(block)
    total = warp.reduce("add", counts)
    if total <= candidates.shared_capacity:
        _copy_from_peers(block, candidates.unspilled(), counts)
    elif total <= candidates.capacity:
        if warp.reduce("max", counts) > candidates.shared_capacity:
            _sync_cluster()
        _copy_from_peers(block, candidates, counts)
    block.group.sync()
    cute.arch.cluster_arrive_relaxed()
    return total


@cute.jit
def merge_in_rounds(block: TopKBlock, candidates: Candidates, k: Int32, keep_best: Callable[[Int32], None]) -> Int32:
    """Merge lists that do not fit together, and give the leader the size of its own.

    That list must start with at most k, as `keep_best(size)` leaves it. Each round takes an equal part of every peer's
    list, since each peer has its own warps.
    """
    group = block.group
    done = Int32(0)
    part = ptx.divide(candidates.capacity - k, block.cluster_size - 1) & -_CANDIDATES_PER_LOAD
    _sync_cluster()
    counts = _read_counts(block)
    size = warp.read_lane(counts, 0)
    left = block.cluster_rank == 0
    while left:
        parts = ptx.choose(group.lane == 0, size, ptx.clamp(counts - done, 0, part))
        _copy_from_peers(block, candidates, parts, done)
        group.sync()
        size = warp.reduce("add", parts)
        done += part
        left = warp.ballot((group.lane > 0) & (counts > done)) != 0
        if left & (size > k):
            keep_best(size)
            size = k
    cute.arch.cluster_arrive_relaxed()
    return size


@cute.jit
def _read_counts(block: TopKBlock) -> Int32:
    """Give lane r of every warp the candidate count of cluster rank r."""
    group = block.group
    shared = block.shared
    names_a_block = group.lane < block.cluster_size
    if (group.warp == 0) & names_a_block:
        shared.peer_counts.store(group.lane, shared.candidate_count.in_block(group.lane).load())
    group.sync()
    return shared.peer_counts.load(group.lane, when=names_a_block)


@cute.jit
def _copy_from_peers(block: TopKBlock, candidates: Candidates, counts: Int32, skipped: Int32 | int = 0) -> None:
    """Copy the peers' candidates to the leader, whose warps are dealt out to the peers and take turns at each.

    Lane r has the number to take from cluster rank r, after the first `skipped`. Lane 0 has the leader's own count.
    """
    group = block.group
    peers = block.cluster_size - 1
    assert group.warps >= block.config.limits.max_cluster - 1, "every peer needs a warp"
    warps_per_peer = ptx.divide_small(Int32(group.warps), peers)
    turn = ptx.divide_small(group.warp, peers)
    peer = 1 + group.warp - turn * peers
    if (block.cluster_rank == 0) & (turn < warps_per_peer):
        count = warp.read_lane(counts, peer)
        base = warp.reduce("add", ptx.choose(group.lane < peer, counts, 0))
        loads = 4 if cutlass.const_expr(candidates.spill is None) else 2  # in flight, as the registers allow
        first = skipped + turn * (loads * _WARP_LOAD) + _CANDIDATES_PER_LOAD * group.lane
        count += skipped
        base -= skipped
        while first < count:
            _copy_turn(_list_of(block, candidates, peer), candidates, base, loads, first, count)
            first += warps_per_peer * (loads * _WARP_LOAD)


def _list_of(block: TopKBlock, own: Candidates, peer: Int32) -> Candidates:
    """Locate a peer's list, given this block's `own`."""
    distance = (peer - block.cluster_rank) * block.clusters * block.config.spill_capacity
    return replace(own, shared=own.shared.in_block(peer), spill=own.spill and own.spill.at(distance))


def _copy_turn(source: Candidates, target: Candidates, base: Int32, loads: int, first: Int32, count: Int32) -> None:
    """Copy one warp's turn of candidates. All loads precede the first store, so that it waits for the peer once."""
    offsets = range(0, loads * _WARP_LOAD, _WARP_LOAD)
    pairs = [source.get(first + offset, when=count - first > offset, items=_CANDIDATES_PER_LOAD) for offset in offsets]
    for offset, words in zip(offsets, pairs, strict=True):
        target.put(base + first + offset, words[:2], when=count - first > offset)
        target.put(base + first + offset + 1, words[2:], when=count - first > offset + 1)


def _sync_cluster() -> None:
    """Wait for all blocks of the cluster, and see all that they wrote."""
    cute.arch.cluster_arrive()
    cute.arch.cluster_wait()


def _sync_cluster_shared() -> None:
    """Wait for all blocks, and see what they wrote to their own shared memory, without a global fence."""
    ptx.do("fence.release.sync_restrict::shared::cta.cluster;")
    cute.arch.cluster_arrive_relaxed()
    cute.arch.cluster_wait()
    ptx.do("fence.acquire.sync_restrict::shared::cluster.cluster;")


# Which of a cluster's rows its blocks share, by their live lengths. Every warp of the cluster finds the same.
#
# A cluster takes one row at a time, and shares it, or else up to one for each block. Then it first filters those that
# are worth sharing, one after the other, and each of the rest goes to one block. The rows are dealt out to the clusters
# in turn, since neighbours, such as the drafts of one request, tend to be long together.


@cute.jit
def jobs_of(block: TopKBlock, params: TopKParams, last: Int32) -> Int32:
    """Work out this block's jobs among the cluster's rows from `last` down, as a mask.

    Bit 16 + l says that it shares the l-th of those rows, and bit l that it takes that row alone. Lane l looks after
    that row.
    """
    jobs = Int32(1 << MAX_CLUSTER_SIZE)
    if params.rows_per_cluster > 1:
        lane = block.group.lane
        length = Int32(0)
        row = last - lane * block.clusters
        exists = (lane < params.rows_per_cluster) & (row >= params.first_row)
        if exists:
            start, end = window(params.windows, row, roughly=True)
            length = cutlass.max(length_of(params, start, end), 0)
        shared = warp.ballot(length > block.config.resident_capacity)
        if shared != 0:
            shared &= warp.ballot(length > _longest_unshared(block, params, length))
        # The leader is the last to get a row of its own, so that it is free to select from the shared ones.
        unshared = warp.ballot(exists) & ~shared
        turn = block.cluster_size - 1 - block.cluster_rank
        jobs = shared << MAX_CLUSTER_SIZE
        jobs |= unshared & warp.ballot(ptx.popcount(unshared & ptx.low_bits(lane)) == turn)
    return jobs


def next_job(block: TopKBlock, jobs: Int32, last: Int32) -> tuple[Int32, Boolean, Int32]:
    """Take the next job, and return its row, whether the block takes it alone, and the jobs that are left."""
    bit = ptx.top_bit(jobs)
    row = last - (bit & (MAX_CLUSTER_SIZE - 1)) * block.clusters
    alone = bit < MAX_CLUSTER_SIZE
    return row, alone, jobs ^ (1 << bit)


@cute.jit
def _longest_unshared(block: TopKBlock, params: TopKParams, length: Int32) -> Int32:
    """Find the length above which rows are worth sharing.

    Each lane estimates the cluster's time, in scores streamed, if just the rows longer than its own were shared.
    """
    config = block.config
    time_shared = config.sharing_cost + ptx.divide(length, block.cluster_size)
    time = length + ptx.choose(length > config.resident_capacity, config.sharing_cost * 4 // 5, 0)  # without the merge
    for lane in cutlass.range(params.rows_per_cluster, unroll=1):
        time += ptx.choose(warp.read_lane(length, lane) > length, warp.read_lane(time_shared, lane), 0)
    return warp.reduce("max", ptx.choose(time == warp.reduce("min", time), length, 0))
