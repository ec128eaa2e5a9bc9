"""The exact selector, in which every path ends: which entries of a pool are its `rank` highest?

Each thread keeps two masks of its entries: those that have won, and those that are undecided because they share
the cutoff's bin. Every radix pass decides more of them, until so few are left that they can be ranked directly.

All threads of the block must call each public function, and each ends synchronised.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from dsa_indexer.kernels import keys, ptx, radix, warp
from dsa_indexer.kernels.block import Block
from dsa_indexer.kernels.candidates import Candidates
from dsa_indexer.kernels.keys import CoarseKey
from dsa_indexer.kernels.memory import Array
from dsa_indexer.kernels.pool import Pool, fold
from dsa_indexer.kernels.threshold import Threshold
from dsa_indexer.kernels.warp import LANES
from dsa_indexer.ops.top_k.plan import STEP


class _Standing(NamedTuple):
    won: Int32
    undecided: Int32
    wanted: Int32  # how many of the block's undecided entries win
    size: Int32  # how many there are


def select(pool: Pool, key: CoarseKey, k: Int32) -> None:
    """Put the columns of the k highest entries into `shared.winners`, in the pool's order."""
    _list_winners(pool, settle(pool, count_coarse(pool, key, k)))


@cute.jit
def select_candidates(pool: Candidates, threshold: Threshold, k: Int32) -> None:
    """As `select`. If the threshold cut through a plateau, that probably holds the cutoff, so it is tried first."""
    block = pool.block
    _reset(block)
    standing = _Standing(Int32(0), Int32(0), Int32(0), Int32(0))
    if threshold.tie_vector != pool.tie_flip:
        above, equal = radix.split_at_key(pool, threshold.key)
        standing = _Standing(above, equal, k - block.sum(ptx.count_bits(above)), pool.count)
    if standing.wanted > 0:
        standing = _narrow(pool, standing, radix.fit_column_digits(pool, standing.undecided))
    else:
        digits = radix.CoarseDigits(CoarseKey.fit(pool.probe(), block.lane))
        standing = _after(pool, radix.count(pool, digits, pool.present, k), Int32(0), pool.present)
    _list_winners(pool, _decide(pool, standing))


def count_coarse(pool: Pool, key: CoarseKey, rank: Int32) -> radix.Pass:
    _reset(pool.block)
    return radix.count(pool, radix.CoarseDigits(key), pool.present, rank)


def settle(pool: Pool, coarse: radix.Pass) -> Int32:
    """This thread's mask of winners. The last winner's tie key and full key are left in `shared.cutoff`."""
    return _decide(pool, _after(pool, coarse, Int32(0), pool.present))


def _reset(block: Block) -> None:
    block.shared.finalist_count.store(0, 0, when=block.thread == 0)
    block.shared.late_winners.store(block.thread, 0)


@cute.jit
def _decide(pool: Pool, standing: _Standing) -> Int32:
    while standing.size > pool.block.config.finalist_capacity:
        standing = _refine(pool, standing)
    _enter_finalists(pool, standing.undecided)
    _rank_finalists(pool, standing)
    return standing.won | pool.block.shared.late_winners.load(pool.block.thread)


def _after(pool: Pool, radix_pass: radix.Pass, won: Int32, counted: Int32) -> _Standing:
    above, undecided = radix.split(pool, counted, radix_pass)
    return _Standing(won | above, undecided, radix_pass.cutoff.wanted, radix_pass.cutoff.size)


@cute.jit
def _refine(pool: Pool, standing: _Standing) -> _Standing:
    """Split the undecided entries by their scores or, if those are all equal, by their columns."""
    digits = radix.fit_score_digits(pool, standing.undecided)
    if digits.lowest != digits.highest:
        standing = _narrow(pool, standing, digits)
    elif cutlass.const_expr(pool.in_column_order):
        standing = _break_ties_in_order(pool, standing, digits.lowest)
    else:
        standing = _narrow(pool, standing, radix.fit_column_digits(pool, standing.undecided))
    return standing


def _narrow(pool: Pool, standing: _Standing, digits: radix.ExactDigits) -> _Standing:
    radix_pass = radix.count(pool, digits, standing.undecided, standing.wanted)
    return _after(pool, radix_pass, standing.won, standing.undecided)


