"""The streaming pass: every score of a long row that passes a threshold becomes a candidate."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from dsa_indexer.kernels import cluster, keys, ptx, warp
from dsa_indexer.kernels.keys import Format
from dsa_indexer.kernels.pools import Candidates
from dsa_indexer.kernels.row import LANE_VECTORS, TILE_VECTORS, Row, Stream, Tile
from dsa_indexer.kernels.sample import Threshold
from dsa_indexer.kernels.warp import LANES

_PULL_BATCH = 8  # entries that a lane has in flight from another block


@cute.jit
def collect(stream: Stream, candidates: Candidates, passing: Callable[[Tile], Int32]) -> Int32:
    """Drain an open stream into the leader's list, and count the body's scores that pass.

    The row's edge scores join the list unexamined. All threads of the team call it, with the block synchronised
    after `reset`. It ends with the leader synchronised; in a cluster every block must then call `cluster.wait`.
    """
    block, row = stream.block, stream.row
    stream.drain(partial(_append, row, candidates, passing))
    if (block.rank == 0) & (block.thread < row.edges):
        column = row.edge_column(block.thread)
        candidates.put(block.thread, row.scores.load(column), column, when=cutlass.Boolean(True))
    count = Int32(0)
    if cutlass.const_expr(block.config.clustered):
        count = _pull_from_peers(candidates)
    else:
        block.sync()
        count = block.shared.candidate_count.load()
    return count - row.edges


def reset(stream: Stream) -> None:
    """Empty the list, but for the leader's room for the edges."""
    block = stream.block
    block.shared.candidate_count.store(0, ptx.choose(block.rank == 0, stream.row.edges, 0), when=block.thread == 0)


@dataclass(frozen=True)
class QuickTest:
    """A threshold test of about one instruction a score. Whole tiles admit or refuse its ties, which errs on the
    side of admitting; what passes is still every score down to some rank, so its count proves the guess."""

    format: Format
    row: Row
    tie: Int32
    with_ties: Int32  # the lowest score that passes, encoded
    without_ties: Int32

    @staticmethod
    def of(format: Format, row: Row, threshold: Threshold) -> "QuickTest":
        floors = [keys.score_of(cutlass.min(threshold.key + step, keys.INFINITY_KEY)) for step in (0, 1)]
        return QuickTest(format, row, threshold.tie, *map(format.encode_at_least, floors))

    def __call__(self, tile: Tile) -> Int32:
        row = self.row
        first, last = row.vector_column(tile.first_vector), row.vector_column(tile.first_vector + TILE_VECTORS) - 1
        best_tie = cutlass.max(first ^ row.tie_flip, last ^ row.tie_flip)
        floor = ptx.choose(best_tie >= self.tie, self.with_ties, self.without_ties)
        return ~_signs_of_differences(self.format, [w for step in range(LANE_VECTORS) for w in tile.words(step)], floor)


