"""The scorers' role: multiply each key tile by a query tile, sum the heads, and hand the scores to a consumer.

With many rows, every warpgroup has a query tile of its own and visits every key tile. With fewer, as in decode,
warpgroups share a query tile and take turns at the key tiles. Either way the keys are read once for all the rows.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from cutlass import Boolean, Float32, Int32

from dsa_indexer.kernels.primitives import ptx, warp
from dsa_indexer.kernels.primitives.memory import Array
from dsa_indexer.kernels.score import mma_sync, ring, schedule, wgmma
from dsa_indexer.kernels.score.arguments import Inputs
from dsa_indexer.kernels.score.block import Block, pinned
from dsa_indexer.kernels.score.config import MMA_KEYS, WARPGROUP_THREADS, WARPGROUP_WARPS
from dsa_indexer.kernels.score.heads import Heads
from dsa_indexer.kernels.score.queries import QueryLoad
from dsa_indexer.kernels.score.ring import Turn
from dsa_indexer.kernels.score.schedule import Item, Schedule


class OwnRow(NamedTuple):
    """A row that this lane scores for the length of a work item."""

    index: Int32  # always that of a row which exists
    live: Boolean  # if false, its scores mean nothing
    first_key: Int32  # the lane's first key within any tile
    which: int  # of the lane's rows


# Takes a tile's first column, an offset and the score of column + first_key + offset, which may lie outside the window.
Consume = Callable[[Int32, int, Float32], None]
# Whole warps call it as a work item begins, for each of a lane's rows.
Consumer = Callable[[OwnRow], Consume]


class _Team(NamedTuple):
    """The warpgroups that share a query tile."""

    query_tile: Int32
    member: Int32
    size: Int32


def run(block: Block, inputs: Inputs, items: Schedule, consumer: Consumer, end_item: Callable[[], None] | None) -> None:
    warpgroup, query_tiles = ptx.divide(block.warp, WARPGROUP_WARPS), inputs.tiling.query_tiles
    shift = query_tiles >> 1  # the logarithm of 1, 2 or 4
    size = warp.opaque(Int32(block.config.warpgroups) >> shift)
    team = _Team(query_tile=warpgroup & (query_tiles - 1), member=warpgroup >> shift, size=size)
    ring.walk(
        block, inputs.tiling, items, team.member, team.size, partial(_begin, block, inputs, consumer, team), end_item
    )


def _begin(block: Block, inputs: Inputs, consumer: Consumer, team: _Team, item: Item) -> ring.Visit:
    block, config = block.with_pinned_thread(), block.config
    heads, query_tile = Heads.of(block), block.query_tile(team.query_tile)
    first_row = item.first_row + team.query_tile * config.query_tile_rows
    end_row = schedule.end_row(config, inputs.tiling, item.request, item.first_row)
    thread = team.member * WARPGROUP_THREADS + (block.thread & (WARPGROUP_THREADS - 1))
    load = QueryLoad(
        block, inputs.queries, query_tile, team.query_tile, first_row, end_row, thread, team.size * WARPGROUP_THREADS
    )

    weight_bits = load.start()  # first, so that the queries do not queue behind a ring's worth of keys
    consumers = []
    for which, row in enumerate(first_row + own for own in heads.rows):
        exists = row < end_row
        own_row = OwnRow(ptx.choose(exists, row, item.first_row), exists & heads.finishes, heads.first_key, which)
        consumers.append(consumer(own_row))
    weights = load.finish(weight_bits)
    own_info = Array(pinned(block.shared.key_info.at(heads.first_key).address), block.shared.key_info.item_bytes)
    multiply = wgmma.multiply if config.mma == "wgmma" else mma_sync.multiply

    def score(turn: Turn) -> None:
        ring.await_full(block, turn)
        for first in range(0, config.tile_keys, MMA_KEYS):
            sums = heads.weighted_sums(multiply(block, block.key_tile(turn.stage), first, query_tile), weights)
            # Only now, since there are no registers for them while the products are held.
            stage_info, offsets = own_info.at(turn.stage * config.tile_keys), [first + key for key in heads.key_offsets]
            infos = [stage_info.load_words(offset, 2 if config.paged else 1) for offset in offsets]
            if first + MMA_KEYS == config.tile_keys:
                ring.release(block, turn)
            for offset, info, per_row in zip(offsets, infos, sums, strict=True):
                for consume, total in zip(consumers, per_row, strict=True):
                    consume(turn.column, offset, _scaled(total, *info))

    return score


def _scaled(total: Float32, scale: Int32, page_exists: Int32 | None = None) -> Float32:
    score = ptx.op("mul.rn.f32", total, scale.bitcast(Float32), result=Float32)
    return score if page_exists is None else ptx.choose(page_exists != 0, score, Float32(-math.inf))
