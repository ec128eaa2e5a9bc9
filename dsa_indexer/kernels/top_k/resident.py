"""The pool of scores that lie in the arena in column order: a whole short row, or the sample of a long one."""

from dataclasses import dataclass, replace
from typing import ClassVar

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from dsa_indexer.kernels.primitives import ptx
from dsa_indexer.kernels.primitives.memory import LINE_BYTES, VECTOR_BYTES, Array
from dsa_indexer.kernels.select.sizes import ITEMS_PER_BATCH, batches_for
from dsa_indexer.kernels.top_k.block import Block
from dsa_indexer.kernels.top_k.row import Row

_VECTORS_PER_LINE = LINE_BYTES // VECTOR_BYTES


@dataclass(frozen=True)
class Layout:
    """Where each position lies. The arrangement is blocked: a thread owns `items_per_thread` consecutive positions.

    With 2 or 4 batches a thread, neighbouring threads would read the same banks. So the vectors are swizzled: a
    vector's index within its line is XORed with the line's index. That pattern repeats after 8 lines.
    """

    block: Block
    capacity: int
    items_per_thread: Int32  # whole batches

    @staticmethod
    def holding(block: Block, capacity: int, positions: Int32) -> "Layout":
        batch_of_all = ITEMS_PER_BATCH * block.group.threads
        return Layout(block, capacity, ptx.divide(positions + batch_of_all - 1, batch_of_all) * ITEMS_PER_BATCH)

    def at(self, position: Int32) -> Array:
        plain = self.block.shared.arena.viewed(self.block.format.item_bytes).at(position)
        line_index = ptx.shift_right(plain.address, _VECTORS_PER_LINE.bit_length() - 1)  # in the vector index's bits
        return replace(plain, address=plain.address ^ (line_index & self._swizzled_bits))

    def batch_words(self, position: Int32) -> list[Int32]:
        """The scores of the batch that starts at `position`."""
        first = self.at(position).address
        offsets = range(0, self._batch_bytes, VECTOR_BYTES)
        return [word for offset in offsets for word in Array(first ^ offset).load_words(0, 4)]

    @property
    def _batch_bytes(self) -> int:
        return ITEMS_PER_BATCH * self.block.format.item_bytes

    @property
    def _swizzled_bits(self) -> Int32 | int:
        """Three batches a thread are an odd stride, which spreads the batches over the banks without help. Swizzling
        them would bring conflicts back, so then only the two vectors within an fp32 batch change places."""
        within_line, within_batch = LINE_BYTES - VECTOR_BYTES, self._batch_bytes - VECTOR_BYTES
        if batches_for(self.capacity, self.block.group.threads) < 3:
            return within_line
        return ptx.choose(self.items_per_thread == 3 * ITEMS_PER_BATCH, within_batch, within_line)


@dataclass(frozen=True)
class Resident:
    in_column_order: ClassVar[bool] = True

    layout: Layout
    tie_flip: Int32
    origin: Int32  # the column of position 0
    own: Int32  # this thread's first position
    present: Int32

    @staticmethod
    def between(layout: Layout, row: Row, first: Int32, end: Int32, origin: Int32) -> "Resident":
        """The positions `[first, end)`."""
        own = layout.block.group.thread * layout.items_per_thread
        before_end = ptx.low_bits(ptx.clamp(end - own, 0, layout.items_per_thread))
        return Resident(layout, row.tie_flip, origin, own, before_end & ~ptx.low_bits(cutlass.max(first - own, 0)))

    @property
    def batches(self) -> int:
        return batches_for(self.layout.capacity, self.layout.block.group.threads)

    def scores(self, batch: int) -> list[Float32]:
        return self.layout.block.format.decode(self.layout.batch_words(self.own + batch * ITEMS_PER_BATCH))

    def columns(self, batch: int) -> list[Int32]:
        return [self.origin + self.own + batch * ITEMS_PER_BATCH + i for i in range(ITEMS_PER_BATCH)]

    def item(self, index: Int32) -> tuple[Float32, Int32]:
        position = self.own + index
        return self.layout.block.format.decode_one(self.layout.at(position).load()), self.origin + position


@dataclass(frozen=True)
class Wrapped(Resident):
    """A window that would fit but for its skew. Its last scores take the vacant positions before the `first`."""

    in_column_order: ClassVar[bool] = False

    first: Int32

    def columns(self, batch: int) -> list[Int32]:
        columns = super().columns(batch)
        return [self._unwrapped(column) for column in columns] if batch == 0 else columns

    def item(self, index: Int32) -> tuple[Float32, Int32]:
        score, column = super().item(index)
        return score, self._unwrapped(column)

    def _unwrapped(self, column: Int32) -> Int32:
        return column + ptx.choose(column - self.origin < self.first, self.layout.capacity, 0)


@cute.jit
def fetch_whole(block: Block, row: Row, capacity: cutlass.Constexpr[int], wraps: cutlass.Constexpr[bool]) -> Resident:
    """Start copying a short window to the arena, as one commit group. All threads call it.

    The window must keep its offset within a vector. If it fits, it keeps that within a line, which copies faster.
    It `wraps` if even the former takes it past the capacity, which only scores of its tail then pass.
    """
    group = block.group
    assert group.threads * VECTOR_BYTES % (_VECTORS_PER_LINE * LINE_BYTES) == 0, "a thread's vectors are swizzled alike"
    layout = Layout.holding(block, capacity, Int32(capacity) if cutlass.const_expr(wraps) else row.skew + row.length)
    spare_positions = cutlass.min(layout.items_per_thread * group.threads, capacity) - row.length
    first = ptx.choose(row.line_skew <= spare_positions, row.line_skew, row.skew)
    source, target = row.body.at(group.thread), layout.at(first + row.head + group.thread * row.per_vector)
    for vector in cutlass.range_constexpr(0, capacity // row.per_vector, group.threads):
        target.at(vector * row.per_vector).fetch_vector(source.at(vector), when=row.vectors - group.thread > vector)
    cute.arch.cp_async_commit_group()
    origin, end = row.start - first, first + row.length
    if group.thread < row.edges:
        bits, column = row.load_edge(group.thread)
        position = column - origin
        layout.at(position - ptx.choose((position >= capacity) & wraps, capacity, 0)).store(0, bits)
    whole_row = Resident.between(layout, row, first, Int32(capacity) if cutlass.const_expr(wraps) else end, origin)
    if cutlass.const_expr(wraps):
        present = whole_row.present | ptx.choose(group.thread == 0, ptx.low_bits(end - capacity), 0)
        whole_row = Wrapped(layout, row.tie_flip, origin, whole_row.own, present, first)
    return whole_row