def _signs_of_differences(format: Format, words: list[Int32], floor: Int32) -> Int32:
    """The sign bits of `score - floor`, placed as `bit_of` says.

    Unlike a comparison, the subtraction tells -0 from +0. And the NaN that the GPU makes has no sign, so NaN scores
    pass, as does an infinity that equals the floor.
    """
    signs = Int32(0)
    if format.item_bytes == 4:
        for word in reversed(words):
            signs = ptx.op("shf.l.wrap.b32", ptx.op("sub.rn.f32", word, floor), signs, 1)
        return signs
    differences = [ptx.op(f"sub.rn.{format.ptx_type}x2", word, floor) for word in words]
    for group in range(len(words) // 2):
        spread = ptx.op("prmt.b32", *differences[2 * group : 2 * group + 2], 0xFDB9)  # four signs, a byte each
        signs |= spread & _as_int32(0x01010101 << group)
    return signs


def bit_of(format: Format, step: int, item: int) -> int:
    """The bit of a lane's mask that stands for one item of its `step`-th vector."""
    return 1 << 4 * step + item if format.item_bytes == 4 else _as_int32(1 << 8 * (item % 4) + 2 * step + item // 4)


def _offset_of(format: Format, bit: Int32) -> Int32:
    """The inverse of `bit_of`: how many scores that item lies after the lane's first one."""
    if format.item_bytes == 4:
        return (bit * 0x21) & 0x183
    return (bit & 6) << 7 | (bit & 1) << 2 | bit >> 3


def _as_int32(bits: int) -> int:
    return bits - (bits >> 31 << 32)


def _present(format: Format, tile: Tile) -> Int32:
    present = Int32(0)
    for step in range(LANE_VECTORS):
        vector_bits = sum(bit_of(format, step, item) for item in range(format.per_vector))
        present |= ptx.choose(tile.holds(step), vector_bits, 0)
    return present


@cute.jit
def _append(row: Row, candidates: Candidates, passing: Callable[[Tile], Int32], tile: Tile) -> None:
    """One atomic reserves room for the whole tile, and a score that fails costs none."""
    block = candidates.block
    passed = passing(tile) & _present(block.format, tile)
    count = warp.reduce("add", ptx.count_bits(passed))
    if count > 0:
        position = warp.read_lane(block.shared.candidate_count.fetch_add(count, when=block.lane == 0), 0)
        if position + count <= candidates.near_capacity:
            _put_passed(row, candidates.unspilled(), tile, passed, position)
        else:
            _put_passed(row, candidates, tile, passed, position)


@cute.jit
def _put_passed(row: Row, candidates: Candidates, tile: Tile, passed: Int32, position: Int32) -> None:
    """Each round, every lane that has a score left stores one."""
    block = candidates.block
    first_column = row.vector_column(tile.first_vector + block.lane)
    busy_lanes = warp.ballot(passed != 0)
    while busy_lanes != 0:
        busy, bit = passed != 0, ptx.top_bit(passed)
        offset = _offset_of(block.format, bit)
        own_position = position + ptx.count_bits(busy_lanes & warp.lower_lanes())
        candidates.put(own_position, tile.own.load(offset, when=busy), first_column + offset, when=busy)
        position += ptx.count_bits(busy_lanes)
        passed &= ptx.low_bits(bit)
        busy_lanes = warp.ballot(passed != 0)


@cute.jit
def _pull_from_peers(candidates: Candidates) -> Int32:
    """The leader appends the other blocks' lists to its own. Every block learns the total."""
    block = candidates.block
    cluster.sync_shared()
    in_team = block.lane < block.team_size
    counts = block.shared.candidate_count.in_block(ptx.choose(in_team, block.lane, 0)).load(when=in_team)
    total = warp.reduce("add", counts)
    if total <= candidates.near_capacity:
        _pull(candidates.unspilled(), counts)
    elif total <= candidates.capacity:
        cluster.sync()  # the spill buffers are global memory
        _pull(candidates, counts)
    block.sync()
    cluster.arrive()  # no block may leave, or reuse its list, while another reads it
    return total


@cute.jit
def _pull(candidates: Candidates, counts: Int32) -> None:
    block = candidates.block
    peer, turn = block.warp & (block.team_size - 1), block.warp >> ptx.top_bit(block.team_size)
    if (block.rank == 0) & (peer != 0):
        count, base = warp.read_lane(counts, peer), warp.reduce("add", ptx.choose(block.lane < peer, counts, 0))
        source, stride = candidates.of_peer(peer), block.threads >> ptx.top_bit(block.team_size)
        first = turn * LANES + block.lane
        while first < count:
            _copy_entries(source, candidates, [first + i * stride for i in range(_PULL_BATCH)], count, base)
            first += _PULL_BATCH * stride


def _copy_entries(source: Candidates, target: Candidates, positions: list[Int32], count: Int32, base: Int32) -> None:
    entries = [source.entry(position, when=position < count) for position in positions]
    for position, (bits, column) in zip(positions, entries, strict=True):
        target.put(base + position, bits, column, when=position < count)
