"""What the selector chooses from. A pool deals its entries out to the block's threads, at most 32 to each.

A thread takes its entries in steps of 8, and keeps any set of them as a mask of 32 bits. `present` is the mask of
those that exist: the lane predicates. What memory holds at the other places means nothing.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from dsa_indexer.kernels import ptx
from dsa_indexer.kernels.block import Block
from dsa_indexer.kernels.keys import CoarseKey
from dsa_indexer.kernels.memory import VECTOR_BYTES, Array
from dsa_indexer.kernels.row import Row
from dsa_indexer.kernels.warp import LANES
from dsa_indexer.plan import CANDIDATE_BYTES

STEP = 8


@dataclass(frozen=True)
class Run:
    """Consecutive columns at the positions `[first, last)` of `shared.scores`. Each thread owns a stretch of them."""

    in_column_order: ClassVar[bool] = True

    block: Block
    tie_flip: Int32
    capacity: int
    first: Int32  # less than a step
    last: Int32
    origin: Int32  # the column of position 0

    @property
    def present(self) -> Int32:
        own = ptx.clamp(self.last - self._start, 0, self._stretch)
        return ptx.low_bits(own) & ~ptx.low_bits(ptx.choose(self.block.thread == 0, self.first, 0))

    def scores(self, step: int) -> list[Float32]:
        format = self.block.format
        first = ptx.divide(self._start + step * STEP, format.per_vector)
        vectors = [vector_slot(self.block, first + i) for i in range(STEP // format.per_vector)]
        return format.decode([word for vector in vectors for word in vector.load_words(0, 4)])

    def columns(self, step: int) -> list[Int32]:
        return [self.origin + self._start + step * STEP + i for i in range(STEP)]

    def entry(self, bit: Int32) -> tuple[Float32, Int32]:
        """The score and column of one of this thread's entries."""
        return self._score_at(self._start + bit), self.origin + self._start + bit

    @property
    def _stretch(self) -> Int32:
        return ptx.divide(self.last + STEP * self.block.threads - 1, STEP * self.block.threads) * STEP

    @property
    def _start(self) -> Int32:
        return self.block.thread * self._stretch

    def _score_at(self, position: Int32) -> Float32:
        return self.block.format.decode_one(_score_slot(self.block, position).load())


def vector_slot(block: Block, vector: Int32) -> Array:
    """Where a run keeps a vector: swizzled, so that threads a stretch apart read different banks."""
    return block.shared.scores.viewed(VECTOR_BYTES).at(vector ^ ((vector >> 3) & 7))


def _score_slot(block: Block, position: Int32) -> Array:
    per_vector = block.format.per_vector
    return block.shared.scores.at(position ^ ((position >> 3) & 7 * per_vector))