@cute.jit
def _break_ties_in_order(pool: Pool, standing: _Standing, key: Int32) -> _Standing:
    """A prefix sum finds the last tie that wins, which leaves nothing undecided."""
    ties, first_wins = standing.undecided, pool.tie_flip != 0
    own = ptx.count_bits(ties)
    last_winner = ptx.choose(first_wins, standing.wanted - 1, standing.size - standing.wanted)
    own_before_it = last_winner - pool.block.sum_before(own)
    winners = ptx.choose((own_before_it >= 0) == first_wins, ties, 0)
    if (own_before_it >= 0) & (own_before_it < own):
        bit = ptx.nth_bit(ties, own_before_it)
        winners = ties & ptx.choose(first_wins, ptx.low_bits(bit + 1), ~ptx.low_bits(bit))
        pool.block.shared.cutoff.store_words(0, [pool.entry(bit)[1] ^ pool.tie_flip, key])
    return _Standing(standing.won | winners, Int32(0), Int32(0), Int32(0))


@cute.jit
def _enter_finalists(pool: Pool, undecided: Int32) -> None:
    block, shared = pool.block, pool.block.shared
    while undecided != 0:
        slot, bit = shared.finalist_count.fetch_increment(), ptx.top_bit(undecided)
        score, column = pool.entry(bit)
        shared.finalists.store_words(slot, [column ^ pool.tie_flip, keys.full_key(score)])
        shared.finalist_owners.store(slot, block.thread * 32 + bit)
        undecided ^= 1 << bit
    block.sync()


@cute.jit
def _rank_finalists(pool: Pool, standing: _Standing) -> None:
    """Compare all pairs, and tell the owners of the winners through `shared.late_winners`."""
    block, shared = pool.block, pool.block.shared
    judges = block.warps  # lanes that share one finalist's rivals, so that the block takes 32 finalists at a time
    judge, panel = block.lane & (judges - 1), ptx.low_bits(Int32(judges)) << (block.lane & -judges)
    for first in cutlass.range(block.warp * (LANES // judges), standing.size, LANES, unroll=1):
        slot = first + ptx.divide(block.lane, judges)
        (tie, key), owner = shared.finalists.load_words(slot, 2), shared.finalist_owners.load(slot)
        beaten_by = Int32(0)
        for batch in cutlass.range(0, standing.size, 2 * judges, unroll=1):
            for step in cutlass.range_constexpr(0, 2 * judges, judges):
                rival = batch + judge + step
                higher = (shared.finalists.load(rival) > keys.join(key, tie)) & (rival < standing.size)
                beaten_by += ptx.count_bits(warp.ballot(higher) & panel)
        if (judge == 0) & (slot < standing.size) & (beaten_by < standing.wanted):
            shared.late_winners.set_bits(owner >> 5, 1 << (owner & 31))
            shared.cutoff.store_words(0, [tie, key], when=beaten_by == standing.wanted - 1)
    block.sync()


def _list_winners(pool: Pool, won: Int32) -> None:
    def visit(step: int, own: Int32, address: Int32) -> Int32:
        for i, column in enumerate(pool.columns(step)):
            address = _append_if_bit(address, column, own, i)
        return address

    winners = pool.block.shared.winners.at(pool.block.sum_before(ptx.count_bits(won)))
    fold(pool, _list_unbroken(pool, won, winners) if pool.in_column_order else won, visit, winners.address)
    pool.block.sync()


@cute.jit
def _list_unbroken(pool: Pool, won: Int32, winners: Array) -> Int32:
    """Lanes that win whole steps in a row would all store to the same banks, so each takes its own order.

    Returns the winners that are left to list.
    """
    count = ptx.count_bits(won)
    unbroken = won == ptx.low_bits(cutlass.max(count & -STEP, 2 * STEP))
    if unbroken & (ptx.count_bits(warp.ballot(unbroken)) > STEP):
        first_column, order = pool.columns(0)[0], (pool.block.lane >> 1) & (STEP - 1)
        for first in cutlass.range(0, count, STEP, unroll=1):
            for i in cutlass.range_constexpr(STEP):
                winners.at(i ^ order).store(first, first_column + (i ^ order) + first)
        won = Int32(0)
    return won


def _append_if_bit(address: Int32, word: Int32, mask: Int32, bit: int) -> Int32:
    """The next address is computed, not selected: overwriting a store's register would wait for the store."""
    masked = ptx.op("and.b32", mask, 1 << bit)
    Array(address).store(0, word, when=masked != 0)
    return address + (ptx.shift_right(masked, bit - 2) if bit > 2 else masked << 2 - bit)
