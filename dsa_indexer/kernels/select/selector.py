"""The selector's phases.

Each thread keeps two masks of its items: those that have won, and those that are undecided because they share the
cutoff's bin. A coarse radix pass decides most items. Exact passes decide more, until so few are left that they can be
ranked directly (finals.py). The winners are then listed (listing.py).

All threads of the group call each public function, once the pool is filled and they have synchronised. Each ends
synchronised. The pool must hold at least k items, for a k of at least 1, and `winners` must not overlap it.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from dsa_indexer.kernels.primitives import ptx
from dsa_indexer.kernels.primitives.memory import Array
from dsa_indexer.kernels.select import digits, finals, radix
from dsa_indexer.kernels.select.candidates import Candidates
from dsa_indexer.kernels.select.context import Context
from dsa_indexer.kernels.select.digits import CoarseDigits, ExactDigits
from dsa_indexer.kernels.select.keys import CoarseKey
from dsa_indexer.kernels.select.listing import list_winners
from dsa_indexer.kernels.select.pool import Pool
from dsa_indexer.kernels.select.sizes import CANDIDATE_BYTES


class Cutoff(NamedTuple):
    """The lowest winner."""

    tie_key: Int32
    key: Int32


class Plateau(NamedTuple):
    """If `likely`, many items have the full `key`, so it is tried first. At least k must lie at or above it."""

    likely: Boolean
    key: Int32


class _Progress(NamedTuple):
    won: Int32  # a mask of this thread's items
    undecided: Int32  # likewise
    wanted: Int32  # how many of the group's undecided items win
    size: Int32  # how many there are, or more, which forces another pass


def select(context: Context, pool: Pool, coarse_key: CoarseKey, k: Int32, winners: Array) -> None:
    """Put the k highest items into `winners`, in the pool's order: columns, or scores with columns (listing.py)."""
    won = finish(context, pool, coarse_pass(context, pool, coarse_key, k))
    list_winners(context.group, pool, won, winners)


@cute.jit
def select_candidates(
    context: Context, pool: Candidates, k: Int32, winners: Array, plateau: Plateau | None = None
) -> None:
    """As `select`, with a coarse key that is fitted to the list itself."""
    finals.reset(context)
    progress = _Progress(Int32(0), Int32(0), Int32(0), Int32(0))
    if cutlass.const_expr(plateau is not None):
        progress = _try_plateau(context, pool, k, plateau, progress)
    if progress.wanted > 0:  # the cutoff lies on the plateau, so only the columns are left to decide
        progress = _exact_pass(context, pool, progress, digits.fit_to_columns(context, pool, progress.undecided))
    else:
        coarse_digits = CoarseDigits(CoarseKey.fit(pool.probe(), context.group.lane), context.has_sm90_instructions)
        progress = _split(pool, Int32(0), pool.present, radix.count(context, pool, coarse_digits, pool.present, k))
    list_winners(context.group, pool, _refine(context, pool, progress), winners)


@cute.jit
def keep_best(context: Context, pool: Candidates, k: Int32, scratch: Array) -> None:
    """Makes room in a list: its k highest items move to its first positions, through k candidates of `scratch`."""
    group, best = context.group, scratch.viewed(CANDIDATE_BYTES)
    select_candidates(context, pool, k, best)
    for position in cutlass.range(group.thread, k, group.threads, unroll=1):
        score, column = best.load_words(position, 2)
        pool.put(position, [pool.format.encode_at_least(score.bitcast(Float32)), column])
    group.sync()


def coarse_pass(context: Context, pool: Pool, coarse_key: CoarseKey, rank: Int32) -> radix.Pass:
    """The first half of a selection, for a caller to whom the cutoff's coarse bin may be enough."""
    finals.reset(context)
    return radix.count(context, pool, CoarseDigits(coarse_key, context.has_sm90_instructions), pool.present, rank)


def finish(context: Context, pool: Pool, coarse: radix.Pass) -> Int32:
    """The second half, which gives this thread's mask of winners."""
    return _refine(context, pool, _split(pool, Int32(0), pool.present, coarse))


def cutoff(context: Context) -> Cutoff:
    """That of the selection which has just ended."""
    return Cutoff(*context.cutoff.load_words(0, 2))


@cute.jit
def _try_plateau(context: Context, pool: Candidates, k: Int32, plateau: Plateau, progress: _Progress) -> _Progress:
    """Some ties are `wanted` if fewer than k items lie above the plateau."""
    if plateau.likely:
        above, equal = radix.split_at_key(pool, plateau.key)
        progress = _Progress(above, equal, k - context.group.sum(ptx.popcount(above)), pool.count)
    return progress


@cute.jit
def _refine(context: Context, pool: Pool, progress: _Progress) -> Int32:
    """Split the undecided items by their scores or, once those are all equal, by their columns. Gives the winners."""
    while progress.size > context.finalist_capacity:
        by_score = digits.fit_to_scores(context, pool, progress.undecided)
        if by_score.lowest != by_score.highest:
            progress = _exact_pass(context, pool, progress, by_score)
        elif cutlass.const_expr(pool.in_column_order):
            progress = _break_ties_by_scan(context, pool, progress, by_score.lowest)
        else:
            progress = _exact_pass(context, pool, progress, digits.fit_to_columns(context, pool, progress.undecided))
    return progress.won | finals.decide(context, pool, progress.undecided, progress.size, progress.wanted)


def _exact_pass(context: Context, pool: Pool, progress: _Progress, exact_digits: ExactDigits) -> _Progress:
    counted = radix.count(context, pool, exact_digits, progress.undecided, progress.wanted)
    return _split(pool, progress.won, progress.undecided, counted)


def _split(pool: Pool, won: Int32, mask: Int32, counted: radix.Pass) -> _Progress:
    above, undecided = radix.split(pool, mask, counted)
    return _Progress(won | above, undecided, counted.bin.wanted, counted.bin.size)


@cute.jit
def _break_ties_by_scan(context: Context, pool: Pool, progress: _Progress, key: Int32) -> _Progress:
    """The undecided items are equal and in column order, so a scan finds the cutoff, and none stays undecided."""
    ties, first_wins = progress.undecided, pool.tie_flip != 0
    own_count = ptx.popcount(ties)
    ties_before_cutoff = ptx.choose(first_wins, progress.wanted - 1, progress.size - progress.wanted)
    own_before_cutoff = ties_before_cutoff - context.group.exclusive_scan(own_count)
    won = ptx.choose((own_before_cutoff >= 0) == first_wins, ties, 0)  # all of a thread's ties lie on one side,
    if (own_before_cutoff >= 0) & (own_before_cutoff < own_count):  # but for the thread that has the cutoff
        index = ptx.nth_bit(ties, own_before_cutoff)
        won = ties & ptx.choose(first_wins, ptx.low_bits(index + 1), ~ptx.low_bits(index))
        context.cutoff.store_words(0, [pool.item(index)[1] ^ pool.tie_flip, key])
    return _Progress(progress.won | won, Int32(0), Int32(0), Int32(0))
