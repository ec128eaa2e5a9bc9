"""The pool of a long row: the scores that passed its threshold."""

from dataclasses import dataclass, replace
from typing import ClassVar

import cutlass
from cutlass import Boolean, Float32, Int32, Int64

from dsa_indexer.kernels import ptx
from dsa_indexer.kernels.block import Block
from dsa_indexer.kernels.memory import Array
from dsa_indexer.kernels.pool import probe_place
from dsa_indexer.kernels.row import Row
from dsa_indexer.ops.top_k.plan import CANDIDATE_BYTES, STEP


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
        spill = Array(scratch + config.counter_bytes, CANDIDATE_BYTES, "global").at(first)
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
        """Evenly spaced scores, one a lane, the same in every warp."""
        position = probe_place(cutlass.min(self.count, self.near_capacity), self.block.lane)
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
