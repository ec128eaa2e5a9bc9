"""All that the blocks of a team do together, and every cluster barrier of the kernel.

A cluster has one barrier, so each arrive must be followed by a wait before the next. For each pass over a row:

    merge_lists        arrive, wait    every block's list and count are complete
                       arrive, wait    only if a block has spilled: its buffer in global memory is visible too
                       ...             the leader copies the other blocks' lists
                       arrive          this block has read all that it wants of the others
    ...                                the leader selects, without waiting for them
    release            wait            nobody reads this block any more: it may reuse its list, or exit

If the lists do not fit together, nothing is copied. Then `release` and the rest of the sieve are followed by:

    merge_in_rounds    arrive, wait    every block's list and count are complete, its spill buffer too
                       ...             the leader copies as much of the lists as fits, keeps the best, and so on
                       arrive          as above, for another `release`

A block that takes a row alone needs none of them. All blocks of a team see the same counts, so they take the
same branches. All threads of the team call each function.
"""

from collections.abc import Callable
from dataclasses import replace

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from dsa_indexer.kernels.primitives import cluster, ptx, warp
from dsa_indexer.kernels.primitives.warp import LANES
from dsa_indexer.kernels.select.candidates import Candidates
from dsa_indexer.kernels.top_k.block import Block

_CANDIDATES_PER_LOAD = 2  # one vector
_WARP_LOAD = _CANDIDATES_PER_LOAD * LANES


@cute.jit
def merge_lists(block: Block, candidates: Candidates) -> Int32:
    """The leader appends the other blocks' lists to its own, if they fit. Every block learns the total."""
    total = Int32(0)
    if cutlass.const_expr(block.config.clustered):
        if block.team_size > 1:  # noqa: SIM108 - a run-time branch
            total = _merge_with_peers(block, candidates)
        else:
            total = _own_count(block)
    else:
        total = _own_count(block)
    return total


@cute.jit
def release(block: Block) -> None:
    """Follows a merge: before another pass and, in a cluster, also before the block leaves the row."""
    if cutlass.const_expr(block.config.clustered):
        if block.team_size > 1:
            cute.arch.cluster_wait()
        else:
            block.group.sync()
    else:
        block.group.sync()


def _own_count(block: Block) -> Int32:
    block.group.sync()
    return block.shared.candidate_count.load()


@cute.jit
def _merge_with_peers(block: Block, candidates: Candidates) -> Int32:
    cluster.sync_shared()
    counts = _read_counts(block)
    total = warp.reduce("add", counts)
    if total <= candidates.shared_capacity:
        _copy_from_peers(block, candidates.unspilled(), counts)
    elif total <= candidates.capacity:
        if warp.reduce("max", counts) > candidates.shared_capacity:
            cluster.sync()
        _copy_from_peers(block, candidates, counts)
    block.group.sync()
    cute.arch.cluster_arrive_relaxed()
    return total


@cute.jit
def merge_in_rounds(block: Block, candidates: Candidates, k: Int32, keep_best: Callable[[Int32], None]) -> Int32:
    """Gives the leader the size of its list, which must start with at most k, as `keep_best(size)` leaves it.

    Each round takes an equal part of every peer's list, since each peer has its own warps.
    """
    group, done = block.group, Int32(0)
    part = ptx.divide(candidates.capacity - k, block.team_size - 1) & -_CANDIDATES_PER_LOAD
    cluster.sync()
    counts = _read_counts(block)
    size, left = warp.read_lane(counts, 0), block.cluster_rank == 0
    while left:
        parts = ptx.choose(group.lane == 0, size, ptx.clamp(counts - done, 0, part))
        _copy_from_peers(block, candidates, parts, done)
        group.sync()
        size, done = warp.reduce("add", parts), done + part
        left = warp.ballot((group.lane > 0) & (counts > done)) != 0
        if left & (size > k):
            keep_best(size)
            size = k
    cute.arch.cluster_arrive_relaxed()
    return size


@cute.jit
def _read_counts(block: Block) -> Int32:
    """Lane r of every warp gets that of cluster rank r."""
    group, shared = block.group, block.shared
    names_a_block = group.lane < block.team_size
    if (group.warp == 0) & names_a_block:
        shared.peer_counts.store(group.lane, shared.candidate_count.in_block(group.lane).load())
    group.sync()
    return shared.peer_counts.load(group.lane, when=names_a_block)


@cute.jit
def _copy_from_peers(block: Block, candidates: Candidates, counts: Int32, skipped: Int32 | int = 0) -> None:
    """The leader's warps are dealt out to the peers, and a peer's warps take turns.

    Lane r has the number to take from cluster rank r, after the first `skipped`. Lane 0 has the leader's own count.
    """
    group, peers = block.group, block.team_size - 1
    assert group.warps >= block.config.limits.max_cluster - 1, "every peer needs a warp"
    warps_per_peer, turn = ptx.divide_small(Int32(group.warps), peers), ptx.divide_small(group.warp, peers)
    peer = 1 + group.warp - turn * peers
    if (block.cluster_rank == 0) & (turn < warps_per_peer):
        count, base = warp.read_lane(counts, peer), warp.reduce("add", ptx.choose(group.lane < peer, counts, 0))
        loads = 4 if cutlass.const_expr(candidates.spill is None) else 2  # in flight, as the registers allow
        first = skipped + turn * (loads * _WARP_LOAD) + _CANDIDATES_PER_LOAD * group.lane
        count, base = count + skipped, base - skipped
        while first < count:
            _copy_turn(_list_of(block, candidates, peer), candidates, base, loads, first, count)
            first += warps_per_peer * (loads * _WARP_LOAD)


def _list_of(block: Block, own: Candidates, peer: Int32) -> Candidates:
    distance = (peer - block.cluster_rank) * block.teams * block.config.spill_capacity
    return replace(own, shared=own.shared.in_block(peer), spill=own.spill and own.spill.at(distance))


def _copy_turn(source: Candidates, target: Candidates, base: Int32, loads: int, first: Int32, count: Int32) -> None:
    """All loads come before the first store, so that the warp waits for the peer once."""
    offsets = range(0, loads * _WARP_LOAD, _WARP_LOAD)
    pairs = [source.get(first + offset, when=count - first > offset, items=_CANDIDATES_PER_LOAD) for offset in offsets]
    for offset, words in zip(offsets, pairs, strict=True):
        target.put(base + first + offset, words[:2], when=count - first > offset)
        target.put(base + first + offset + 1, words[2:], when=count - first > offset + 1)