@cute.jit
def fetch_whole(block: Block, row: Row) -> Run:
    """Start copying a short window to shared memory, keeping its alignment. All threads call it, then `await_run`."""
    capacity, origin = block.config.resident_capacity, row.start - row.skew
    source = row.body.at(block.thread)
    target = vector_slot(block, ptx.divide(row.skew + row.head, row.per_vector) + block.thread)
    for first in cutlass.range_constexpr(0, capacity // row.per_vector, block.threads):  # the swizzle repeats
        target.at(first).fetch_vector(source.at(first), when=row.vectors - block.thread > first)
    ptx.commit_copies()
    if block.thread < row.edges:
        bits, column = row.load_edge(block.thread)
        _score_slot(block, column - origin).store(0, bits)
    return Run(block, row.tie_flip, capacity, row.skew, row.skew + row.length, origin)


def fetch_probe(block: Block, row: Row) -> None:
    """The last warp starts copying evenly spaced vectors, as a group that goes ahead of a run's."""
    source = row.body.at(_spread(row.vectors, block.lane))
    block.shared.probe.at(block.lane).fetch_vector(source, when=(block.warp == block.warps - 1) & (row.vectors > 0), size=".L2::64B")
    ptx.commit_copies()


@cute.jit
def await_run(block: Block, pending: cutlass.Constexpr[int]) -> CoarseKey:
    """Fit a coarse key to the probe while the run arrives. All threads call it; it ends synchronised."""
    if block.warp == block.warps - 1:
        ptx.await_copies(pending + 1)
        key = CoarseKey.fit(block.format.decode_one(block.shared.probe.at(block.lane).viewed(4).load()))
        block.shared.coarse_key.store_words(0, [key.scale, key.bias], when=block.lane == 0)
    ptx.await_copies(pending)
    block.sync()
    return CoarseKey(*(word.bitcast(Float32) for word in block.shared.coarse_key.load_words(0, 2)))


def _spread(count: Int32, lane: Int32) -> Int32:
    """A place below `count` for each lane. The stride is odd, to miss both bank conflicts and periods in the data."""
    return cutlass.min(lane * (cutlass.max(ptx.divide(count, LANES) - 1, 0) | 1), count - 1)


@dataclass(frozen=True)
class Candidates:
    """A list of (score bits, column) in any order, which starts in shared memory and goes on in the spill buffer.

    Thread t owns the positions t, t + threads, and so on.
    """

    in_column_order: ClassVar[bool] = False

    block: Block
    tie_flip: Int32
    count: Int32
    near: Array
    spill: Array  # indexed by position, like `near`
    may_spill: bool = True

    @staticmethod
    def empty(block: Block, row: Row, scratch: Int64) -> "Candidates":
        config = block.config
        first = (block.rank * block.teams + block.team) * config.spill_capacity - config.candidate_capacity
        spill = Array(scratch, CANDIDATE_BYTES, "global").at(first)
        return Candidates(block, row.tie_flip, Int32(0), block.shared.candidates, spill)

    @property
    def near_capacity(self) -> int:
        return self.block.config.candidate_capacity

    @property
    def capacity(self) -> int:
        return self.near_capacity + self.block.config.spill_capacity

    def room(self, row: Row) -> Int32:
        """For scores of the body: the edges always join."""
        return self.capacity - row.edges

    def holding(self, count: Int32) -> "Candidates":
        return replace(self, count=count)

    def unspilled(self) -> "Candidates":
        """A cheaper view, for positions that are known to lie in shared memory."""
        return replace(self, may_spill=False)

    def of_peer(self, rank: Int32) -> "Candidates":
        """The list of another block of the cluster."""
        spill = self.spill.at((rank - self.block.rank) * self.block.teams * self.block.config.spill_capacity)
        return replace(self, near=self.near.in_block(rank), spill=spill)

    def get(self, position: Int32, when: Boolean | None = None, entries: int = 1) -> list[Int32]:
        """The words of one entry, or of two from an even position."""
        if not self.may_spill:
            return self.near.load_words(position, 2 * entries, when)
        sides = zip((self.near, self.spill), self._sides(position, when), strict=True)
        near, far = (array.load_words(position, 2 * entries, side) for array, side in sides)
        return [a | b for a, b in zip(near, far, strict=True)]

    def put(self, position: Int32, entry: list[Int32], when: Boolean | None = None) -> None:
        """Past the capacity nothing is stored. The count goes on, which shows that the row must be read again."""
        if not self.may_spill:
            return self.near.store_words(position, entry, when)
        for array, side in zip((self.near, self.spill), self._sides(position, when), strict=True):
            array.store_words(position, entry, side)

    @property
    def present(self) -> Int32:
        return ptx.low_bits(ptx.divide(self.count - self.block.thread + self.block.threads - 1, self.block.threads))

    def scores(self, step: int) -> list[Float32]:
        return [self.block.format.decode_one(self._field(step * STEP + i, 0)) for i in range(STEP)]

    def columns(self, step: int) -> list[Int32]:
        return [self._field(step * STEP + i, 1) for i in range(STEP)]

    def entry(self, bit: Int32) -> tuple[Float32, Int32]:
        bits, column = self.get(self.block.thread + bit * self.block.threads)
        return self.block.format.decode_one(bits), column

    def probe(self) -> Float32:
        position = _spread(cutlass.min(self.count, self.near_capacity), self.block.lane)
        return self.block.format.decode_one(self.unspilled().get(position)[0])

    def _sides(self, position: Int32, when: Boolean | None) -> list[Boolean]:
        sides = [position < self.near_capacity, (position >= self.near_capacity) & (position < self.capacity)]
        return sides if when is None else [side & when for side in sides]

    def _field(self, bit: int, field: int) -> Int32:
        """Shared memory holds whole rounds of threads, so where an entry lies is known when compiling."""
        first, thread = bit * self.block.threads, self.block.thread
        if first < self.near_capacity:
            return self.near.at(thread).at(first).viewed(4).load(field)
        return self.spill.at(thread).at(first).viewed(4).load(field, when=self.count - thread > first)


Pool = Run | Candidates
