"""Sorts the winners of a streamed row by column, in a time that does not depend on where they lie.

Distinct numbers are ranked by setting their bits in a bitmap and counting the bits below. A row too long for the
bitmap takes more rounds: each ranks a winner's previous rank followed by the next bits of its column.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32

from dsa_indexer.kernels import ptx
from dsa_indexer.kernels.block import Block
from dsa_indexer.kernels.row import Row

_WORDS_PER_THREAD = 8


@cute.jit
def sort_winners(block: Block, row: Row, k: Int32) -> None:
    """All threads call it, synchronised, and it ends so. It overwrites the candidates."""
    slots = [block.thread + first for first in range(0, block.config.max_k, block.threads)]
    live = [slot < k for slot in slots]
    bitmap_bits = (32 * _WORDS_PER_THREAD * block.threads).bit_length() - 1
    ranks, unread_bits, room = [Int32(0)] * len(slots), ptx.top_bit(row.length - 1) + 1, Int32(bitmap_bits)
    while unread_bits > 0:
        taken = cutlass.min(unread_bits, room)
        unread_bits -= taken
        offsets = [column - row.start for column in _load(block, slots)]
        ranks = _rank(block, _extend(ranks, offsets, unread_bits, taken), live)
        room = Int32(bitmap_bits - (block.config.max_k.bit_length() - 1))
    columns = _load(block, slots)
    block.sync()
    for i in cutlass.range_constexpr(len(slots)):
        block.shared.winners.store(ranks[i], columns[i], when=live[i])
    block.sync()


def _load(block: Block, slots: list[Int32]) -> list[Int32]:
    return [block.shared.winners.load(slot) for slot in slots]


def _extend(ranks: list[Int32], offsets: list[Int32], shift: Int32, bits: Int32) -> list[Int32]:
    return [rank << bits | (offset >> shift) & ptx.low_bits(bits) for rank, offset in zip(ranks, offsets, strict=True)]


def _rank(block: Block, numbers: list[Int32], live: list[Boolean]) -> list[Int32]:
    """How many distinct live numbers of the block lie below each of this thread's."""
    bitmap = block.shared.scores.viewed(4)
    bits_before = bitmap.at(_WORDS_PER_THREAD * block.threads)
    own_words = block.thread * _WORDS_PER_THREAD
    block.sync()
    bitmap.store_words(own_words, [0] * _WORDS_PER_THREAD)
    block.sync()
    for number, is_live in zip(numbers, live, strict=True):
        bitmap.set_bits(number >> 5, 1 << (number & 31), when=is_live)
    block.sync()
    sums = [Int32(0)]
    for word in bitmap.load_words(own_words, _WORDS_PER_THREAD):
        sums.append(sums[-1] + ptx.count_bits(word))
    before = block.sum_before(sums[-1])
    bits_before.store_words(own_words, [before + within for within in sums[:-1]])
    block.sync()
    return [
        bits_before.load(number >> 5, is_live)
        + ptx.count_bits(bitmap.load(number >> 5, is_live) & ptx.low_bits(number & 31))
        for number, is_live in zip(numbers, live, strict=True)
    ]
