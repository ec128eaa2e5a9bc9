"""One radix pass over some of a pool's items: count their digits, find the cutoff's bin, and split them by it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from dsa_indexer.kernels.primitives import ptx
from dsa_indexer.kernels.select import keys
from dsa_indexer.kernels.select.context import Context
from dsa_indexer.kernels.select.keys import LAST_BIN_OFFSET, CoarseKey
from dsa_indexer.kernels.select.pool import WHOLE_BATCH, Pool, fold
from dsa_indexer.kernels.select.sizes import BIN_BYTES, BINS, ITEMS_PER_BATCH

_DIGIT_BITS = BINS.bit_length() - 1

_LOW_HALVES = (0, 1, 4, 5)  # of two words, as bytes

assert ITEMS_PER_BATCH == 8, "`split` moves a batch's bits into a mask as one byte"
_PAIRS_PER_BATCH = ITEMS_PER_BATCH // 2


# The group's histogram, which is all zeros between uses, and the search for the bin of a given rank.


class Bin(NamedTuple):
    """The bin that holds the cutoff: `wanted` of its `size` scores are winners."""

    index: Int32
    wanted: Int32
    size: Int32


def clear_histogram(context: Context) -> None:
    """Zero this thread's bins."""
    context.histogram.at(_first_own_bin(context)).store_words(0, [0] * (BINS // context.group.threads))


def _digit_shift(lowest: Int32, highest: Int32) -> Int32:
    """Return the least shift of `key - lowest` that fits every key of the range into the histogram."""
    return cutlass.max(ptx.top_bit(highest - lowest) - (_DIGIT_BITS - 1), 0)


@cute.jit
def _find_bin(context: Context, rank: Int32) -> Bin:
    """Find the bin of the `rank`-th highest of the scores counted, which must exist, and clear the histogram.

    All threads call it. It starts and ends with a sync.
    """
    group = context.group
    group.sync()
    sizes = context.histogram.at(_first_own_bin(context)).load_words(0, BINS // group.threads)
    clear_histogram(context)
    total = sum(sizes[1:], sizes[0])
    wanted = rank - group.exclusive_scan(total)
    if (wanted > 0) & (wanted <= total):
        context.found_bin.store_words(0, [*_walk_down(sizes, _first_own_bin(context), wanted), 0])
    group.sync()
    return Bin(*context.found_bin.load_words(0, 4)[:3])


def _first_own_bin(context: Context) -> Int32:
    """Return this thread's lowest bin. Thread 0 owns the highest, so that a scan counts the higher scores."""
    group = context.group
    return (group.threads - 1 - group.thread) * (BINS // group.threads)


def _walk_down(sizes: list[Int32], first_bin: Int32, wanted: Int32) -> Bin:
    """Walk from a thread's highest bin to the one that holds its `wanted`-th score, without a branch."""
    index = first_bin + len(sizes) - 1
    size = sizes[-1]
    for next_size in reversed(sizes[:-1]):
        lies_lower = wanted > size
        index -= Int32(lies_lower)
        wanted = ptx.choose(lies_lower, wanted - size, wanted)
        size = ptx.choose(lies_lower, next_size, size)
    return Bin(index, wanted, size)


# What a pass counts. Each kind gives a batch's digits, two to a word, as the byte offsets of their bins.


@dataclass(frozen=True)
class CoarseDigits:
    key: CoarseKey
    has_sm90_instructions: bool

    def __call__(self, pool: Pool, batch: int) -> list[Int32]:
        return self.key.bin_offsets(pool.scores(batch), self.has_sm90_instructions)


@dataclass(frozen=True)
class ExactDigits:
    """The leading bits in which some items differ: of their full keys or, `by_column`, of their tie keys."""

    by_column: bool
    lowest: Int32
    highest: Int32

    def __call__(self, pool: Pool, batch: int) -> list[Int32]:
        shift = _digit_shift(self.lowest, self.highest)
        if self.by_column:
            exact_keys = [column ^ pool.tie_flip for column in pool.columns(batch)]
        else:
            exact_keys = [keys.full_key(score) for score in pool.scores(batch)]
        digits = [ptx.shift_right(key - self.lowest, shift) for key in exact_keys]
        pairs = [ptx.pick_bytes(digits[i], digits[i + 1], _LOW_HALVES) for i in range(0, len(digits), 2)]
        # The mask stops the wild digit of an item outside the range from spoiling its neighbour's.
        return [(pair * BIN_BYTES) & (LAST_BIN_OFFSET * ptx.BOTH_HALVES) for pair in pairs]


def fit_to_scores(context: Context, pool: Pool, mask: Int32) -> ExactDigits:
    """Choose digits that span the full keys of the items in the threads' masks. All threads call it.

    It compares floats, which is cheaper than making keys, and agrees with them: `fmin` skips NaN unless all are,
    `fmax` with `nan` keeps it, and both rank +0 over -0.
    """

    def widen(lowest: Float32, highest: Float32, score: Float32) -> tuple[Float32, Float32]:
        return cute.arch.fmin(lowest, score), cute.arch.fmax(highest, score, nan=True)

    lowest, highest = _own_range(pool, mask, pool.scores, widen, [Float32(math.nan), Float32(-math.inf)])
    return ExactDigits(False, *context.group.extremes(keys.full_key(lowest), keys.full_key(highest), buffer=0))


def fit_to_columns(context: Context, pool: Pool, mask: Int32) -> ExactDigits:
    """Choose digits that span the tie keys of the items in the threads' masks.

    All threads call it. It may follow `fit_to_scores` without a sync.
    """

    def widen(lowest: Int32, highest: Int32, column: Int32) -> tuple[Int32, Int32]:
        return cutlass.min(lowest, column), cutlass.max(highest, column)

    lowest, highest = _own_range(pool, mask, pool.columns, widen, [Int32(2**31 - 1), Int32(0)])
    ends = [column ^ pool.tie_flip for column in context.group.extremes(lowest, highest, buffer=1)]
    return ExactDigits(True, cutlass.min(*ends), cutlass.max(*ends))


def _own_range(pool: Pool, mask: Int32, read: Callable[[int], list], widen: Callable, empty: list) -> list:
    """Find the lowest and highest of what `read` gives for this thread's items in `mask`."""

    def visit(batch: int, batch_mask: Int32, ends: list) -> list:
        for i, value in enumerate(read(batch)):
            wider = zip(widen(*ends, value), ends, strict=True)
            ends = [ptx.choose(ptx.has_bit(batch_mask, i), new, old) for new, old in wider]
        return ends

    return fold(pool, mask, visit, empty)


# The pass itself.


class Pass(NamedTuple):
    """What `count` found, for `split` to use."""

    bin: Bin  # the cutoff's
    pairs: list[Int32]  # this thread's digits, which stay in registers from the count to the split


def count(context: Context, pool: Pool, digits: Callable[[Pool, int], list[Int32]], mask: Int32, rank: Int32) -> Pass:
    """Find the bin of the `rank`-th highest item of the threads' masks. All threads call it; it ends synchronised."""

    def visit(batch: int, batch_mask: Int32, pairs: list[Int32]) -> list[Int32]:
        batch_pairs = digits(pool, batch)
        _count_batch(context, batch_pairs, batch_mask)
        return pairs[: batch * _PAIRS_PER_BATCH] + batch_pairs + pairs[(batch + 1) * _PAIRS_PER_BATCH :]

    pairs = fold(pool, mask, visit, [Int32(0)] * _PAIRS_PER_BATCH * pool.batches)
    return Pass(_find_bin(context, rank), pairs)


def split(pool: Pool, mask: Int32, counted: Pass) -> tuple[Int32, Int32]:
    """Return two masks of the items that were counted: those above the cutoff's bin, and those in it."""

    def visit(batch: int, _: Int32, masks: list[Int32]) -> list[Int32]:
        pairs = counted.pairs[batch * _PAIRS_PER_BATCH : (batch + 1) * _PAIRS_PER_BATCH]
        outcomes = _compare_batch(pairs, counted.bin.index)
        # Byte 0 of the outcomes becomes this batch's byte of the first mask, and byte 1 that of the second.
        return [
            ptx.pick_bytes(old, outcomes, [4 + which if byte == batch else byte for byte in range(4)])
            for which, old in enumerate(masks)
        ]

    above, at_least = fold(pool, mask, visit, [Int32(0)] * 2)
    return above & mask, at_least & ~above & mask


def split_at_key(pool: Pool, key: Int32) -> tuple[Int32, Int32]:
    """Return two masks of the items: those whose full key lies above `key`, and those whose key equals it."""

    def visit(batch: int, _: Int32, masks: list[Int32]) -> list[Int32]:
        above, equal = masks
        for i, own_key in enumerate([keys.full_key(score) for score in pool.scores(batch)]):
            bit = ptx.as_int32(1 << (ITEMS_PER_BATCH * batch + i))
            above = ptx.choose(own_key > key, above | bit, above)
            equal = ptx.choose(own_key == key, equal | bit, equal)
        return [above, equal]

    above, equal = fold(pool, pool.present, visit, [Int32(0)] * 2)
    return above & pool.present, equal & pool.present


@cute.jit
def _count_batch(context: Context, pairs: list[Int32], batch_mask: Int32) -> None:
    """Add the digits of a batch's items in `batch_mask` to the histogram."""
    offsets = [half for pair in pairs for half in (pair & 0xFFFF, ptx.shift_right(pair, 16))]
    if batch_mask != WHOLE_BATCH:
        # A predicated atomic would cost a branch, so what is not counted goes to a word past the bins.
        offsets = [ptx.choose(ptx.has_bit(batch_mask, i), offsets[i], BINS * BIN_BYTES) for i in range(ITEMS_PER_BATCH)]
    histogram_bytes = context.histogram.viewed(1)
    for i in cutlass.range_constexpr(ITEMS_PER_BATCH):
        histogram_bytes.increment(offsets[i])


def _compare_batch(pairs: list[Int32], bin: Int32) -> Int32:
    """Compare a batch's digits with `bin`. Bit i says that digit i lies above it, and bit 8 + i in or above it.

    Small integers rank as the fp16 values with the same bits do, so one fp16 instruction compares a pair. It fills
    each half of its result with ones or zeros. One bit of each is kept, and the halves are then ORed together.
    """
    bin_offsets = BIN_BYTES * bin * ptx.BOTH_HALVES
    outcomes = Int32(0)
    for i, pair in enumerate(pairs):
        kept = (1 << (2 * i)) | (1 << (16 + 2 * i + 1))  # for digit 2i in the low half, and 2i + 1 in the high one
        outcomes |= ptx.op("set.gt.u32.f16x2", pair, bin_offsets) & kept
        outcomes |= ptx.op("set.ge.u32.f16x2", pair, bin_offsets) & ptx.as_int32(kept << 8)
    return outcomes | ptx.shift_right(outcomes, 16)
