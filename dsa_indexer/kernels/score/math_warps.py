"""The math warps, which multiply each key tile by a query tile, sum the heads, and hand the scores to an epilogue.

With many rows, every warpgroup has a query tile of its own and visits every key tile. With fewer, as in decode,
warpgroups share a query tile and take turns at the key tiles. Either way the keys are read once for all the rows.
Paged requests may be unequal, so there a work item with few rows makes the warpgroups take turns too.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from dsa_indexer.kernels.primitives import ptx, tables, warp
from dsa_indexer.kernels.primitives.group import NamedBarrier
from dsa_indexer.kernels.primitives.memory import VECTOR_BYTES, Array
from dsa_indexer.kernels.score import mma, mxfp4, pipeline
from dsa_indexer.kernels.score.block import QueryParams, ScoreBlock, ScoreParams, Tiling, decode_weight, fetch_weight
from dsa_indexer.kernels.score.config import MAX_CHAIN, MMA_KEYS, WARPGROUP_THREADS, WARPGROUP_WARPS, ScoreConfig
from dsa_indexer.kernels.score.epilogue import Epilogue, OwnRow
from dsa_indexer.kernels.score.heads import WARP_KEYS, Heads
from dsa_indexer.kernels.score.pipeline import PipelineState
from dsa_indexer.kernels.score.schedule import Schedule, WorkItem
from dsa_indexer.kernels.score.tiles import SwizzledTile


class _Sharers(NamedTuple):
    """The warpgroups that share a query tile."""

    query_tile: Int32
    member: Int32
    size: Int32


class _Turns(NamedTuple):
    """The key tiles that a warpgroup scores: those whose `column & mask` is `own`."""

    query_tile: Int32  # of the row tile, whose rows it takes
    mask: Int32
    own: Int32


class _Key(NamedTuple):
    """One of a lane's keys, as a `ScoreVisitor` takes it."""

    column: Int32
    offset: int
    exists: Int32 | None  # None if all must


def run(
    block: ScoreBlock, params: ScoreParams, items: Schedule, epilogue: Epilogue, end_item: Callable[[], None] | None
) -> None:
    """Score the key tiles of the block's work items, calling `end_item` after each item."""
    warpgroup = ptx.divide(block.warp, WARPGROUP_WARPS)
    query_tiles = params.tiling.query_tiles
    shift = query_tiles >> 1  # the logarithm of 1, 2 or 4
    size = warp.opaque(Int32(block.config.warpgroups) >> shift)
    sharers = _Sharers(query_tile=warpgroup & (query_tiles - 1), member=warpgroup >> shift, size=size)
    begin_item = partial(_begin, block, params, epilogue, sharers)
    pipeline.walk(block, params.tiling, items, sharers.member, sharers.size, begin_item, end_item)


