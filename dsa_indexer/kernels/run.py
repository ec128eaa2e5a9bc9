"""The pool of scores in column order: a whole short row, or the sample of a long one."""

from dataclasses import dataclass
from typing import ClassVar

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from dsa_indexer.kernels import ptx
from dsa_indexer.kernels.block import Block
from dsa_indexer.kernels.keys import CoarseKey
from dsa_indexer.kernels.memory import VECTOR_BYTES, Array
from dsa_indexer.kernels.pool import probe_place
from dsa_indexer.kernels.row import Row
from dsa_indexer.plan import STEP


@dataclass(frozen=True)
class Run:
    """Consecutive positions of `shared.scores`. Each thread owns a stretch of them."""

    in_column_order: ClassVar[bool] = True

    block: Block
    tie_flip: Int32
    capacity: int
    origin: Int32  # the column of position 0
    own: Int32  # this thread's first position
    present: Int32

    @staticmethod
    def between(block: Block, row: Row, capacity: int, first: Int32, last: Int32, origin: Int32) -> "Run":
        """The positions `[first, last)`, where `first` is less than a step."""
        stretch = ptx.divide(last + STEP * block.threads - 1, STEP * block.threads) * STEP
        own = block.thread * stretch
        before_last = ptx.low_bits(ptx.clamp(last - own, 0, stretch))
        present = before_last & ~ptx.low_bits(ptx.choose(block.thread == 0, first, 0))
        return Run(block, row.tie_flip, capacity, origin, ptx.computed_here(own), ptx.computed_here(present))

    def scores(self, step: int) -> list[Float32]:
        format = self.block.format
        first = ptx.divide(self.own + step * STEP, format.per_vector)
        vectors = [vector_slot(self.block, first + i) for i in range(STEP // format.per_vector)]
        return format.decode([word for vector in vectors for word in vector.load_words(0, 4)])

    def columns(self, step: int) -> list[Int32]:
        return [self.origin + self.own + step * STEP + i for i in range(STEP)]

    def entry(self, bit: Int32) -> tuple[Float32, Int32]:
        position = self.own + bit
        return self.block.format.decode_one(_score_slot(self.block, position).load()), self.origin + position


@cute.jit
def fetch_whole(block: Block, row: Row) -> Run:
    """Start copying a short window to shared memory, keeping its alignment. All threads call it."""
    capacity, origin = block.config.resident_capacity, row.start - row.skew
    source = row.body.at(block.thread)
    target = vector_slot(block, ptx.divide(row.skew + row.head, row.per_vector) + block.thread)
    for first in cutlass.range_constexpr(0, capacity // row.per_vector, block.threads):  # the swizzle repeats
        target.at(first).fetch_vector(source.at(first), when=row.vectors - block.thread > first)
    ptx.commit_copies()
    whole_row = Run.between(block, row, capacity, row.skew, row.skew + row.length, origin)
    if block.thread < row.edges:
        bits, column = row.load_edge(block.thread)
        _score_slot(block, column - origin).store(0, bits)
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
        key = CoarseKey.fit(block.format.decode_one(block.shared.probe.at(block.lane).viewed(4).load()))
        block.shared.coarse_key.store_words(0, [key.scale, key.bias], when=block.lane == 0)
    ptx.await_copies(pending)
    block.sync()
    return CoarseKey(*(word.bitcast(Float32) for word in block.shared.coarse_key.load_words(0, 2)))


def vector_slot(block: Block, vector: Int32) -> Array:
    """Where a run keeps a vector: swizzled, so that threads a stretch apart read different banks."""
    return block.shared.scores.viewed(VECTOR_BYTES).at(vector ^ ((vector >> 3) & 7))


def _score_slot(block: Block, position: Int32) -> Array:
    return block.shared.scores.at(position ^ ((position >> 3) & 7 * block.format.per_vector))
