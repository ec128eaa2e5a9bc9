"""One radix pass over some of a pool's items: count their digits, find the cutoff's bin, and split them by it."""

from collections.abc import Callable
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from dsa_indexer.kernels.primitives import ptx
from dsa_indexer.kernels.select import histogram, keys
from dsa_indexer.kernels.select.context import Context
from dsa_indexer.kernels.select.histogram import Bin
from dsa_indexer.kernels.select.pool import WHOLE_BATCH, Pool, fold
from dsa_indexer.kernels.select.sizes import BIN_BYTES, ITEMS_PER_BATCH

assert ITEMS_PER_BATCH == 8, "`split` moves a batch's bits into a mask as one byte"
_PAIRS_PER_BATCH = ITEMS_PER_BATCH // 2


class Pass(NamedTuple):
    bin: Bin  # the cutoff's
    pairs: list[Int32]  # this thread's digits, which stay in registers from the count to the split


def count(context: Context, pool: Pool, digits: Callable[[Pool, int], list[Int32]], mask: Int32, rank: Int32) -> Pass:
    """Find the bin of the `rank`-th highest item of the threads' masks. All threads call it; it ends synchronised."""

    def visit(batch: int, batch_mask: Int32, pairs: list[Int32]) -> list[Int32]:
        batch_pairs = digits(pool, batch)
        _count_batch(context, batch_pairs, batch_mask)
        return pairs[: batch * _PAIRS_PER_BATCH] + batch_pairs + pairs[(batch + 1) * _PAIRS_PER_BATCH :]

    pairs = fold(pool, mask, visit, [Int32(0)] * _PAIRS_PER_BATCH * pool.batches)
    return Pass(histogram.find_bin(context, rank), pairs)


def split(pool: Pool, mask: Int32, counted: Pass) -> tuple[Int32, Int32]:
    """The items of the `mask` that was counted which lie above the cutoff's bin, and those in it."""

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
    """The masks of the items whose full key lies above `key`, and equals it."""

    def visit(batch: int, _: Int32, masks: list[Int32]) -> list[Int32]:
        above, equal = masks
        for i, own_key in enumerate([keys.full_key(score) for score in pool.scores(batch)]):
            bit = ptx.as_int32(1 << ITEMS_PER_BATCH * batch + i)
            above, equal = ptx.choose(own_key > key, above | bit, above), ptx.choose(own_key == key, equal | bit, equal)
        return [above, equal]

    above, equal = fold(pool, pool.present, visit, [Int32(0)] * 2)
    return above & pool.present, equal & pool.present


@cute.jit
def _count_batch(context: Context, pairs: list[Int32], batch_mask: Int32) -> None:
    offsets = [half for pair in pairs for half in (pair & 0xFFFF, ptx.shift_right(pair, 16))]
    if batch_mask != WHOLE_BATCH:
        offsets = [histogram.offset_if(ptx.has_bit(batch_mask, i), offsets[i]) for i in range(ITEMS_PER_BATCH)]
    for i in cutlass.range_constexpr(ITEMS_PER_BATCH):
        histogram.increment(context, offsets[i])


def _compare_batch(pairs: list[Int32], bin: Int32) -> Int32:
    """Bit i says that digit i lies above `bin`, and bit 8 + i that it lies in or above it.

    Small integers rank as the fp16 values with the same bits do, so one fp16 instruction compares a pair. It fills
    each half of its result with ones or zeros. One bit of each is kept, and the halves are then ORed together.
    """
    bin_offsets, outcomes = BIN_BYTES * bin * ptx.BOTH_HALVES, Int32(0)
    for i, pair in enumerate(pairs):
        kept = 1 << 2 * i | 1 << 16 + 2 * i + 1  # for digit 2i in the low half, and 2i + 1 in the high one
        outcomes |= ptx.op("set.gt.u32.f16x2", pair, bin_offsets) & kept
        outcomes |= ptx.op("set.ge.u32.f16x2", pair, bin_offsets) & ptx.as_int32(kept << 8)
    return outcomes | ptx.shift_right(outcomes, 16)