def _begin(
    block: ScoreBlock, params: ScoreParams, epilogue: Epilogue, sharers: _Sharers, item: WorkItem
) -> pipeline.TileVisitor:
    """Load a work item's query tile and begin its epilogue. Return the function that scores one of its key tiles."""
    config = block.config
    block = block.with_pinned_thread()
    heads = Heads.of(block)
    query_tile = block.query_tile(sharers.query_tile)
    turns = _take_turns(config, params.tiling, sharers, item) if _has_spare_tiles(config) else None
    first_row = item.first_row + (turns.query_tile if turns else sharers.query_tile) * config.query_tile_rows
    end_row = item.end_row
    thread = sharers.member * WARPGROUP_THREADS + (block.thread & (WARPGROUP_THREADS - 1))
    threads = sharers.size * WARPGROUP_THREADS
    load = QueryLoad(block, params.queries, query_tile, sharers.query_tile, first_row, end_row, thread, threads)

    weight_bits = load.start()  # first, so that the queries do not queue behind all the stages' keys
    first_key = Int32(0) if config.gathers == "marked" else heads.first_key
    visitors = []
    for which, row in enumerate(first_row + own for own in heads.rows):
        exists = row < end_row
        own_row = OwnRow(ptx.choose(exists, row, item.first_row), exists & heads.finishes, first_key, which)
        visitors.append(epilogue(own_row))
    stored_weights = load.finish(weight_bits)
    # Widened keys need the registers that the weights of a wide tile would hold.
    weights = None if config.mxfp4 and config.width == 128 else heads.load_weights(stored_weights)
    own_scales = Array(warp.pinned(block.shared.scales.at(heads.first_key).address))

    def score(state: PipelineState) -> None:
        pipeline.consumer_wait(block, state)
        for first in range(0, config.tile_keys, MMA_KEYS):
            products, scales = _multiply(block, heads, state.stage, first, query_tile)
            sums = heads.weighted_sums(products, weights or heads.load_weights(stored_weights))
            offsets = [first + key for key in heads.key_offsets]
            # Only now, since there are no registers for them while the products are held.
            scales = scales or [own_scales.at(state.stage * config.tile_keys).load(offset) for offset in offsets]
            keys = _identify_keys(block, own_scales, state, offsets)
            if first + MMA_KEYS == config.tile_keys:
                pipeline.consumer_release(block, state)
            for key, scale, per_row in zip(keys, scales, sums, strict=True):
                for visit_score, total in zip(visitors, per_row, strict=True):
                    visit_score(key.column, key.offset, _scaled(total, scale, key.exists))

    return partial(_score_in_turn, block, turns, score) if turns else score


def _multiply(
    block: ScoreBlock, heads: Heads, stage: Int32, first: int, query_tile: SwizzledTile
) -> tuple[list[Float32], list[Int32] | None]:
    """Multiply 64 of a stage's keys by a query tile. MXFP4 keys also give the scales of the lane's own."""
    config = block.config
    key_tile = block.key_tile(stage)
    if not config.mxfp4:
        return mma.multiply(config.mma, config.dtype, key_tile, first, query_tile, heads.warp, heads.lane), None
    own_first = first + heads.warp * WARP_KEYS
    keys = mxfp4.widen_keys(key_tile, block.scales_of(stage), block.shared.widening, own_first, heads.lane)
    products = mma.multiply_held(config.mma, config.dtype, keys.steps, query_tile, heads.lane)
    return products, heads.of_own_keys(keys.scales)


def _has_spare_tiles(config: ScoreConfig) -> bool:
    """Say whether row tiles are often far from full. The narrow variant of decode has just one query tile."""
    is_narrow = config.mma == "wgmma" and config.heads >= MAX_CHAIN and config.width < 128
    return config.paged and not is_narrow and not config.gathers


def _take_turns(config: ScoreConfig, tiling: Tiling, sharers: _Sharers, item: WorkItem) -> _Turns:
    """Let the warpgroups whose query tiles would be empty take the same rows as others, and some of their key tiles.

    One that is still left without rows, as the fourth is for six drafts, gets no turn.
    """
    rows = item.end_row - item.first_row
    shift = Int32(rows > config.query_tile_rows) + Int32(rows > 2 * config.query_tile_rows)  # log2 of the tiles in use
    query_tile = sharers.query_tile & ((1 << shift) - 1)
    mask = ((tiling.query_tiles >> shift) - 1) * config.tile_keys
    own = ptx.choose(query_tile * config.query_tile_rows < rows, (sharers.query_tile >> shift) * config.tile_keys, -1)
    return _Turns(query_tile, warp.uniform(mask), warp.uniform(own))


@cute.jit
def _score_in_turn(block: ScoreBlock, turns: _Turns, score: pipeline.TileVisitor, state: PipelineState) -> None:
    """Score a key tile if it is this warpgroup's turn, and else only pass it on."""
    if (state.column & turns.mask) == turns.own:
        score(state)
    else:
        pipeline.consumer_wait(block, state)
        pipeline.consumer_release(block, state)


