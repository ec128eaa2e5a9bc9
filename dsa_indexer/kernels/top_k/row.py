"""A row's window in global memory.

    | head: up to the first line | body: whole 16-byte vectors ................ | tail |

The head and the tail are the edges. Vectors are copied asynchronously and edges are loaded one by one, each under a
predicate, so no byte outside the window is touched. A stale window (see prologue.py) lies within the row too.
"""

from dataclasses import dataclass, replace

import cutlass
from cutlass import Int32, Int64

from dsa_indexer.kernels.primitives import ptx, warp
from dsa_indexer.kernels.primitives.memory import LINE_BYTES, VECTOR_BYTES, Array
from dsa_indexer.kernels.top_k.block import TopKBlock, TopKParams


def length_of(params: TopKParams, start: Int32, end: Int32) -> Int32:
    """Return a window's length, or -1 if its row is passed over. Such a row is neither read nor written."""
    return ptx.choose(end - start > params.max_length, -1, end - start)


@dataclass(frozen=True)
class Row:
    index: Int32
    scores: Array  # from column 0
    start: Int32
    length: Int32  # or -1: see `length_of`
    tie_flip: Int32

    @staticmethod
    def of(block: TopKBlock, params: TopKParams, index: Int32, start: Int32, end: Int32) -> "Row":
        scores = Array(params.scores + Int64(index) * params.row_stride, block.config.item_bytes, "global")
        return Row(
            index, scores.at(-(start & params.origin_mask)), start, length_of(params, start, end), params.tie_flip
        )

    @property
    def per_vector(self) -> int:
        return VECTOR_BYTES // self.scores.item_bytes

    @property
    def line_skew(self) -> Int32:
        """Count the scores by which the window starts past a cache line."""
        return ptx.divide(Int32(self.scores.at(self.start).address) & (LINE_BYTES - 1), self.scores.item_bytes)

    @property
    def skew(self) -> Int32:
        """Count the scores by which the window starts past a 16-byte boundary."""
        return self.line_skew & (self.per_vector - 1)

    @property
    def head(self) -> Int32:
        """Return the number of scores before the body."""
        gap = -Int32(self.scores.at(self.start).address) & (LINE_BYTES - 1)
        return cutlass.min(ptx.divide(gap, self.scores.item_bytes), self.length)

    @property
    def vectors(self) -> Int32:
        return ptx.divide(self.length - self.head, self.per_vector)

    @property
    def edges(self) -> Int32:
        """Return the number of scores outside the body: at most `MAX_EDGES`, so fewer than a block has threads."""
        return self.length - self.vectors * self.per_vector

    @property
    def body(self) -> Array:
        """Return the body, as an array of vectors."""
        return self.scores.at(self.start + self.head).viewed(VECTOR_BYTES)

    def opaque(self) -> "Row":
        """Return the same row for a rare path, with nothing derived from it yet. Whole warps call it.

        The compiler (CUDA 12.9, 13.4) would keep what the common path derived from the row in registers, for the rare
        one to use again. This makes it derive them anew.
        """
        return replace(self, start=warp.opaque(self.start), length=warp.opaque(self.length))

    def vector_column(self, vector: Int32) -> Int32:
        return self.start + self.head + vector * self.per_vector

    def load_edge(self, edge: Int32) -> tuple[Int32, Int32]:
        """Load the bits of an edge score, and give its column. Nothing is loaded for an `edge` that does not exist."""
        column = self.start + edge + ptx.choose(edge < self.head, 0, self.vectors * self.per_vector)
        return self.scores.load(column, when=edge < self.edges), column
