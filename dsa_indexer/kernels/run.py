"""The pool of scores in column order: a whole short row, or the sample of a long one."""

from dataclasses import dataclass, replace
from typing import ClassVar

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from dsa_indexer.kernels import ptx
from dsa_indexer.kernels.block import Block
from dsa_indexer.kernels.keys import CoarseKey
from dsa_indexer.kernels.memory import VECTOR_BYTES, Array
from dsa_indexer.kernels.pool import probe_place
from dsa_indexer.kernels.row import LINE_BYTES, Row
from dsa_indexer.ops.top_k.plan import STEP


@dataclass(frozen=True)
class Slots:
    """Where a run lies in `shared.scores`: swizzled, so that threads a stretch apart read different banks."""

    block: Block
    capacity: int
    stretch: Int32  # positions that a thread owns

    @staticmethod
    def holding(block: Block, capacity: int, positions: Int32) -> "Slots":
        return Slots(block, capacity, ptx.divide(positions + STEP * block.threads - 1, STEP * block.threads) * STEP)

    def at(self, position: Int32) -> Array:
        """The swizzle keeps vectors whole and within their line, and repeats after 8 lines."""
        plain = self.block.shared.scores.at(position)
        return replace(plain, address=plain.address ^ (ptx.shift_right(plain.address, 3) & self._swizzled_bits))

    def step_words(self, position: Int32) -> list[Int32]:
        """The scores of the step that starts at `position`."""
        first, offsets = self.at(position).address, range(0, STEP * self.block.format.item_bytes, VECTOR_BYTES)
        return [word for offset in offsets for word in Array(first ^ offset).load_words(0, 4)]

    @property
    def _swizzled_bits(self) -> Int32 | int:
        """Stretches of three steps fall on different steps of a line by themselves."""
        in_line, in_step = LINE_BYTES - VECTOR_BYTES, STEP * self.block.format.item_bytes - VECTOR_BYTES
        if self.capacity <= 2 * STEP * self.block.threads:
            return in_line
        return ptx.choose(self.stretch == 3 * STEP, in_step, in_line)


@dataclass(frozen=True)
class Run:
    """Consecutive positions of `shared.scores`. Each thread owns a stretch of them."""

    in_column_order: ClassVar[bool] = True

    block: Block
    tie_flip: Int32
    capacity: int
    slots: Slots
    origin: Int32  # the column of position 0
    own: Int32  # this thread's first position
    present: Int32

    @staticmethod
    def between(slots: Slots, row: Row, first: Int32, last: Int32, origin: Int32) -> "Run":
        """The positions `[first, last)`."""
        block = slots.block
        own = block.thread * slots.stretch
        present = ptx.low_bits(ptx.clamp(last - own, 0, slots.stretch)) & ~ptx.low_bits(cutlass.max(first - own, 0))
        return Run(block, row.tie_flip, slots.capacity, slots, origin, own, present)

    def scores(self, step: int) -> list[Float32]:
        return self.block.format.decode(self.slots.step_words(self.own + step * STEP))

    def columns(self, step: int) -> list[Int32]:
        return [self.origin + self.own + step * STEP + i for i in range(STEP)]

    def entry(self, bit: Int32) -> tuple[Float32, Int32]:
        position = self.own + bit
        return self.block.format.decode_one(self.slots.at(position).load()), self.origin + position


@cute.jit
def fetch_whole(block: Block, row: Row) -> Run:
    """Start copying a short window to shared memory. All threads call it.

    It must keep its place within a vector. If there is room it keeps that within a line, which makes the copy faster.
    """
    capacity = block.config.resident_capacity
    slots = Slots.holding(block, capacity, row.skew + row.length)
    room = cutlass.min(slots.stretch * block.threads, capacity) - row.length
    first = ptx.choose(row.line_skew <= room, row.line_skew, row.skew)
    source, target = row.body.at(block.thread), slots.at(first + row.head + block.thread * row.per_vector)
    for vector in cutlass.range_constexpr(0, capacity // row.per_vector, block.threads):
        target.at(vector * row.per_vector).fetch_vector(source.at(vector), when=row.vectors - block.thread > vector)
    ptx.commit_copies()
    whole_row = Run.between(slots, row, first, first + row.length, row.start - first)
    if block.thread < row.edges:
        bits, column = row.load_edge(block.thread)
        slots.at(column - whole_row.origin).store(0, bits)
    return whole_row


def fetch_probe(block: Block, row: Row) -> None:
    """The last warp starts copying evenly spaced vectors, as a group that goes ahead of a run's.

    A row with no whole vector leaves the probe as it was, which does no harm: any coarse key is monotone.
    """
    source = row.body.at(probe_place(row.vectors, block.lane))
    wanted = (block.warp == block.warps - 1) & (row.vectors > 0)
    block.shared.probe.at(block.lane).fetch_vector(source, when=wanted, scattered=True)
    ptx.commit_copies()


@cute.jit
def await_arrival(block: Block, pending: cutlass.Constexpr[int]) -> CoarseKey:
    """Fit a coarse key to the probe while the run arrives. All threads call it; it ends synchronised.

    `pending` groups of copies were started after the run's, and are not waited for.
    """
    if block.warp == block.warps - 1:
        ptx.await_copies(pending + 1)
        key = CoarseKey.fit(block.format.decode_one(block.shared.probe.at(block.lane).viewed(4).load()), block.lane)
        block.shared.coarse_key.store_words(0, [key.scale, key.bias], when=block.lane == 0)
    ptx.await_copies(pending)
    block.sync()
    return CoarseKey(*(word.bitcast(Float32) for word in block.shared.coarse_key.load_words(0, 2)))
