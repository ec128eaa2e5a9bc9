"""What a radix pass counts. Each kind gives a batch's digits, two to a word, as the byte offsets of their bins."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from dsa_indexer.kernels.primitives import ptx
from dsa_indexer.kernels.select import histogram, keys
from dsa_indexer.kernels.select.context import Context
from dsa_indexer.kernels.select.keys import LAST_BIN_OFFSET, CoarseKey
from dsa_indexer.kernels.select.pool import Pool, fold
from dsa_indexer.kernels.select.sizes import BIN_BYTES

_LOW_HALVES = (0, 1, 4, 5)  # of two words, as bytes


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
        shift = histogram.digit_shift(self.lowest, self.highest)
        if self.by_column:
            exact_keys = [column ^ pool.tie_flip for column in pool.columns(batch)]
        else:
            exact_keys = [keys.full_key(score) for score in pool.scores(batch)]
        digits = [ptx.shift_right(key - self.lowest, shift) for key in exact_keys]
        pairs = [ptx.pick_bytes(digits[i], digits[i + 1], _LOW_HALVES) for i in range(0, len(digits), 2)]
        # The mask stops the wild digit of an item outside the range from spoiling its neighbour's.
        return [pair * BIN_BYTES & LAST_BIN_OFFSET * ptx.BOTH_HALVES for pair in pairs]


def fit_to_scores(context: Context, pool: Pool, mask: Int32) -> ExactDigits:
    """For the items of the threads' masks. All threads call it.

    It compares floats, which is cheaper than making keys, and agrees with them: `fmin` skips NaN unless all are,
    `fmax` with `nan` keeps it, and both rank +0 over -0.
    """

    def widen(lowest: Float32, highest: Float32, score: Float32) -> tuple[Float32, Float32]:
        return cute.arch.fmin(lowest, score), cute.arch.fmax(highest, score, nan=True)

    lowest, highest = _own_range(pool, mask, pool.scores, widen, [Float32(math.nan), Float32(-math.inf)])
    return ExactDigits(False, *context.group.extremes(keys.full_key(lowest), keys.full_key(highest), buffer=0))


def fit_to_columns(context: Context, pool: Pool, mask: Int32) -> ExactDigits:
    """As `fit_to_scores`, which it may follow without a sync."""

    def widen(lowest: Int32, highest: Int32, column: Int32) -> tuple[Int32, Int32]:
        return cutlass.min(lowest, column), cutlass.max(highest, column)

    lowest, highest = _own_range(pool, mask, pool.columns, widen, [Int32(2**31 - 1), Int32(0)])
    ends = [column ^ pool.tie_flip for column in context.group.extremes(lowest, highest, buffer=1)]
    return ExactDigits(True, cutlass.min(*ends), cutlass.max(*ends))


def _own_range(pool: Pool, mask: Int32, read: Callable[[int], list], widen: Callable, empty: list) -> list:
    """The lowest and highest of what `read` gives for this thread's items in `mask`."""

    def visit(batch: int, batch_mask: Int32, ends: list) -> list:
        for i, value in enumerate(read(batch)):
            wider = zip(widen(*ends, value), ends, strict=True)
            ends = [ptx.choose(ptx.has_bit(batch_mask, i), new, old) for new, old in wider]
        return ends

    return fold(pool, mask, visit, empty)
