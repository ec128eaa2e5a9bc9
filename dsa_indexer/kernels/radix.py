"""One radix pass over some of a pool's entries: count their digits, find the cutoff's bin, and split them by it.

Digits stay in registers from the count to the split, two to a word, as the byte offsets of their bins.
All threads of the block must call each public function.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from dsa_indexer.kernels import histogram, keys, ptx
from dsa_indexer.kernels.block import Block
from dsa_indexer.kernels.histogram import Bin
from dsa_indexer.kernels.keys import CoarseKey
from dsa_indexer.kernels.pool import Pool, fold, steps
from dsa_indexer.ops.top_k.plan import STEP

_PAIRS = STEP // 2


class Pass(NamedTuple):
    cutoff: Bin
    pairs: list[Int32]  # this thread's digits


def count(pool: Pool, digits: Callable[[Pool, int], list[Int32]], counted: Int32, rank: Int32) -> Pass:
    """Find the bin of the `rank`-th highest among the entries of the mask `counted`. Ends synchronised."""

    def visit(step: int, own: Int32, pairs: list[Int32]) -> list[Int32]:
        packed = digits(pool, step)
        _count_step(pool.block, packed, own)
        return pairs[: step * _PAIRS] + packed + pairs[(step + 1) * _PAIRS :]

    pairs = fold(pool, counted, visit, [Int32(0)] * _PAIRS * steps(pool))
    return Pass(histogram.find_bin(pool.block, rank), pairs)


def split(pool: Pool, counted: Int32, radix_pass: Pass) -> tuple[Int32, Int32]:
    """The masks of the counted entries that lie above the cutoff's bin, and in it."""

    def visit(step: int, _: Int32, masks: list[Int32]) -> list[Int32]:
        bits = _compare(radix_pass.pairs[step * _PAIRS : (step + 1) * _PAIRS], radix_pass.cutoff.index)
        return [_with_byte(mask, step, bits, byte) for byte, mask in enumerate(masks)]

    above, at_least = fold(pool, counted, visit, [Int32(0)] * 2)
    return above & counted, at_least & ~above & counted


def split_at_key(pool: Pool, key: Int32) -> tuple[Int32, Int32]:
    """The masks of the entries whose full key lies above `key`, and equals it."""

    def visit(step: int, _: Int32, masks: list[Int32]) -> list[Int32]:
        above, equal = masks
        for i, own_key in enumerate(_exact_keys(pool, step, by_column=False)):
            bit = ptx.as_int32(1 << STEP * step + i)
            above, equal = ptx.choose(own_key > key, above | bit, above), ptx.choose(own_key == key, equal | bit, equal)
        return [above, equal]

    above, equal = fold(pool, pool.present, visit, [Int32(0)] * 2)
    return above & pool.present, equal & pool.present


@dataclass(frozen=True)
class CoarseDigits:
    key: CoarseKey

    def __call__(self, pool: Pool, step: int) -> list[Int32]:
        return self.key.packed_bins(pool.scores(step), pool.block.format)


@dataclass(frozen=True)
class ExactDigits:
    """The leading bits in which some entries differ: of their full keys or, `by_column`, of their tie keys."""

    by_column: bool
    lowest: Int32
    highest: Int32

    def __call__(self, pool: Pool, step: int) -> list[Int32]:
        shift = histogram.digit_shift(self.lowest, self.highest)
        digits = [ptx.shift_right(key - self.lowest, shift) for key in _exact_keys(pool, step, self.by_column)]
        return [(ptx.op("prmt.b32", *digits[i : i + 2], 0x5410) << 2) & 0x0FFC0FFC for i in range(0, STEP, 2)]


def fit_score_digits(pool: Pool, counted: Int32) -> ExactDigits:
    """`min` skips NaN unless all are, and `max.NaN` keeps it. Both rank +0 over -0. So they agree with the full key."""
    start = [Float32(math.nan), Float32(-math.inf)]
    lowest, highest = _extremes(pool, counted, pool.scores, ["min.f32", "max.NaN.f32"], start)
    return ExactDigits(False, *pool.block.extremes(keys.full_key(lowest), keys.full_key(highest), slot=0))


def fit_column_digits(pool: Pool, counted: Int32) -> ExactDigits:
    lowest, highest = _extremes(pool, counted, pool.columns, ["min.s32", "max.s32"], [Int32(2**31 - 1), Int32(0)])
    ends = [column ^ pool.tie_flip for column in pool.block.extremes(lowest, highest, slot=1)]
    return ExactDigits(True, cutlass.min(*ends), cutlass.max(*ends))


def _extremes(pool: Pool, counted: Int32, read: Callable[[int], list], names: list[str], start: list) -> list:
    def visit(step: int, own: Int32, extremes: list) -> list:
        for i, value in enumerate(read(step)):
            wider = [ptx.op(name, old, value, result=old.dtype) for name, old in zip(names, extremes, strict=True)]
            extremes = [ptx.choose(ptx.has_bit(own, i), new, old) for new, old in zip(wider, extremes, strict=True)]
        return extremes

    return fold(pool, counted, visit, start)


def _exact_keys(pool: Pool, step: int, by_column: bool) -> list[Int32]:
    if by_column:
        return [column ^ pool.tie_flip for column in pool.columns(step)]
    return [keys.full_key(score) for score in pool.scores(step)]


@cute.jit
def _count_step(block: Block, pairs: list[Int32], counted: Int32) -> None:
    offsets = [half for pair in pairs for half in (pair & 0xFFFF, ptx.shift_right(pair, 16))]
    if counted != 0xFF:
        offsets = [histogram.offset_if(ptx.has_bit(counted, i), offsets[i]) for i in range(STEP)]
    for i in cutlass.range_constexpr(STEP):
        histogram.count(block, offsets[i])


def _compare(pairs: list[Int32], bin: Int32) -> Int32:
    """Bit i says that digit i lies above `bin`, and bit 8 + i that it lies in or above it.

    Small integers rank as the fp16 values with the same bits do, so one fp16 instruction compares a pair.
    """
    both_halves, bits = 4 * bin * 0x10001, Int32(0)
    for i, pair in enumerate(pairs):
        own_bits = 0x20001 << 2 * i
        bits |= ptx.op("set.gt.u32.f16x2", pair, both_halves) & own_bits
        bits |= ptx.op("set.ge.u32.f16x2", pair, both_halves) & ptx.as_int32(own_bits << 8)
    return bits | ptx.shift_right(bits, 16)


def _with_byte(word: Int32, place: int, source: Int32, byte: int) -> Int32:
    """`word`, with one byte of `source` put at `place`."""
    return ptx.op("prmt.b32", word, source, 0x3210 & ~(0xF << 4 * place) | 4 + byte << 4 * place)
