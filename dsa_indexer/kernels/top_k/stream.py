"""The one way in which a long row's body is read: in tiles, each through the ring of the warp that takes it."""

from collections.abc import Callable
from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Boolean, Int32

from dsa_indexer.kernels.primitives import ptx, warp
from dsa_indexer.kernels.primitives.memory import VECTOR_BYTES, Array
from dsa_indexer.kernels.primitives.warp import LANES
from dsa_indexer.kernels.top_k.block import Block
from dsa_indexer.kernels.top_k.config import TILE_BYTES
from dsa_indexer.kernels.top_k.row import Row

TILE_VECTORS = TILE_BYTES // VECTOR_BYTES
VECTORS_PER_LANE = TILE_VECTORS // LANES
_STOPPED = 2**30  # a step that leads past the end of any body, and leaves the lower bits as they were


@dataclass(frozen=True)
class Tile:
    """Consecutive vectors of the body, in shared memory. Lane l has the vectors l, l + 32, and so on.

    A lane reads only the vectors that it fetched itself, so a tile needs no barrier.
    """

    own: Array  # from this lane's first score
    first_vector: Int32  # lane 0's, within the body
    remaining: Int32  # vectors from this lane's first one to the end of the body

    def has_vector(self, i: int) -> Boolean:
        """Whether this lane's i-th vector lies in the body."""
        return self.remaining > i * LANES

    @property
    def own_vectors(self) -> Int32:
        """How many of them do."""
        return ptx.clamp((self.remaining + LANES - 1) >> (LANES.bit_length() - 1), 0, VECTORS_PER_LANE)

    def words(self, i: int) -> list[Int32]:
        """Those of this lane's i-th vector."""
        return self.own.viewed(VECTOR_BYTES).load_words(i * LANES, 4)


@dataclass(frozen=True)
class Stream:
    """One pass over the body, whose tiles are dealt out in turn to all warps of the team."""

    block: Block
    row: Row
    # Lets L2 drop the row's lines first. Only a row's first pass may say so: on the later ones it runs into the
    # fault of ptxas that `Array.fetch_vector` describes.
    last_use: bool = False
    stop: Int32 | None = None  # where an earlier `drain` ended, to go on from there

    def open(self) -> None:
        """Start the first tiles' copies, as `stages` commit groups. The caller may do other work before `drain`."""
        ring = self._own_ring()
        for stage in range(self.block.config.stages):
            self._fetch(self._tile(ring, self._first_vector + stage * self._stride, stage))

    @cute.jit
    def drain(self, visit: Callable[[Tile], Boolean]) -> Int32:
        """Call `visit` on each of this warp's tiles, with all lanes together, until it refuses one. Gives the `stop`.

        After a refusal, copies to the ring may still be in flight.
        """
        stages, stage, first_vector, ring = self.block.config.stages, Int32(0), self._first_vector, self._own_ring()
        while first_vector < self.row.vectors:
            cute.arch.cp_async_wait_group(stages - 1)
            taken = visit(self._tile(ring, first_vector, stage))
            self._fetch(self._tile(ring, first_vector + stages * self._stride, stage))
            stage = ptx.choose(stage == stages - 1, 0, stage + 1)
            first_vector += ptx.choose(taken, self._stride, _STOPPED)
        return first_vector

    @property
    def _first_vector(self) -> Int32:
        if self.stop is not None:
            return self.stop & _STOPPED - 1
        return (self.block.group.warp * self.block.team_size + self.block.cluster_rank) * TILE_VECTORS

    @property
    def _stride(self) -> Int32:
        return self.block.team_size * (self.block.group.warps * TILE_VECTORS)

    def _own_ring(self) -> Array:
        """From this lane's first score. Pinned, to keep ptxas from the fault that `Array.fetch_vector` describes."""
        block, group = self.block, self.block.group
        own = block.shared.ring.at(group.warp * (block.config.stages * TILE_BYTES) + group.lane * VECTOR_BYTES)
        return Array(warp.pinned(own.address), 1)

    def _tile(self, ring: Array, first_vector: Int32, stage: Int32 | int) -> Tile:
        own = ring.at(stage * TILE_BYTES).viewed(self.block.format.item_bytes)
        return Tile(own, first_vector, self.row.vectors - first_vector - self.block.group.lane)

    def _fetch(self, tile: Tile) -> None:
        source, target = self.row.body.at(tile.first_vector + self.block.group.lane), tile.own.viewed(VECTOR_BYTES)
        for i in range(VECTORS_PER_LANE):
            target.at(i * LANES).fetch_vector(source.at(i * LANES), when=tile.has_vector(i), last_use=self.last_use)
        cute.arch.cp_async_commit_group()
