"""The one way in which a long row's body is read: in tiles, through a cp.async pipeline for each warp."""

from collections.abc import Callable
from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Boolean, Int32

from dsa_indexer.kernels.primitives import ptx, warp
from dsa_indexer.kernels.primitives.memory import VECTOR_BYTES, Array
from dsa_indexer.kernels.primitives.warp import LANES
from dsa_indexer.kernels.top_k.block import TopKBlock
from dsa_indexer.kernels.top_k.config import TILE_BYTES
from dsa_indexer.kernels.top_k.row import Row

TILE_VECTORS = TILE_BYTES // VECTOR_BYTES
VECTORS_PER_LANE = TILE_VECTORS // LANES
_STOPPED = 2**30  # a step that leads past the end of any body, and leaves the lower bits as they were


@dataclass(frozen=True)
class StreamTile:
    """Consecutive vectors of the body, in shared memory. Lane l has the vectors l, l + 32, and so on.

    A lane reads only the vectors that it fetched itself, so a tile needs no barrier.
    """

    own: Array  # from this lane's first score
    first_vector: Int32  # lane 0's, within the body
    remaining: Int32  # vectors from this lane's first one to the end of the body

    def has_vector(self, i: int) -> Boolean:
        """Say whether this lane's i-th vector lies in the body."""
        return self.remaining > i * LANES

    @property
    def own_vectors(self) -> Int32:
        """Count this lane's vectors that lie in the body."""
        return ptx.clamp((self.remaining + LANES - 1) >> (LANES.bit_length() - 1), 0, VECTORS_PER_LANE)

    def words(self, i: int) -> list[Int32]:
        """Load the words of this lane's i-th vector."""
        return self.own.viewed(VECTOR_BYTES).load_words(i * LANES, 4)


@dataclass(frozen=True)
class Stream:
    """One pass over the body, whose tiles are dealt out in turn to all warps of the cluster."""

    block: TopKBlock
    row: Row
    # Lets L2 drop the row's lines first. Only a row's first pass may say so: on the later ones it runs into the
    # fault of ptxas that `Array.fetch_vector` describes.
    last_use: bool = False
    stop: Int32 | None = None  # where an earlier `drain` ended, to go on from there

    def open(self) -> None:
        """Start the first tiles' copies, as `stages` commit groups. The caller may do other work before `drain`."""
        buffers = self._own_stages()
        for stage in range(self.block.config.stages):
            self._fetch(self._tile(buffers, self._first_vector + stage * self._stride, stage))

    @cute.jit
    def drain(self, visit: Callable[[StreamTile], Boolean]) -> Int32:
        """Call `visit` on each of this warp's tiles, all lanes together, until it refuses one. Return the `stop`.

        After a refusal, copies to the pipeline may still be in flight.
        """
        stages = self.block.config.stages
        stage = Int32(0)
        first_vector = self._first_vector
        buffers = self._own_stages()
        while first_vector < self.row.vectors:
            cute.arch.cp_async_wait_group(stages - 1)
            taken = visit(self._tile(buffers, first_vector, stage))
            self._fetch(self._tile(buffers, first_vector + stages * self._stride, stage))
            stage = ptx.choose(stage == stages - 1, 0, stage + 1)
            first_vector += ptx.choose(taken, self._stride, _STOPPED)
        return first_vector

    @property
    def _first_vector(self) -> Int32:
        if self.stop is not None:
            return self.stop & (_STOPPED - 1)
        return (self.block.group.warp * self.block.cluster_size + self.block.cluster_rank) * TILE_VECTORS

    @property
    def _stride(self) -> Int32:
        return self.block.cluster_size * (self.block.group.warps * TILE_VECTORS)

    def _own_stages(self) -> Array:
        """Locate this lane's first score in stage 0, as an address that is pinned.

        That keeps ptxas from the fault that `Array.fetch_vector` describes.
        """
        block = self.block
        group = block.group
        own = block.shared.pipeline.at(group.warp * (block.config.stages * TILE_BYTES) + group.lane * VECTOR_BYTES)
        return Array(warp.pinned(own.address), 1)

    def _tile(self, buffers: Array, first_vector: Int32, stage: Int32 | int) -> StreamTile:
        own = buffers.at(stage * TILE_BYTES).viewed(self.block.format.item_bytes)
        return StreamTile(own, first_vector, self.row.vectors - first_vector - self.block.group.lane)

    def _fetch(self, tile: StreamTile) -> None:
        source = self.row.body.at(tile.first_vector + self.block.group.lane)
        target = tile.own.viewed(VECTOR_BYTES)
        for i in range(VECTORS_PER_LANE):
            target.at(i * LANES).fetch_vector(source.at(i * LANES), when=tile.has_vector(i), last_use=self.last_use)
        cute.arch.cp_async_commit_group()
