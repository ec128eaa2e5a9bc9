"""What the selector chooses from: scores and their columns at positions `[first, last)`, taken a unit at a time.

`Run` holds consecutive columns, so its winners come out ascending. `Candidates` holds any columns in any order.
"""

from dataclasses import dataclass, replace

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from dsa_indexer.kernels import ptx
from dsa_indexer.kernels.block import Block
from dsa_indexer.kernels.memory import VECTOR_BYTES, Array
from dsa_indexer.kernels.row import Row
from dsa_indexer.plan import SPILL_ENTRY_BYTES, UNIT


@dataclass(frozen=True)
class Pool:
    block: Block
    tie_flip: Int32
    first: Int32  # less than a unit
    last: Int32

    @property
    def units(self) -> Int32:
        return ptx.divide(self.last + UNIT - 1, UNIT)

    def present(self, unit: Int32) -> Int32:
        """The lane predicates of a unit, a bit each. What memory holds at the other positions means nothing."""
        before_last = ptx.low_bits(self.last - unit * UNIT)
        return before_last & ptx.choose(unit == 0, (0xFF << self.first) & 0xFF, 0xFF)

    def scores(self, unit: Int32) -> list[Float32]:
        raise NotImplementedError

    def columns(self, unit: Int32) -> list[Int32]:
        raise NotImplementedError

    def entry(self, position: Int32) -> tuple[Int32, Int32]:
        """One score's bits, and its column."""
        raise NotImplementedError


@dataclass(frozen=True)
class Run(Pool):
    origin: Int32  # the column of position 0

    def scores(self, unit: Int32) -> list[Float32]:
        return self.block.format.decode(_load_unit(self.block.shared.scores, unit))

    def columns(self, unit: Int32) -> list[Int32]:
        return [self.origin + unit * UNIT + i for i in range(UNIT)]

    def entry(self, position: Int32) -> tuple[Int32, Int32]:
        return self.block.shared.scores.load(position), self.origin + position


@cute.jit
def load_whole(block: Block, row: Row) -> Run:
    """Copy a short window to shared memory, keeping its alignment. All threads call it; it ends synchronised."""
    first = -row.head & (row.per_vector - 1)
    origin, scores = row.start - first, block.shared.scores
    body = scores.at(first + row.head).viewed(VECTOR_BYTES)
    for vector in cutlass.range(block.thread, row.vectors, block.threads, unroll=1):
        body.at(vector).fetch_vector(row.body.at(vector))
    ptx.commit_copies()
    if block.thread < row.edges:
        column = row.edge_column(block.thread)
        scores.store(column - origin, row.scores.load(column))
    ptx.await_copies(0)
    block.sync()
    return Run(block, row.tie_flip, first, first + row.length, origin)


@dataclass(frozen=True)
class Candidates(Pool):
    """A list that starts in shared memory and goes on in the block's spill buffer."""

    near_scores: Array
    near_columns: Array
    spill: Int64
    may_spill: bool = True

    @staticmethod
    def empty(block: Block, row: Row, scratch: Int64) -> "Candidates":
        spill = scratch + Int64(cute.arch.block_idx()[0]) * (block.config.spill_capacity * SPILL_ENTRY_BYTES)
        return Candidates(block, row.tie_flip, Int32(0), Int32(0), block.shared.scores, block.shared.columns, spill)

    @property
    def near_capacity(self) -> int:
        return self.block.config.candidate_capacity

    @property
    def capacity(self) -> int:
        return self.near_capacity + self.block.config.spill_capacity

    def holding(self, count: Int32) -> "Candidates":
        return replace(self, last=count)

    def unspilled(self) -> "Candidates":
        """A cheaper view, for positions that are known to lie in shared memory."""
        return replace(self, may_spill=False)

    def of_peer(self, rank: Int32) -> "Candidates":
        """The list of another block of the cluster."""
        distance = Int64(rank - self.block.rank) * (self.block.config.spill_capacity * SPILL_ENTRY_BYTES)
        scores, columns = self.near_scores.in_block(rank), self.near_columns.in_block(rank)
        return replace(self, near_scores=scores, near_columns=columns, spill=self.spill + distance)

    def scores(self, unit: Int32) -> list[Float32]:
        return self.block.format.decode(self._load_either(self.near_scores, self._far_scores, unit))

    def columns(self, unit: Int32) -> list[Int32]:
        return self._load_either(self.near_columns, self._far_columns, unit)

    def entry(self, position: Int32, when: Boolean = True) -> tuple[Int32, Int32]:
        near, far = self._place(position, when)
        bits, column = self.near_scores.load(position, near), self.near_columns.load(position, near)
        if self.may_spill:
            return bits | self._far_scores.load(position, far), column | self._far_columns.load(position, far)
        return bits, column

    def put(self, position: Int32, bits: Int32, column: Int32, when: Boolean) -> None:
        """Past the capacity nothing is stored. The count goes on, which shows that the row must be read again."""
        near, far = self._place(position, when)
        self.near_scores.store(position, bits, near)
        self.near_columns.store(position, column, near)
        if self.may_spill:
            self._far_scores.store(position, bits, far)
            self._far_columns.store(position, column, far)

    def _place(self, position: Int32, when: Boolean) -> tuple[Boolean, Boolean]:
        near = position < self.near_capacity if self.may_spill else Boolean(True)
        return near & when, (position >= self.near_capacity) & (position < self.capacity) & when

    @property
    def _far_columns(self) -> Array:
        return Array(self.spill, 4, "global").at(-self.near_capacity)

    @property
    def _far_scores(self) -> Array:
        after_columns = self.spill + 4 * self.block.config.spill_capacity
        return Array(after_columns, self.near_scores.item_bytes, "global").at(-self.near_capacity)

    @cute.jit
    def _load_either(self, near: Array, far: Array, unit: Int32) -> list[Int32]:
        words = [Int32(0)] * (UNIT * near.item_bytes // 4)
        if unit < self.near_capacity // UNIT:
            words = _load_unit(near, unit)
        else:
            words = _load_unit(far, unit)
        return words


def _load_unit(items: Array, unit: Int32) -> list[Int32]:
    return items.load_words(unit * UNIT, UNIT * items.item_bytes // 4)