def _identify_keys(block: ScoreBlock, own_scales: Array, state: PipelineState, offsets: list[int]) -> list[_Key]:
    """Find the column of each of this lane's keys, and whether it exists."""
    config = block.config
    stage_keys = state.stage * config.tile_keys
    scale_words = config.max_stages * config.tile_keys * config.scale_bytes // 4
    own_flags = own_scales.at(scale_words + stage_keys)  # they follow the scales
    if config.gathers == "marked":
        flags = [own_flags.load(offset) for offset in offsets]
        return [_Key(flag >> 1, 0, flag & 1 if config.paged else None) for flag in flags]
    if not config.may_lack_keys:
        return [_Key(state.column, offset, None) for offset in offsets]
    if config.uses_tma:  # both keys lie on one page
        exists = own_flags.load(0)
        return [_Key(state.column, offset, exists) for offset in offsets]
    return [_Key(state.column, offset, own_flags.load(offset)) for offset in offsets]


def _scaled(total: Float32, scale: Int32, key_exists: Int32 | None) -> Float32:
    """Multiply a sum by its key's scale, or give -inf if the key does not exist."""
    score = ptx.op("mul.rn.f32", total, scale.bitcast(Float32), result=Float32)
    return score if key_exists is None else ptx.choose(key_exists != 0, score, Float32(-math.inf))


# A query tile is brought into shared memory, and its weights into registers.
#
# A model's heads are padded to a power of two by repeating some of them, at half their weight in both places. Zeros
# would do as padding only while no key is infinite. Rows past the row tile's end are left as they are, and never
# stored.


@dataclass(frozen=True)
class QueryLoad:
    """The warpgroups that share a query tile load it together: all their threads call `start`, and then `finish`."""

    block: ScoreBlock
    queries: QueryParams
    tile: SwizzledTile
    tile_index: Int32
    first_row: Int32
    end_row: Int32
    thread: Int32  # among those warpgroups
    threads: Int32

    def start(self) -> tuple[Int32, Int32]:
        """Start the loads, and return one weight's bits, as a word and as half of one, without waiting for them."""
        self._sync()  # no warp still reads the tile of the item before
        row, head = self._source(self.thread)
        bits = fetch_weight(self.queries, row, head, (self.thread < self.block.config.width) & (row < self.end_row))
        self._fetch_vectors()
        return bits

    def finish(self, weight_bits: tuple[Int32, Int32]) -> Array:
        """Wait for the tile, and return where its weights lie."""
        config = self.block.config
        heads = Heads.of(self.block)
        weights = self.block.shared.weights.at(self.tile_index * config.width)
        weight = self._weight(*weight_bits).bitcast(Int32)
        weights.store(heads.weight_place(self.thread), weight, when=self.thread < config.width)
        ptx.do("cp.async.wait_all;")
        if config.mma == "wgmma":
            cute.arch.fence_view_async_shared()
        self._sync()
        return weights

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
            words = mma.widen(source.load_words(0, 4, when=row < self.end_row))
            self.tile.chunk(position, 2 * chunk).store_words(0, words[:4])
            self.tile.chunk(position, 2 * chunk + 1).store_words(0, words[4:])
        else:
            self.tile.chunk(position, chunk).fetch_vector(source, when=row < self.end_row)

    def _source(self, index: Int32) -> tuple[Int32, Int32]:
        """Return the row and the model's head at an index of the tile. Padding repeats the head half a row back."""
        padded = self.block.config.heads
        row = self.first_row + ptx.divide(index, padded)
        head = index & (padded - 1)
        return row, ptx.choose(head < self.queries.heads, head, head - padded // 2)

    def _weight(self, word: Int32, half: Int32) -> Float32:
        """Decode this thread's weight, and halve it if padding repeats its head."""
        weight = decode_weight(self.queries, word, half)
        half_row = self.block.config.heads // 2
        _, head = self._source(self.thread)
        repeated = (head < half_row) & (head + half_row >= self.queries.heads)
        return ptx.choose(repeated, weight * 0.5, weight)

    def _sync(self) -> None:
        cute.arch.barrier(barrier_id=NamedBarrier.QUERY_TILE.value + self.tile_index, number_of_threads=self.threads)
