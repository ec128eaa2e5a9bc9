"""The streaming pass: every score of a long row that passes a threshold becomes a candidate."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64

from dsa_indexer.kernels.primitives import ptx, warp
from dsa_indexer.kernels.primitives.formats import Format
from dsa_indexer.kernels.primitives.memory import VECTOR_BYTES, Array
from dsa_indexer.kernels.primitives.warp import LANES
from dsa_indexer.kernels.select import keys, selector
from dsa_indexer.kernels.select.pool import Candidates
from dsa_indexer.kernels.select.sizes import CANDIDATE_BYTES
from dsa_indexer.kernels.top_k import cluster
from dsa_indexer.kernels.top_k.block import TopKBlock
from dsa_indexer.kernels.top_k.row import Row
from dsa_indexer.kernels.top_k.stream import TILE_VECTORS, VECTORS_PER_LANE, Stream, StreamTile

assert VECTORS_PER_LANE in (1, 2, 4), "TILE_BYTES: the index of a lane's vector is a field of up to two bits of a mask"
_HIGH_BYTES = (1, 3, 5, 7)  # of the four 16-bit scores in two words


# The test takes about one instruction a score, and gives each lane a mask of the scores that pass.
#
# A mask's bits lie in the order in which the signs are cheapest to gather. For score s of a lane's vector v, the bit is
#
#     fp32:     4 v + s
#     16-bit:   8 (s % 4) + 2 v + s // 4


class StreamThreshold(NamedTuple):
    """What a score must reach to pass. That which passes is always the row's best, down to some rank.

    Scores above the full `key` pass. Scores equal to it pass in the tile that starts at `tie_vector`, and in the tiles
    that ties favour over it.

    A `tie_vector` equal to the row's `tie_flip` is the least favoured of all, and lets every tie pass.
    """

    key: Int32
    tie_vector: Int32


@dataclass(frozen=True)
class TileTest:
    """A threshold in the form in which a tile's scores are tested against it."""

    format: Format
    tie_flip: Int32
    threshold: StreamThreshold
    floors: tuple[Int32, Int32]  # the lowest score that passes with the ties, and without them, encoded

    @staticmethod
    def of(format: Format, tie_flip: Int32, threshold: StreamThreshold) -> "TileTest":
        with_ties, without = (format.encode_at_least(keys.score_of(key)) for key in (threshold.key, threshold.key + 1))
        return TileTest(format, tie_flip, threshold, (with_ties, without))

    @cute.jit
    def pass_mask(self, tile: StreamTile) -> Int32:
        """Return a mask with a bit for each of the lane's scores that exists and passes.

        A score fails if subtracting the floor leaves a sign bit. Unlike a comparison, this tells -0 from +0. And the
        NaN that the GPU makes has no sign, so NaN passes, as does an infinity that equals the floor.
        """
        format = self.format
        ties_pass = (tile.first_vector ^ self.tie_flip) >= (self.threshold.tie_vector ^ self.tie_flip)
        lowest_key = self.threshold.key + ptx.choose(ties_pass, 0, 1)
        words = [word for i in range(VECTORS_PER_LANE) for word in tile.words(i)]
        failed = Int32(-1)
        if lowest_key < keys.NAN_KEY:
            floor = ptx.choose(ties_pass, *self.floors)
            failed = self._gather_signs([format.subtract(word, floor) for word in words])
        elif lowest_key == keys.NAN_KEY:  # only NaN passes, which a subtraction cannot tell from +inf
            failed = self._gather_signs([format.mark_numbers(word) for word in words])
        return ~failed & self._present(tile)

    def offset_of(self, bit: Int32) -> Int32:
        """Count the scores from the lane's first one to that of a mask's bit: v times `vector_stride`, plus s."""
        vector_stride = LANES * VECTOR_BYTES // self.format.item_bytes
        last_vector = VECTORS_PER_LANE - 1
        if self.format.item_bytes == 4:  # the product is two copies of the bit, of which one gives v and the other s
            return (bit * (vector_stride // 4 + 1)) & ((last_vector * vector_stride) | 3)
        return ((bit & (2 * last_vector)) * (vector_stride // 2)) | ((bit & 1) << 2) | (bit >> 3)

    def _present(self, tile: StreamTile) -> Int32:
        """Return the mask of the lane's scores that lie in the body."""
        if self.format.item_bytes == 4:
            return ptx.low_bits(4 * tile.own_vectors)
        return ptx.low_bits(2 * tile.own_vectors) * ptx.EVERY_BYTE

    def _gather_signs(self, words: list[Int32]) -> Int32:
        """Collect the sign bits of a lane's scores into a mask."""
        signs = Int32(0)
        if self.format.item_bytes == 4:
            for word in reversed(words):
                signs = ptx.op("shf.l.wrap.b32", word, signs, 1)  # signs << 1, with the word's sign shifted in
            return signs
        for i in range(len(words) // 2):  # 2 v + s // 4
            four_signs = ptx.pick_bytes(words[2 * i], words[2 * i + 1], _HIGH_BYTES, signs=True)
            signs |= four_signs & ptx.as_int32(ptx.EVERY_BYTE << i)
        return signs


# The pass over the row.


class FilterResult(NamedTuple):
    threshold: StreamThreshold
    count: Int32  # of the cluster's candidates, with the edges. Past the capacity it only tells of an overflow.
    stop: Int32  # of this warp's stream


def empty_list(block: TopKBlock, row: Row, scratch: Int64) -> Candidates:
    """Make the block's empty list, which lies in the arena and then in its own spill buffer."""
    config = block.config
    buffers = Array(scratch + config.counter_bytes, CANDIDATE_BYTES, "global")
    in_shared = config.candidate_capacity
    in_spill = config.spill_capacity
    spill = buffers.at(block.spill_index * in_spill - in_shared)
    return Candidates.empty(block.group, block.format, row.tie_flip, block.shared.arena, in_shared, spill, in_spill)


def begin_filtering(stream: Stream) -> None:
    """Open the stream and empty the list, but for the leader's first positions, which the edges will take.

    Sync before `filter_row`.
    """
    block = stream.block
    stream.open()
    reserved = ptx.choose(block.cluster_rank == 0, stream.row.edges, 0)
    block.shared.candidate_count.store(0, reserved, when=block.group.thread == 0)


def filter_row(stream: Stream, candidates: Candidates, threshold: StreamThreshold) -> FilterResult:
    """Drain the stream into the leader's list, which the edges join untested. `finish_filtering` goes on if that fills.

    All threads of the cluster call it. It ends synchronised, and `cluster.release` must follow it.
    """
    block = stream.block
    row = stream.row
    thread = block.group.thread
    edge = row.load_edge(thread)
    stop = _filter_tiles(stream, candidates, threshold)
    candidates.unspilled().put(thread, list(edge), when=(block.cluster_rank == 0) & (thread < row.edges))
    return FilterResult(threshold, cluster.merge_lists(block, candidates), stop)


def _filter_tiles(stream: Stream, candidates: Candidates, threshold: StreamThreshold) -> Int32:
    """Filter this warp's tiles into the block's own list, and stop at the first for which that has no room."""
    block = stream.block
    row = stream.row
    return stream.drain(partial(_append, block, row, candidates, TileTest.of(block.format, row.tie_flip, threshold)))


@cute.jit
def _append(block: TopKBlock, row: Row, candidates: Candidates, test: TileTest, tile: StreamTile) -> Boolean:
    """Append a tile's passing scores to the list, and say whether they fitted.

    One atomic reserves the positions for the whole tile, and a score that fails costs none.
    """
    lane = block.group.lane
    mask = test.pass_mask(tile)
    count = warp.reduce("add", ptx.popcount(mask))
    taken = Boolean(True)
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
def _store_tile(
    row: Row, candidates: Candidates, test: TileTest, tile: StreamTile, mask: Int32, position: Int32
) -> None:
    """Store the tile's scores that `mask` names, from `position` on.

    Each round, every lane that has a score left stores one. The next round is prepared while that score loads.
    """
    first_column = row.vector_column(tile.first_vector + candidates.group.lane)
    bit = ptx.top_bit(mask)
    busy_lanes = warp.ballot(mask != 0)
    while busy_lanes != 0:
        busy = mask != 0
        offset = test.offset_of(bit)
        score_bits = tile.own.load(offset, when=busy)
        own_position = position + ptx.popcount(busy_lanes & Int32(cute.arch.lanemask_lt()))
        position += ptx.popcount(busy_lanes)
        mask &= ptx.low_bits(bit)
        bit = ptx.top_bit(mask)
        busy_lanes = warp.ballot(mask != 0)
        candidates.put(own_position, [score_bits, first_column + offset], when=busy)


# When more scores pass than a list holds, it keeps its best k, and the filter goes on with the lowest as its threshold.
# No score that is dropped could have won, and none is read twice but for the tiles that were in flight.


@cute.jit
def finish_filtering(stream: Stream, candidates: Candidates, k: Int32) -> Int32:
    """Filter the rest of a row that overflowed, from the stream's `stop`, and give the leader the size of its list.

    All threads of the cluster call it. It ends synchronised, and `cluster.release` must follow it.
    """
    block = stream.block
    shared = block.shared
    stop = stream.stop
    most = ptx.choose(block.cluster_size > 1, k, candidates.capacity)  # blocks drop candidates faster than their leader
    count = shared.candidate_count.load()
    while count > most:
        size = ptx.choose(count > candidates.capacity, shared.filled.load(), count)
        ptx.do("cp.async.wait_all;")
        block.group.sync()  # the pipeline is free
        shared.candidate_count.store(0, k, when=block.group.thread == 0)
        _keep_best(block, candidates, k, size)
        rest = replace(stream, stop=stop)
        rest.open()
        stop = _filter_tiles(rest, candidates, _threshold_at(selector.cutoff(block.selector), stream.row))
        block.group.sync()
        count = shared.candidate_count.load()
    if cutlass.const_expr(block.config.clustered):  # noqa: SIM102 - one test is static and one is not
        if block.cluster_size > 1:
            count = cluster.merge_in_rounds(block, candidates, k, partial(_keep_best, block, candidates, k))
    return count


def _keep_best(block: TopKBlock, candidates: Candidates, k: Int32, size: Int32) -> None:
    """Cut a list of `size` candidates down to its best k, using the end of the arena."""
    scratch = block.shared.arena.at(block.config.arena_bytes - block.config.max_k * CANDIDATE_BYTES)
    selector.keep_best(block.selector, candidates.holding(size), k, scratch)


def _threshold_at(cutoff: selector.Cutoff, row: Row) -> StreamThreshold:
    """Turn a cutoff into a threshold. One in the head counts as in the first tile, which only lets more ties pass."""
    in_body = cutlass.max((cutoff.tie_key ^ row.tie_flip) - row.vector_column(Int32(0)), 0)
    return StreamThreshold(cutoff.key, tie_vector=ptx.divide(in_body, row.per_vector) & -TILE_VECTORS)
