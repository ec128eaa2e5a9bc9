"""Turns MXFP4 keys into FP8 ones on their way from a stage to the tensor cores, in the math warps' registers.

A key has an exponent for each *group* of 32 items, and a group is what one instruction multiplies. With `top` the
largest exponent, an item becomes its value times `2^(6 - (top - exponent))`, and the key's scale is `2^(top - 133)`.
Both come from a table in shared memory, which has for each byte:

    | the FP8 bytes of the eight negative codes, so far below the top | the scale of a key with that top | four ones |
"""

from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, Uint32

from dsa_indexer.kernels.primitives import ptx
from dsa_indexer.kernels.primitives.memory import Array
from dsa_indexer.kernels.score.config import MX_ENTRIES, MX_ENTRY_BYTES, MX_HEADROOM, MX_MAGNITUDES, QUAD
from dsa_indexer.kernels.score.tiles import SwizzledTile

_ONES = 0x01010101
_NAN_EXPONENT = 255
_E4M3_BIAS = 7
_E4M3_LEAST_EXPONENT = -9  # of its subnormals
_E4M3_LEAST_NORMAL = 8  # as a byte
_E4M3_SIGN = 0x80
_LOST = 31  # so far below the top, every code rounds to zero
_GROUP_BYTES = 16
_KEY_GAP = 8  # from a lane's first key to its second


class WidenedKeys(NamedTuple):
    """A lane's part of a warp's 16 keys."""

    steps: list[list[Int32]]  # for each group, the four words that an instruction takes as its left operand
    scales: list[Int32]  # of the lane's two keys


def fill_table(table: Array, thread: Int32) -> None:
    """Write one entry for each of the block's first threads. The block must sync before it widens."""
    entry = [*negatives_below(thread), scale_bits(thread), _ONES]
    table.viewed(MX_ENTRY_BYTES).store_words(thread, entry, when=thread < MX_ENTRIES)


def negatives_below(distance: Int32) -> list[Int32]:
    """Return two words with the FP8 bytes of the codes 8 to 15, in a group whose exponent is so far below the top."""
    exponent = MX_HEADROOM - cutlass.min(distance, _LOST)
    codes = [Int32(0), *(_e4m3(magnitude, exponent) for magnitude in MX_MAGNITUDES[1:])]
    signs = Int32(ptx.as_int32(_E4M3_SIGN * _ONES))
    return [sum((code << (8 * i) for i, code in enumerate(codes[first : first + 4])), signs) for first in (0, 4)]


def widen_keys(tile: SwizzledTile, exponents: Array, table: Array, first: Int32, lane: Int32) -> WidenedKeys:
    """Widen the 16 keys from `first` on. `exponents` has an item for each of the tile's keys."""
    groups = tile.row_bytes // _GROUP_BYTES
    key = first + ptx.divide(lane, QUAD)
    # Of each half of a group, the lanes of a quad take four items in turn. Those are two bytes.
    own = tile.chunk(key, 0).viewed(2).at(lane & (QUAD - 1))
    halves = []
    scales = []
    for gap in 0, _KEY_GAP:
        words = exponents.at(key).load_words(gap, exponents.item_bytes // 4)
        top = _largest_byte(words, groups)
        scale, ones = _entry(table, top, 0).load_words(2, 2)  # ptxas would move a constant to a register at each use
        scales.append(scale)
        for group in range(groups):
            negatives = _entry(table, top - words[group // 4], group % 4).load_words(0, 2)
            codes = tile.later_chunk(own, group).viewed(1).at(gap * tile.row_bytes).viewed(2)
            halves.append([widen_four(codes.load(half * QUAD), negatives, ones) for half in range(2)])
    pairs = zip(halves[:groups], halves[groups:], strict=True)
    return WidenedKeys([[one[0], other[0], one[1], other[1]] for one, other in pairs], scales)


def _largest_byte(words: list[Int32], count: int) -> Int32:
    """Return a word that is filled with the largest of the first `count` bytes."""
    on_top = [Uint32(words[i // 4] << (24 - 8 * (i % 4))) for i in range(count)]
    largest = Int32(cutlass.max(*on_top))
    return ptx.pick_bytes(largest, largest, (3, 3, 3, 3))


def _entry(table: Array, word: Int32, byte: int) -> Array:
    """Locate the entry for one byte of a word. A dot product extracts, scales and adds it in one instruction."""
    return Array(ptx.op("dp4a.u32.u32", word, MX_ENTRY_BYTES << (8 * byte), table.address))


def widen_four(codes: Int32, negatives: list[Int32], ones: Int32 | int = _ONES) -> Int32:
    """Turn four codes into a word of FP8.

    A code's low three bits pick a byte as they stand. With its sign bit set, `prmt` gives that byte's sign instead,
    which turns a table of ones into a 1 for each positive code.
    """
    negated = ptx.op("prmt.b32", *negatives, codes & 0x7777)
    is_positive = ptx.op("prmt.b32", ones, ones, codes)
    return negated - is_positive * _E4M3_SIGN


def _e4m3(magnitude: float, exponent: Int32) -> Int32:
    """Round a magnitude times a power of two to FP8, for which SM80 has no instruction."""
    bits = Float32(magnitude).bitcast(Int32) + (exponent << 23)
    normal = (bits >> 20) - ((127 - _E4M3_BIAS) << 3)
    subnormal = ptx.op("cvt.rni.s32.f32", bits.bitcast(Float32) * 2.0**-_E4M3_LEAST_EXPONENT)
    return ptx.choose(normal >= _E4M3_LEAST_NORMAL, normal, subnormal)


def scale_bits(top: Int32) -> Int32:
    """Return the fp32 bits of a key's scale, which may be subnormal or NaN."""
    biased = top - MX_HEADROOM
    finite = ptx.choose(biased > 0, biased << 23, ptx.shift_right(Int32(1 << 22), -biased))
    return ptx.choose(top == _NAN_EXPONENT, 2**31 - 1, finite)
