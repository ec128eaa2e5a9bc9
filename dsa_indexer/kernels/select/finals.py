"""The last few undecided items, the finalists, are ranked by comparing all pairs."""

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from dsa_indexer.kernels.primitives import ptx, warp
from dsa_indexer.kernels.primitives.warp import LANES
from dsa_indexer.kernels.select import keys
from dsa_indexer.kernels.select.context import Context
from dsa_indexer.kernels.select.pool import Pool
from dsa_indexer.kernels.select.sizes import MAX_FINALISTS, MAX_ITEMS_PER_THREAD

_ITEM_BITS = MAX_ITEMS_PER_THREAD.bit_length() - 1  # a finalist's owner is its thread, then these bits for its item
_RIVALS_IN_FLIGHT = 2  # loads that a lane starts before it waits for one

assert MAX_FINALISTS % LANES == 0, "`decide` reads finalists and rivals up to a multiple of 32, and ignores the excess"


def reset(context: Context) -> None:
    """All threads call it at the start of a selection. A sync must come between this and `decide`."""
    context.finalist_count.store(0, 0, when=context.group.thread == 0)
    context.won_finals.store(context.group.thread, 0)


@cute.jit
def decide(context: Context, pool: Pool, mask: Int32, size: Int32, wanted: Int32) -> Int32:
    """This thread's mask of the `wanted` highest among the `size` items of the threads' masks.

    It leaves the last winner in `context.cutoff`. All threads call it; it ends synchronised.
    """
    group = context.group
    while mask != 0:
        position, index = context.finalist_count.fetch_increment(), ptx.top_bit(mask)
        score, column = pool.item(index)
        context.finalists.store_words(position, [column ^ pool.tie_flip, keys.full_key(score)])
        context.finalist_owners.store(position, (group.thread << _ITEM_BITS) + index)
        mask ^= 1 << index
    group.sync()
    _compare_all_pairs(context, size, wanted)
    group.sync()
    return context.won_finals.load(group.thread)


@cute.jit
def _compare_all_pairs(context: Context, size: Int32, wanted: Int32) -> None:
    """The group takes 32 finalists at a time. Each gets a few neighbouring lanes, which share out its rivals."""
    group = context.group
    lanes_per_finalist = group.threads // LANES
    first_rival = group.lane & (lanes_per_finalist - 1)
    same_finalist = ptx.low_bits(Int32(lanes_per_finalist)) << (group.lane & -lanes_per_finalist)  # a mask of lanes
    for warp_first in cutlass.range(group.warp * (LANES // lanes_per_finalist), size, LANES, unroll=1):
        position = warp_first + ptx.divide(group.lane, lanes_per_finalist)
        (tie_key, key), owner = context.finalists.load_words(position, 2), context.finalist_owners.load(position)
        beaten_by = Int32(0)
        for rivals_done in cutlass.range(0, size, _RIVALS_IN_FLIGHT * lanes_per_finalist, unroll=1):
            for i in cutlass.range_constexpr(_RIVALS_IN_FLIGHT):
                rival = rivals_done + first_rival + i * lanes_per_finalist
                higher = (context.finalists.load(rival) > keys.join(key, tie_key)) & (rival < size)
                beaten_by += ptx.popcount(warp.ballot(higher) & same_finalist)
        if (first_rival == 0) & (position < size) & (beaten_by < wanted):
            context.won_finals.set_bits(owner >> _ITEM_BITS, 1 << (owner & (MAX_ITEMS_PER_THREAD - 1)))
            context.cutoff.store_words(0, [tie_key, key], when=beaten_by == wanted - 1)
