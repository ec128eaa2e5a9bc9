"""The streaming pass: every score of a long row that passes a threshold becomes a candidate."""

from functools import partial
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64

from dsa_indexer.kernels.primitives import ptx, warp
from dsa_indexer.kernels.primitives.memory import Array
from dsa_indexer.kernels.select.candidates import Candidates
from dsa_indexer.kernels.select.sizes import CANDIDATE_BYTES
from dsa_indexer.kernels.top_k import team
from dsa_indexer.kernels.top_k.block import Block
from dsa_indexer.kernels.top_k.row import Row
from dsa_indexer.kernels.top_k.stream import Stream, Tile
from dsa_indexer.kernels.top_k.threshold import Threshold, TileTest


class Outcome(NamedTuple):
    threshold: Threshold
    count: Int32  # of the team's candidates, edges included. Past the capacity it only says that the list overflowed.
    stop: Int32  # of this warp's stream


def empty_list(block: Block, row: Row, scratch: Int64) -> Candidates:
    """In the arena, and then in the block's own spill buffer."""
    config = block.config
    buffers = Array(scratch + config.counter_bytes, CANDIDATE_BYTES, "global")
    in_shared, in_spill = config.candidate_capacity, config.spill_capacity
    spill = buffers.at(block.spill_index * in_spill - in_shared)
    return Candidates.empty(block.group, block.format, row.tie_flip, block.shared.arena, in_shared, spill, in_spill)


def begin(stream: Stream) -> None:
    """Open the stream and empty the list, but for the leader's first positions, which the edges will take.

    Sync before `collect`.
    """
    block = stream.block
    stream.open()
    reserved = ptx.choose(block.cluster_rank == 0, stream.row.edges, 0)
    block.shared.candidate_count.store(0, reserved, when=block.group.thread == 0)


def collect(stream: Stream, candidates: Candidates, threshold: Threshold) -> Outcome:
    """Drain the stream into the leader's list, which the edges join untested. overflow.py goes on if that fills.

    All threads of the team call it. It ends synchronised, and `team.release` must follow it.
    """
    block, row, thread = stream.block, stream.row, stream.block.group.thread
    edge = row.load_edge(thread)
    stop = drain(stream, candidates, threshold)
    candidates.unspilled().put(thread, list(edge), when=(block.cluster_rank == 0) & (thread < row.edges))
    return Outcome(threshold, team.merge_lists(block, candidates), stop)


def drain(stream: Stream, candidates: Candidates, threshold: Threshold) -> Int32:
    """Into the block's own list. A warp stops at the first tile for which that has no room."""
    block, row = stream.block, stream.row
    return stream.drain(partial(_append, block, row, candidates, TileTest.of(block.format, row.tie_flip, threshold)))


@cute.jit
def _append(block: Block, row: Row, candidates: Candidates, test: TileTest, tile: Tile) -> Boolean:
    """One atomic reserves the positions for the whole tile, and a score that fails costs none."""
    lane, mask = block.group.lane, test.pass_mask(tile)
    count, taken = warp.reduce("add", ptx.popcount(mask)), Boolean(True)
    if count > 0:
        # Indexed by lane, which is 0: ptxas (12.9, 13.4) wraps an atomic on a uniform address in code to merge lanes.
        reserved = block.shared.candidate_count.at(lane).fetch_add(count, when=lane == 0)
        position = warp.read_lane(reserved, 0)
        if position + count <= candidates.shared_capacity:
            _store_tile(row, candidates.unspilled(), test, tile, mask, position)
        elif position + count <= candidates.capacity:
            _store_tile(row, candidates, test, tile, mask, position)
        else:  # only the first tile to be refused starts within the list
            block.shared.filled.store(0, position, when=(lane == 0) & (position <= candidates.capacity))
            taken = Boolean(False)
    return taken


@cute.jit
def _store_tile(row: Row, candidates: Candidates, test: TileTest, tile: Tile, mask: Int32, position: Int32) -> None:
    """Each round, every lane that has a score left stores one. The next round is prepared while that score loads."""
    first_column = row.vector_column(tile.first_vector + candidates.group.lane)
    bit, busy_lanes = ptx.top_bit(mask), warp.ballot(mask != 0)
    while busy_lanes != 0:
        busy, offset = mask != 0, test.offset_of(bit)
        score_bits = tile.own.load(offset, when=busy)
        own_position = position + ptx.popcount(busy_lanes & Int32(cute.arch.lanemask_lt()))
        position += ptx.popcount(busy_lanes)
        mask &= ptx.low_bits(bit)
        bit, busy_lanes = ptx.top_bit(mask), warp.ballot(mask != 0)
        candidates.put(own_position, [score_bits, first_column + offset], when=busy)
