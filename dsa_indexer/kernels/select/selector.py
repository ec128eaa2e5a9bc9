"""The selector's phases.

Each thread keeps two masks of its items: those that have won, and those that are undecided because they share the
cutoff's bin. A coarse radix pass decides most items. Exact passes decide more, until so few are left that they can be
ranked directly, as finalists. The winners are then listed.

All threads of the group call each public function, once the pool is filled and they have synchronised. Each ends
synchronised. The pool must hold at least k items, for a k of at least 1, and `winners` must not overlap it.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from dsa_indexer.kernels.primitives import ptx, warp
from dsa_indexer.kernels.primitives.group import Group
from dsa_indexer.kernels.primitives.memory import Array
from dsa_indexer.kernels.primitives.warp import LANES
from dsa_indexer.kernels.select import keys, radix
from dsa_indexer.kernels.select.context import Context
from dsa_indexer.kernels.select.keys import CoarseKey
from dsa_indexer.kernels.select.pool import Candidates, Pool, fold
from dsa_indexer.kernels.select.radix import CoarseDigits, ExactDigits
from dsa_indexer.kernels.select.sizes import CANDIDATE_BYTES, ITEMS_PER_BATCH, MAX_FINALISTS, MAX_ITEMS_PER_THREAD

_ITEM_BITS = MAX_ITEMS_PER_THREAD.bit_length() - 1  # a finalist's owner is its thread, then these bits for its item
_RIVALS_IN_FLIGHT = 2  # loads that a lane starts before it waits for one

assert MAX_FINALISTS % LANES == 0, (
    "`_rank_finalists` reads finalists and rivals up to a multiple of 32, and ignores the excess"
)

_TOLERATED_CONFLICTS = 8  # up to so many lanes on one bank cost less than the detour around them


class Cutoff(NamedTuple):
    """The lowest winner."""

    tie_key: Int32
    key: Int32


class Plateau(NamedTuple):
    """A full `key` that, if `likely`, many items have, so it is tried first. At least k must lie at or above it."""

    likely: Boolean
    key: Int32


class _Progress(NamedTuple):
    won: Int32  # a mask of this thread's items
    undecided: Int32  # likewise
    wanted: Int32  # how many of the group's undecided items win
    size: Int32  # how many there are, or more, which forces another pass


def select(context: Context, pool: Pool, coarse_key: CoarseKey, k: Int32, winners: Array) -> None:
    """Put the k highest items into `winners`, in the pool's order and in a form that `_list_winners` describes."""
    won = finish(context, pool, coarse_pass(context, pool, coarse_key, k))
    _list_winners(context.group, pool, won, winners)


@cute.jit
def select_candidates(
    context: Context, pool: Candidates, k: Int32, winners: Array, plateau: Plateau | None = None
) -> None:
    """Select as `select` does, with a coarse key that is fitted to the list itself."""
    _reset_finalists(context)
    progress = _Progress(Int32(0), Int32(0), Int32(0), Int32(0))
    if cutlass.const_expr(plateau is not None):
        progress = _try_plateau(context, pool, k, plateau, progress)
    if progress.wanted > 0:  # the cutoff lies on the plateau, so only the columns are left to decide
        progress = _exact_pass(context, pool, progress, radix.fit_to_columns(context, pool, progress.undecided))
    else:
        coarse_digits = CoarseDigits(CoarseKey.fit(pool.probe(), context.group.lane), context.has_sm90_instructions)
        progress = _split(pool, Int32(0), pool.present, radix.count(context, pool, coarse_digits, pool.present, k))
    _list_winners(context.group, pool, _refine(context, pool, progress), winners)


@cute.jit
def keep_best(context: Context, pool: Candidates, k: Int32, scratch: Array) -> None:
    """Make room in a list by moving its k highest items to its first positions, through k candidates of `scratch`."""
    group = context.group
    best = scratch.viewed(CANDIDATE_BYTES)
    select_candidates(context, pool, k, best)
    for position in cutlass.range(group.thread, k, group.threads, unroll=1):
        score, column = best.load_words(position, 2)
        pool.put(position, [pool.format.encode_at_least(score.bitcast(Float32)), column])
    group.sync()


def coarse_pass(context: Context, pool: Pool, coarse_key: CoarseKey, rank: Int32) -> radix.Pass:
    """Run the first half of a selection, for a caller to whom the cutoff's coarse bin may be enough."""
    _reset_finalists(context)
    return radix.count(context, pool, CoarseDigits(coarse_key, context.has_sm90_instructions), pool.present, rank)


def finish(context: Context, pool: Pool, coarse: radix.Pass) -> Int32:
    """Complete a selection after `coarse_pass`, and return this thread's mask of winners."""
    return _refine(context, pool, _split(pool, Int32(0), pool.present, coarse))


def cutoff(context: Context) -> Cutoff:
    """Read the cutoff of the selection that has just ended."""
    return Cutoff(*context.cutoff.load_words(0, 2))


@cute.jit
def _try_plateau(context: Context, pool: Candidates, k: Int32, plateau: Plateau, progress: _Progress) -> _Progress:
    """Split the items at a likely plateau. Some of its ties are then `wanted` if fewer than k items lie above it."""
    if plateau.likely:
        above, equal = radix.split_at_key(pool, plateau.key)
        progress = _Progress(above, equal, k - context.group.sum(ptx.popcount(above)), pool.count)
    return progress


