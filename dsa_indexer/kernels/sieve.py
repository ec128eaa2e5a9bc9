"""The streaming pass: every score of a long row that passes a threshold becomes a candidate."""

from functools import partial

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from dsa_indexer.kernels import cluster, ptx, warp
from dsa_indexer.kernels.block import Block
from dsa_indexer.kernels.candidates import Candidates
from dsa_indexer.kernels.row import Row, Stream, Tile
from dsa_indexer.kernels.threshold import Test, Threshold
from dsa_indexer.kernels.warp import LANES


def begin(stream: Stream) -> None:
    """Open the stream and empty the list, but for the leader's room for the edges. Sync before `collect`."""
    block = stream.block
    stream.open()
    block.shared.candidate_count.store(0, ptx.choose(block.rank == 0, stream.row.edges, 0), when=block.thread == 0)


def collect(stream: Stream, candidates: Candidates, threshold: Threshold) -> Int32:
    """Drain the stream into the leader's list, and count the body's scores that pass. The edges join unexamined.

    All threads of the team call it, and `release` before the next pass or, in a cluster, before leaving.
    It ends synchronised.
    """
    block, row = stream.block, stream.row
    edge = row.load_edge(block.thread)
    stream.drain(partial(_append, row, candidates, Test.of(block.format, row.tie_flip, threshold)))
    candidates.unspilled().put(block.thread, list(edge), when=(block.rank == 0) & (block.thread < row.edges))
    if block.config.clustered:
        return _pull_from_peers(candidates) - row.edges
    block.sync()
    return block.shared.candidate_count.load() - row.edges


def release(block: Block) -> None:
    """No block may leave, or reuse its list, while another still reads it."""
    if block.config.clustered:
        cluster.wait()
    else:
        block.sync()


@cute.jit
def _append(row: Row, candidates: Candidates, test: Test, tile: Tile) -> None:
    """One atomic reserves room for the whole tile, and a score that fails costs none."""
    block, passed = candidates.block, test.passed(tile)
    count = warp.reduce("add", ptx.count_bits(passed))
    if count > 0:
        # Indexed by lane, which is 0, since the compiler would wrap a uniform address in code that merges atomics.
        reserved = block.shared.candidate_count.at(block.lane).fetch_add(count, when=block.lane == 0)
        position = warp.read_lane(reserved, 0)
        if position + count <= candidates.near_capacity:
            _put_passed(row, candidates.unspilled(), test, tile, passed, position)
        else:
            _put_passed(row, candidates, test, tile, passed, position)


@cute.jit
def _put_passed(row: Row, candidates: Candidates, test: Test, tile: Tile, passed: Int32, position: Int32) -> None:
    """Each round, every lane that has a score left stores one. The next round is prepared while that score loads."""
    first_column = row.vector_column(tile.first_vector + candidates.block.lane)
    bit, busy_lanes = ptx.top_bit(passed), warp.ballot(passed != 0)
    while busy_lanes != 0:
        busy, offset = passed != 0, test.offset_of(bit)
        bits = tile.own.load(offset, when=busy)
        own_position = position + ptx.count_bits(busy_lanes & warp.lower_lanes())
        position += ptx.count_bits(busy_lanes)
        passed &= ptx.low_bits(bit)
        bit, busy_lanes = ptx.top_bit(passed), warp.ballot(passed != 0)
        candidates.put(own_position, [bits, first_column + offset], when=busy)


@cute.jit
def _pull_from_peers(candidates: Candidates) -> Int32:
    """The leader appends the other blocks' lists to its own. Every block learns the total."""
    block = candidates.block
    cluster.sync_shared()
    is_rank = block.lane < block.team_size
    if (block.warp == 0) & is_rank:
        block.shared.peer_counts.store(block.lane, block.shared.candidate_count.in_block(block.lane).load())
    block.sync()
    counts = block.shared.peer_counts.load(block.lane, when=is_rank)
    total = warp.reduce("add", counts)
    if total <= candidates.near_capacity:
        _pull(candidates.unspilled(), counts)
    elif total <= candidates.capacity:
        if warp.reduce("max", counts) > candidates.near_capacity:
            cluster.sync()  # a peer's spill buffer is global memory
        _pull(candidates, counts)
    block.sync()
    cluster.arrive()
    return total


@cute.jit
def _pull(candidates: Candidates, counts: Int32) -> None:
    block, peers = candidates.block, candidates.block.team_size - 1
    turns, turn = ptx.divide_small(Int32(block.warps), peers), ptx.divide_small(block.warp, peers)
    peer = 1 + block.warp - turn * peers  # each peer is served by `turns` warps
    if (block.rank == 0) & (turn < turns):
        count, base = warp.read_lane(counts, peer), warp.reduce("add", ptx.choose(block.lane < peer, counts, 0))
        batch = (2 if cutlass.const_expr(candidates.may_spill) else 4) * 2 * LANES  # as much as the registers allow
        first = turn * batch + 2 * block.lane
        while first < count:
            _copy_batch(candidates.of_peer(peer), candidates, base, batch, first, count)
            first += turns * batch


def _copy_batch(source: Candidates, target: Candidates, base: Int32, batch: int, first: Int32, count: Int32) -> None:
    steps = range(0, batch, 2 * LANES)
    pairs = [source.get(first + step, when=count - first > step, entries=2) for step in steps]
    for step, pair in zip(steps, pairs, strict=True):
        target.put(base + first + step, pair[:2], when=count - first > step)
        target.put(base + first + step + 1, pair[2:], when=count - first > step + 1)
