"""The pool of scores that lie in the arena in column order: a whole short row, or the sample of a long one."""

from dataclasses import dataclass, replace
from typing import ClassVar

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from dsa_indexer.kernels.primitives import ptx
from dsa_indexer.kernels.primitives.memory import LINE_BYTES, VECTOR_BYTES, Array
from dsa_indexer.kernels.select.keys import CoarseKey
from dsa_indexer.kernels.select.pool import probe_position
from dsa_indexer.kernels.select.sizes import ITEMS_PER_BATCH, batches_for
from dsa_indexer.kernels.top_k.block import TopKBlock
from dsa_indexer.kernels.top_k.config import MAX_SKEW
from dsa_indexer.kernels.top_k.row import Row

_VECTORS_PER_LINE = LINE_BYTES // VECTOR_BYTES


@dataclass(frozen=True)
class ArenaLayout:
    """Where each position lies. The arrangement is blocked: a thread owns `items_per_thread` consecutive positions.

    With 2 or 4 batches a thread, neighbouring threads would read the same banks. So the vectors are swizzled: a
    vector's index within its line is XORed with the line's index. That pattern repeats after 8 lines.
    """

    block: TopKBlock
    capacity: int
    items_per_thread: Int32  # whole batches

    @staticmethod
    def holding(block: TopKBlock, capacity: int, positions: Int32) -> "ArenaLayout":
        batch_of_all = ITEMS_PER_BATCH * block.group.threads
        return ArenaLayout(block, capacity, ptx.divide(positions + batch_of_all - 1, batch_of_all) * ITEMS_PER_BATCH)

    def at(self, position: Int32) -> Array:
        plain = self.block.shared.arena.viewed(self.block.format.item_bytes).at(position)
        line_index = ptx.shift_right(plain.address, _VECTORS_PER_LINE.bit_length() - 1)  # in the vector index's bits
        return replace(plain, address=plain.address ^ (line_index & self._swizzled_bits))

    def batch_words(self, position: Int32) -> list[Int32]:
        """Load the scores of the batch that starts at `position`."""
        first = self.at(position).address
        offsets = range(0, self._batch_bytes, VECTOR_BYTES)
        return [word for offset in offsets for word in Array(first ^ offset).load_words(0, 4)]

    @property
    def _batch_bytes(self) -> int:
        return ITEMS_PER_BATCH * self.block.format.item_bytes

    @property
    def _swizzled_bits(self) -> Int32 | int:
        """Return the bits of an address that the swizzle may flip.

        Three batches a thread are an odd stride, which spreads the batches over the banks without help. Swizzling them
        would bring conflicts back, so then only the two vectors within an fp32 batch change places.
        """
        within_line = LINE_BYTES - VECTOR_BYTES
        within_batch = self._batch_bytes - VECTOR_BYTES
        if batches_for(self.capacity, self.block.group.threads) < 3:
            return within_line
        return ptx.choose(self.items_per_thread == 3 * ITEMS_PER_BATCH, within_batch, within_line)


@dataclass(frozen=True)
class Resident:
    """A pool of consecutive positions of the arena."""

    in_column_order: ClassVar[bool] = True

    layout: ArenaLayout
    tie_flip: Int32
    origin: Int32  # the column of position 0
    own: Int32  # this thread's first position
    present: Int32

    @staticmethod
    def between(layout: ArenaLayout, row: Row, first: Int32, end: Int32, origin: Int32) -> "Resident":
        """Make the pool of the positions `[first, end)`."""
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


