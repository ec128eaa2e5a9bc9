"""When guessing has failed: radix passes over the row itself, each with a longer key prefix, until what passes fits.

If the whole key is not enough, further passes count the ties by tile. One tile more than k always fits.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Uint32

from dsa_indexer.kernels.primitives import ptx
from dsa_indexer.kernels.select import histogram, keys
from dsa_indexer.kernels.select.sizes import BIN_BYTES
from dsa_indexer.kernels.top_k import team
from dsa_indexer.kernels.top_k.block import Block
from dsa_indexer.kernels.top_k.stream import TILE_VECTORS, VECTORS_PER_LANE, Stream, Tile
from dsa_indexer.kernels.top_k.threshold import Threshold


class _Range(NamedTuple):
    """The cutoff's key lies in `[low, high]`, where `wanted` scores win. In all, `passed` scores reach `low`."""

    low: Int32
    high: Int32
    wanted: Int32
    passed: Int32


def find_threshold(stream: Stream, k: Int32, capacity: Int32) -> Threshold:
    """One that from k to `capacity` of the body's scores pass. All threads of the team call it, and end in sync."""
    block, tie_flip = stream.block, stream.row.tie_flip
    every_key = _Range(Int32(keys.LOWEST_KEY), Int32(keys.NAN_KEY), k, capacity + 1)
    by_key = _narrow(stream, partial(_count_keys, block), every_key, k, capacity)
    ends = _tile_key(Int32(0), tie_flip), _tile_key(stream.row.vectors - 1, tie_flip)
    every_tile = _Range(cutlass.min(*ends), cutlass.max(*ends), by_key.wanted, by_key.passed)
    by_tile = _narrow(stream, partial(_count_ties, block, by_key.low, tie_flip), every_tile, k, capacity)
    return Threshold(by_key.low, tie_vector=(by_tile.low * TILE_VECTORS ^ tie_flip) & -TILE_VECTORS)


@cute.jit
def _narrow(stream: Stream, count: Callable[[_Range, Tile], None], within: _Range, k: Int32, capacity: Int32) -> _Range:
    """Each pass shrinks the range to one of its bins."""
    while (within.passed > capacity) & (within.low < within.high):
        stream.open()
        stream.drain(partial(count, within))
        team.merge_histograms(stream.block)
        bin = histogram.find_bin(stream.block.selector, within.wanted)
        shift = histogram.digit_shift(within.low, within.high)
        low = within.low + (bin.index << shift)
        high = low + Int32(cutlass.min(Uint32(within.high - low), Uint32(ptx.low_bits(shift))))
        within = _Range(low, high, bin.wanted, k - bin.wanted + bin.size)
    return within


def _count_keys(block: Block, within: _Range, tile: Tile) -> None:
    for i in range(VECTORS_PER_LANE):
        for score in block.format.decode(tile.words(i)):
            _count(block, within, keys.full_key(score), tile.has_vector(i))


def _count_ties(block: Block, key: Int32, tie_flip: Int32, within: _Range, tile: Tile) -> None:
    tile_key = _tile_key(tile.first_vector, tie_flip)
    for i in range(VECTORS_PER_LANE):
        for score in block.format.decode(tile.words(i)):
            _count(block, within, tile_key, tile.has_vector(i) & (keys.full_key(score) == key))


def _count(block: Block, within: _Range, key: Int32, counted: Boolean) -> None:
    inside = counted & (Uint32(key - within.low) <= Uint32(within.high - within.low))
    digit = ptx.shift_right(key - within.low, histogram.digit_shift(within.low, within.high))
    histogram.increment(block.selector, histogram.offset_if(inside, BIN_BYTES * digit))


def _tile_key(vector: Int32, tie_flip: Int32) -> Int32:
    """Ranks tiles as the tie key ranks columns."""
    return ptx.divide(vector ^ tie_flip, TILE_VECTORS)
