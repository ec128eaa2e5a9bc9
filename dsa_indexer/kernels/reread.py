"""When guessing has failed: radix passes over the row itself, each with a longer key prefix, until what passes fits.

If the whole key is not enough, further passes count the ties by tile. One tile more than k always fits.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32

from dsa_indexer.kernels import histogram, keys, ptx
from dsa_indexer.kernels.block import Block
from dsa_indexer.kernels.row import LANE_VECTORS, TILE_VECTORS, Stream, Tile
from dsa_indexer.kernels.threshold import Threshold


class _Range(NamedTuple):
    """The cutoff lies in `[low, high]`, where `wanted` scores win. In all, `passing` scores reach `low`."""

    low: Int32
    high: Int32
    wanted: Int32
    passing: Int32


def find_threshold(stream: Stream, k: Int32, room: Int32) -> Threshold:
    """One that from k to `room` of the body's scores pass. All threads of the team call it; it ends synchronised."""
    block, flip = stream.block, stream.row.tie_flip
    every_key = _Range(Int32(keys.LOWEST_KEY), Int32(keys.NAN_KEY), k, room + 1)
    by_key = _narrow(stream, partial(_count_keys, block), every_key, k, room)
    first_tile, last_tile = _tile_key(Int32(0), flip), _tile_key(stream.row.vectors - 1, flip)
    every_tile = _Range(cutlass.min(first_tile, last_tile), cutlass.max(first_tile, last_tile), *by_key[2:])
    by_tile = _narrow(stream, partial(_count_ties, block, by_key.low, flip), every_tile, k, room)
    return Threshold(by_key.low, (by_tile.low * TILE_VECTORS ^ flip) & -TILE_VECTORS)


@cute.jit
def _narrow(stream: Stream, count: Callable[[_Range, Tile], None], within: _Range, k: Int32, room: Int32) -> _Range:
    while (within.passing > room) & (within.low < within.high):
        stream.open()
        stream.drain(partial(count, within))
        if cutlass.const_expr(stream.block.config.clustered):
            histogram.merge_across_cluster(stream.block)
        cutoff, shift = histogram.find_bin(stream.block, within.wanted), histogram.digit_shift(*within[:2])
        low = within.low + (cutoff.index << shift)
        high = low + Int32(cutlass.min(cutlass.Uint32(within.high - low), cutlass.Uint32(ptx.low_bits(shift))))
        within = _Range(low, high, cutoff.wanted, k - cutoff.wanted + cutoff.size)
    return within


def _count_keys(block: Block, within: _Range, tile: Tile) -> None:
    for step in range(LANE_VECTORS):
        for score in block.format.decode(tile.words(step)):
            _count(block, within, keys.full_key(score), tile.holds(step))


def _count_ties(block: Block, key: Int32, flip: Int32, within: _Range, tile: Tile) -> None:
    for step in range(LANE_VECTORS):
        for score in block.format.decode(tile.words(step)):
            _count(block, within, _tile_key(tile.first_vector, flip), tile.holds(step) & (keys.full_key(score) == key))


def _count(block: Block, within: _Range, key: Int32, counted: Boolean) -> None:
    inside = counted & (cutlass.Uint32(key - within.low) <= cutlass.Uint32(within.high - within.low))
    digit = ptx.shift_right(key - within.low, histogram.digit_shift(within.low, within.high))
    histogram.count(block, histogram.offset_if(inside, 4 * digit))


def _tile_key(vector: Int32, flip: Int32) -> Int32:
    """Ranks tiles as the tie key ranks columns."""
    return ptx.divide(vector ^ flip, TILE_VECTORS)