@cute.jit
def _refine(context: Context, pool: Pool, progress: _Progress) -> Int32:
    """Decide the undecided items by their scores or, once those are all equal, by their columns. Return the winners."""
    while progress.size > context.finalist_capacity:
        by_score = radix.fit_to_scores(context, pool, progress.undecided)
        if by_score.lowest != by_score.highest:
            progress = _exact_pass(context, pool, progress, by_score)
        elif cutlass.const_expr(pool.in_column_order):
            progress = _break_ties_by_scan(context, pool, progress, by_score.lowest)
        else:
            progress = _exact_pass(context, pool, progress, radix.fit_to_columns(context, pool, progress.undecided))
    return progress.won | _rank_finalists(context, pool, progress.undecided, progress.size, progress.wanted)


def _exact_pass(context: Context, pool: Pool, progress: _Progress, exact_digits: ExactDigits) -> _Progress:
    """Decide some of the undecided items by one radix pass over `exact_digits`."""
    counted = radix.count(context, pool, exact_digits, progress.undecided, progress.wanted)
    return _split(pool, progress.won, progress.undecided, counted)


def _split(pool: Pool, won: Int32, mask: Int32, counted: radix.Pass) -> _Progress:
    """Add the items above the cutoff's bin to those that have `won`, and leave the bin's own undecided."""
    above, undecided = radix.split(pool, mask, counted)
    return _Progress(won | above, undecided, counted.bin.wanted, counted.bin.size)


@cute.jit
def _break_ties_by_scan(context: Context, pool: Pool, progress: _Progress, key: Int32) -> _Progress:
    """Decide all the undecided items, which are equal and in column order, by a scan that finds the cutoff."""
    ties = progress.undecided
    first_wins = pool.tie_flip != 0
    own_count = ptx.popcount(ties)
    ties_before_cutoff = ptx.choose(first_wins, progress.wanted - 1, progress.size - progress.wanted)
    own_before_cutoff = ties_before_cutoff - context.group.exclusive_scan(own_count)
    won = ptx.choose((own_before_cutoff >= 0) == first_wins, ties, 0)  # all of a thread's ties lie on one side,
    if (own_before_cutoff >= 0) & (own_before_cutoff < own_count):  # but for the thread that has the cutoff
        index = ptx.nth_bit(ties, own_before_cutoff)
        won = ties & ptx.choose(first_wins, ptx.low_bits(index + 1), ~ptx.low_bits(index))
        context.cutoff.store_words(0, [pool.item(index)[1] ^ pool.tie_flip, key])
    return _Progress(progress.won | won, Int32(0), Int32(0), Int32(0))


# The last few undecided items, the finalists, are ranked by comparing all pairs.


def _reset_finalists(context: Context) -> None:
    """Empty the finalists. All threads call it as a selection starts, and must sync before `_rank_finalists`."""
    context.finalist_count.store(0, 0, when=context.group.thread == 0)
    context.won_finals.store(context.group.thread, 0)


@cute.jit
def _rank_finalists(context: Context, pool: Pool, mask: Int32, size: Int32, wanted: Int32) -> Int32:
    """Return this thread's mask of the `wanted` highest among the `size` items of the threads' masks.

    It leaves the last winner in `context.cutoff`. All threads call it; it ends synchronised.
    """
    group = context.group
    while mask != 0:
        position = context.finalist_count.fetch_increment()
        index = ptx.top_bit(mask)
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
    """Mark each finalist that fewer than `wanted` others beat.

    The group takes 32 finalists at a time. Each gets a few neighbouring lanes, which share out its rivals.
    """
    group = context.group
    lanes_per_finalist = group.threads // LANES
    first_rival = group.lane & (lanes_per_finalist - 1)
    same_finalist = ptx.low_bits(Int32(lanes_per_finalist)) << (group.lane & -lanes_per_finalist)  # a mask of lanes
    for warp_first in cutlass.range(group.warp * (LANES // lanes_per_finalist), size, LANES, unroll=1):
        position = warp_first + ptx.divide(group.lane, lanes_per_finalist)
        tie_key, key = context.finalists.load_words(position, 2)
        owner = context.finalist_owners.load(position)
        beaten_by = Int32(0)
        for rivals_done in cutlass.range(0, size, _RIVALS_IN_FLIGHT * lanes_per_finalist, unroll=1):
            for i in cutlass.range_constexpr(_RIVALS_IN_FLIGHT):
                rival = rivals_done + first_rival + i * lanes_per_finalist
                higher = (context.finalists.load(rival) > keys.join(key, tie_key)) & (rival < size)
                beaten_by += ptx.popcount(warp.ballot(higher) & same_finalist)
        if (first_rival == 0) & (position < size) & (beaten_by < wanted):
            context.won_finals.set_bits(owner >> _ITEM_BITS, 1 << (owner & (MAX_ITEMS_PER_THREAD - 1)))
            context.cutoff.store_words(0, [tie_key, key], when=beaten_by == wanted - 1)


# The threads' masks of winners become a dense list in shared memory.


def _list_winners(group: Group, pool: Pool, won: Int32, winners: Array) -> None:
    """List the winners by thread and then by item. All threads call it; it ends synchronised.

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
    """List a plateau's winners without bank conflicts, and return the winners that are left to list.

    If many lanes win exactly their first two or more batches, their lists start 16, 24 or 32 words apart, and each
    store would meet bank conflicts. Their columns are consecutive, so each lane can store them in an order of its own.
    """
    count = ptx.popcount(won)
    whole = won == ptx.low_bits(cutlass.max(count & -ITEMS_PER_BATCH, 2 * ITEMS_PER_BATCH))
    if whole & (ptx.popcount(warp.ballot(whole)) > _TOLERATED_CONFLICTS):
        first_column = pool.columns(0)[0]
        order = (group.lane >> 1) & (ITEMS_PER_BATCH - 1)
        for first in cutlass.range(0, count, ITEMS_PER_BATCH, unroll=1):
            for i in cutlass.range_constexpr(ITEMS_PER_BATCH):
                own.at(i ^ order).store(first, first_column + (i ^ order) + first)
        won = Int32(0)
    return won
