"""Turns the threads' masks of winners into a dense list in shared memory."""

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from dsa_indexer.kernels.primitives import ptx, warp
from dsa_indexer.kernels.primitives.group import Group
from dsa_indexer.kernels.primitives.memory import Array
from dsa_indexer.kernels.select.pool import Pool, fold
from dsa_indexer.kernels.select.sizes import CANDIDATE_BYTES, ITEMS_PER_BATCH

_TOLERATED_CONFLICTS = 8  # up to so many lanes on one bank cost less than the detour around them


def list_winners(group: Group, pool: Pool, won: Int32, winners: Array) -> None:
    """In the order of the threads, then of their items. All threads call it; it ends synchronised.

    Items of 4 bytes take a column. Items of 8 take the bits of an fp32 score and then its column, as candidates do.
    """
    assert winners.item_bytes in (4, CANDIDATE_BYTES), "a winner is a column, or a score and a column"
    with_scores = winners.item_bytes == CANDIDATE_BYTES

    def visit(batch: int, batch_mask: Int32, address: Int32) -> Int32:
        fields: list[list[Int32 | Float32]] = [pool.scores(batch)] if with_scores else []
        for i, words in enumerate(zip(*fields, pool.columns(batch), strict=True)):
            bit = ptx.op("and.b32", batch_mask, 1 << i)  # as `&`, it costs two more instructions (DSL 4.8, 4.9)
            Array(address).store_words(0, list(words), when=bit != 0)
            # The bit is shifted to the size of an item and added. A conditional add would overwrite the register of
            # the store's address, and so wait for the store.
            shift = winners.item_bytes.bit_length() - 1 - i
            address += bit << shift if shift >= 0 else ptx.shift_right(bit, -shift)
        return address

    own = winners.at(group.exclusive_scan(ptx.popcount(won)))
    if pool.in_column_order and not with_scores:
        won = _list_whole_batches(group, pool, won, own)
    fold(pool, won, visit, own.address)
    group.sync()


@cute.jit
def _list_whole_batches(group: Group, pool: Pool, won: Int32, own: Array) -> Int32:
    """A detour for plateaus, which returns the winners that are left to list.

    If many lanes win exactly their first two or more batches, their lists start 16, 24 or 32 words apart, and each
    store would meet bank conflicts. Their columns are consecutive, so each lane can store them in an order of its own.
    """
    count = ptx.popcount(won)
    whole = won == ptx.low_bits(cutlass.max(count & -ITEMS_PER_BATCH, 2 * ITEMS_PER_BATCH))
    if whole & (ptx.popcount(warp.ballot(whole)) > _TOLERATED_CONFLICTS):
        first_column, order = pool.columns(0)[0], (group.lane >> 1) & (ITEMS_PER_BATCH - 1)
        for first in cutlass.range(0, count, ITEMS_PER_BATCH, unroll=1):
            for i in cutlass.range_constexpr(ITEMS_PER_BATCH):
                own.at(i ^ order).store(first, first_column + (i ^ order) + first)
        won = Int32(0)
    return won