@dataclass(frozen=True)
class WholeRow:
    """Where a short window goes in the arena. All threads call each method.

    It must keep its offset within a vector. If it fits, it keeps that within a line, which copies faster.
    """

    row: Row
    layout: ArenaLayout
    first: Int32  # the position of the window's start

    @staticmethod
    def of(block: TopKBlock, row: Row, max_cols: int) -> "WholeRow":
        capacity = min(max_cols + MAX_SKEW, block.config.resident_capacity)
        may_wrap = max_cols == capacity
        positions = row.skew + row.length
        layout = ArenaLayout.holding(block, capacity, cutlass.min(positions, capacity) if may_wrap else positions)
        spare_positions = cutlass.min(layout.items_per_thread * block.group.threads, capacity) - row.length
        return WholeRow(row, layout, ptx.choose(row.line_skew <= spare_positions, row.line_skew, row.skew))

    @property
    def source(self) -> Array:
        """Locate this thread's first vector in global memory."""
        return self.row.body.at(self.layout.block.group.thread)

    @property
    def target(self) -> Array:
        return self.layout.at(self.first + self.row.head + self.layout.block.group.thread * self.row.per_vector)

    def fetch(self) -> None:
        """Start copying the body, as one commit group."""
        row = self.row
        group = self.layout.block.group
        source = self.source
        target = self.target
        assert group.threads * VECTOR_BYTES % (_VECTORS_PER_LINE * LINE_BYTES) == 0, "its vectors are swizzled alike"
        for vector in range(0, self.layout.capacity // row.per_vector, group.threads):
            target.at(vector * row.per_vector).fetch_vector(source.at(vector), when=row.vectors - group.thread > vector)
        cute.arch.cp_async_commit_group()

    @cute.jit
    def with_edges(self, wraps: cutlass.Constexpr[bool]) -> Resident:
        """Load the window's edges, and return the pool.

        The window `wraps` if its skew takes it past the capacity, which only scores of its tail then pass.
        """
        row = self.row
        layout = self.layout
        first = self.first
        capacity = layout.capacity
        thread = layout.block.group.thread
        origin = row.start - first
        end = first + row.length
        if thread < row.edges:
            bits, column = row.load_edge(thread)
            position = column - origin
            layout.at(position - ptx.choose((position >= capacity) & wraps, capacity, 0)).store(0, bits)
        pool = Resident.between(layout, row, first, Int32(capacity) if cutlass.const_expr(wraps) else end, origin)
        if cutlass.const_expr(wraps):
            present = pool.present | ptx.choose(thread == 0, ptx.low_bits(end - capacity), 0)
            pool = Wrapped(layout, row.tie_flip, origin, pool.own, present, first)
        return pool


# The probe is 32 evenly spaced scores, to which the last warp fits a coarse key while the pool is still on its way.
#
# A thread's copies complete in the order of their commit groups: the probe, the pool, then any tiles of a stream.


def probe_source(block: TopKBlock, row: Row) -> Array:
    """Locate the vector of the row whose first score is this lane's part of the probe."""
    return row.body.at(probe_position(row.vectors, block.group.lane))


def fetch_probe(block: TopKBlock, row: Row) -> None:
    """Start copying the probe. A row with no whole vector keeps the old one, which is harmless: any key is monotone."""
    group = block.group
    wanted = (group.warp == group.warps - 1) & (row.vectors > 0)
    block.shared.probe.at(group.lane).fetch_vector(probe_source(block, row), when=wanted, scattered=True)
    cute.arch.cp_async_commit_group()


@cute.jit
def fit_and_await_pool(
    block: TopKBlock, later_commits: cutlass.Constexpr[int], low_cutoff: Boolean | bool = False
) -> CoarseKey:
    """Fit a coarse key to the probe, and wait for the pool but not for the `later_commits` that followed it.

    All threads call it; it ends synchronised.
    """
    group = block.group
    shared = block.shared
    if group.warp == group.warps - 1:
        cute.arch.cp_async_wait_group(later_commits + 1)
        score = block.format.decode_one(shared.probe.at(group.lane).viewed(4).load())
        key = CoarseKey.fit(score, group.lane, low_cutoff)
        shared.coarse_key.store_words(0, [key.scale, key.bias], when=group.lane == 0)
    cute.arch.cp_async_wait_group(later_commits)
    group.sync()
    return CoarseKey(*(word.bitcast(Float32) for word in shared.coarse_key.load_words(0, 2)))
