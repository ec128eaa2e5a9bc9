"""A row's window in global memory, and the one way in which it is read.

A window is a body of 16-byte vectors that starts on a cache line, with up to 70 edge scores around it. Vectors are
copied asynchronously and edges are loaded one by one, each under a predicate, so no byte outside it is touched.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from dsa_indexer.kernels import ptx, warp
from dsa_indexer.kernels.block import Block
from dsa_indexer.kernels.memory import VECTOR_BYTES, Array
from dsa_indexer.kernels.warp import LANES
from dsa_indexer.ops.top_k.plan import TILE_BYTES

LINE_BYTES = 128
TILE_VECTORS = TILE_BYTES // VECTOR_BYTES
LANE_VECTORS = TILE_VECTORS // LANES


@dataclass(frozen=True)
class Row:
    index: Int32
    scores: Array  # from column 0
    start: Int32
    length: Int32
    tie_flip: Int32  # a column's tie key is `column ^ tie_flip`, and the higher key wins

    @property
    def per_vector(self) -> int:
        return VECTOR_BYTES // self.scores.item_bytes

    @property
    def line_skew(self) -> Int32:
        """How many scores the window starts past a cache line."""
        return ptx.divide(Int32(self.scores.at(self.start).address) & (LINE_BYTES - 1), self.scores.item_bytes)

    @property
    def skew(self) -> Int32:
        """How many scores the window starts past a 16-byte boundary."""
        return self.line_skew & (self.per_vector - 1)

    @property
    def head(self) -> Int32:
        """The number of edge scores before the body."""
        gap = -Int32(self.scores.at(self.start).address) & (LINE_BYTES - 1)
        return cutlass.min(ptx.divide(gap, self.scores.item_bytes), self.length)

    @property
    def vectors(self) -> Int32:
        return ptx.divide(self.length - self.head, self.per_vector)

    @property
    def edges(self) -> Int32:
        return self.length - self.vectors * self.per_vector

    @property
    def body(self) -> Array:
        """Indexed by vector."""
        return self.scores.at(self.start + self.head).viewed(VECTOR_BYTES)

    def afresh(self) -> "Row":
        """The same row, unknown to the compiler, which then keeps no registers from before for a rare path."""
        return replace(self, start=warp.reduce("max", self.start), length=warp.reduce("max", self.length))

    def vector_column(self, vector: Int32) -> Int32:
        return self.start + self.head + vector * self.per_vector

    def load_edge(self, edge: Int32) -> tuple[Int32, Int32]:
        """The bits and the column of an edge score. Nothing is loaded for an `edge` that does not exist."""
        column = self.start + edge + ptx.choose(edge < self.head, 0, self.vectors * self.per_vector)
        return self.scores.load(column, when=edge < self.edges), column


@dataclass(frozen=True)
class Tile:
    """A warp's stretch of the body, in shared memory. A lane reads only the vectors that it fetched itself."""

    own: Array  # from this lane's first score
    first_vector: Int32  # the warp's
    remaining: Int32  # vectors from this lane's first one to the end of the body

    def holds(self, step: int) -> cutlass.Boolean:
        """The lane predicate: whether this lane's `step`-th vector lies in the body."""
        return self.remaining > step * LANES

    @property
    def steps(self) -> Int32:
        """How many steps `holds`."""
        return ptx.clamp((self.remaining + LANES - 1) >> 5, 0, LANE_VECTORS)

    def words(self, step: int) -> list[Int32]:
        return self.own.viewed(VECTOR_BYTES).load_words(step * LANES, 4)


@dataclass(frozen=True)
class Stream:
    """Deals the body's tiles out to the team's warps. Each warp has its own ring, so a pass needs no barrier."""

    block: Block
    row: Row
    # Lets L2 drop the row's lines first. Only a row's first pass may say so. Where ptxas puts a uniform register in a
    # copy's shared address, as on the re-read's path, it loses the cache policy, and that of CUDA 12.9 (DSL 4.9.0)
    # leaves an illegal instruction, with desc[UR1]. tests/compile looks for that in every variant.
    last_use: bool = False

    @property
    def _first(self) -> Int32:
        return (self.block.warp * self.block.team_size + self.block.rank) * TILE_VECTORS

    @property
    def _stride(self) -> Int32:
        return self.block.team_size * (self.block.warps * TILE_VECTORS)

    def open(self) -> None:
        """Start the first tiles' copies, as `stages` groups. The caller may do other work before `drain`."""
        config = self.block.config
        for stage in range(config.stages):
            self._fetch(self._tile(self._first + stage * self._stride, stage))

    @cute.jit
    def drain(self, visit: Callable[[Tile], None]) -> None:
        """Call `visit` on each of this warp's tiles, with all lanes together."""
        config, stage, first_vector = self.block.config, Int32(0), self._first
        while first_vector < self.row.vectors:
            ptx.await_copies(config.stages - 1)
            visit(self._tile(first_vector, stage))
            self._fetch(self._tile(first_vector + config.stages * self._stride, stage))
            stage = ptx.choose(stage == config.stages - 1, 0, stage + 1)
            first_vector += self._stride

    def _tile(self, first_vector: Int32, stage: Int32 | int) -> Tile:
        block = self.block
        own = block.shared.ring.at((block.warp * block.config.stages + stage) * TILE_BYTES + block.lane * VECTOR_BYTES)
        return Tile(own.viewed(block.format.item_bytes), first_vector, self.row.vectors - first_vector - block.lane)

    def _fetch(self, tile: Tile) -> None:
        source, target = self.row.body.at(tile.first_vector + self.block.lane), tile.own.viewed(VECTOR_BYTES)
        for step in range(LANE_VECTORS):
            target.at(step * LANES).fetch_vector(source.at(step * LANES), when=tile.holds(step), last_use=self.last_use)
        ptx.commit_copies()
