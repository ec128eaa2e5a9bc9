"""Brings a query tile into shared memory, and its weights into registers.

A model's heads are padded to a power of two by repeating some of them, at half their weight in both places. Zeros
would do as padding only while no key is infinite. Rows past the row tile's end are left as they are, and never stored.
"""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from dsa_indexer.kernels.primitives import ptx, tables
from dsa_indexer.kernels.primitives.formats import Format
from dsa_indexer.kernels.primitives.memory import VECTOR_BYTES
from dsa_indexer.kernels.score import mma_sync
from dsa_indexer.kernels.score.arguments import Queries
from dsa_indexer.kernels.score.block import Block
from dsa_indexer.kernels.score.heads import Heads
from dsa_indexer.kernels.score.swizzle import Tile


@dataclass(frozen=True)
class QueryLoad:
    """The warpgroups that share a query tile load it together: all their threads call `start`, and then `finish`."""

    block: Block
    queries: Queries
    tile: Tile
    tile_index: Int32
    first_row: Int32
    end_row: Int32
    thread: Int32  # among those warpgroups
    threads: Int32

    def start(self) -> tuple[Int32, Int32]:
        """Returns the bits of one weight, as a word and as half of one. They are not waited for yet."""
        self._sync()  # no warp still reads the tile of the item before
        row, head = self._source(self.thread)
        weight, size = tables.entry(self.queries.weights, row, head), self.queries.weights.item_bytes
        wanted = (self.thread < self.block.config.width) & (row < self.end_row)
        bits = weight.load(when=wanted & (size == 4)), weight.viewed(2).load(when=wanted & (size == 2))
        self._fetch_vectors()
        return bits

    def finish(self, weight_bits: tuple[Int32, Int32]) -> list[Float32]:
        """Returns the weights of this lane's slots."""
        config, heads = self.block.config, Heads.of(self.block)
        weights = self.block.shared.weights.at(self.tile_index * config.width)
        weights.store(self.thread, self._weight(*weight_bits).bitcast(Int32), when=self.thread < config.width)
        ptx.do("cp.async.wait_all;")
        if config.mma == "wgmma":
            cute.arch.fence_view_async_shared()
        self._sync()
        return [word.bitcast(Float32) for word in weights.load_words(heads.first_index, heads.slots)]

    @cute.jit
    def _fetch_vectors(self) -> None:
        config = self.block.config
        chunks = config.key_bytes // VECTOR_BYTES
        for index in cutlass.range(self.thread, config.width * chunks, self.threads, unroll=1):
            self._fetch_chunk(ptx.divide(index, chunks), index & (chunks - 1))

    def _fetch_chunk(self, position: Int32, chunk: Int32) -> None:
        row, head = self._source(Heads.of(self.block).index_at(position))
        source = tables.entry(self.queries.vectors, row, head).viewed(VECTOR_BYTES).at(chunk)
        if self.block.config.mma == "mma_sync_widened":
            words = mma_sync.widen(source.load_words(0, 4, when=row < self.end_row))
            self.tile.chunk(position, 2 * chunk).store_words(0, words[:4])
            self.tile.chunk(position, 2 * chunk + 1).store_words(0, words[4:])
        else:
            self.tile.chunk(position, chunk).fetch_vector(source, when=row < self.end_row)

    def _source(self, index: Int32) -> tuple[Int32, Int32]:
        """The row and the model's head at an index of the tile. Padding repeats the head half a row before it."""
        padded = self.block.config.heads
        row, head = self.first_row + ptx.divide(index, padded), index & (padded - 1)
        return row, ptx.choose(head < self.queries.heads, head, head - padded // 2)

    def _weight(self, word: Int32, half: Int32) -> Float32:
        size, is_bf16 = self.queries.weights.item_bytes, self.queries.bf16_weights != 0
        narrow = ptx.choose(is_bf16, Format("bfloat16").decode_one(half), Format("float16").decode_one(half))
        weight = ptx.choose(size == 4, word.bitcast(Float32), ptx.choose(size == 2, narrow, Float32(1)))
        half_row, (_, head) = self.block.config.heads // 2, self._source(self.thread)
        repeated = (head < half_row) & (head + half_row >= self.queries.heads)
        return ptx.choose(repeated, weight * 0.5, weight)

    def _sync(self) -> None:
        cute.arch.barrier(barrier_id=1 + self.tile_index, number_of_threads=self.threads)  # 0 is the whole block's
