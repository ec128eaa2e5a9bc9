"""The exact selector, in which every path ends: which entries of a pool are its `rank` highest?

The answer is kept as marks, 16 bits for each unit of 8 entries. The low byte marks the entries known to win. The
high byte marks those and the undecided ones, which share the cutoff's bin. Each radix pass decides more of them,
until so few are left that they can be ranked directly. A unit's marks belong to one thread until then.

All threads of the block must call each public function.
"""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from dsa_indexer.kernels import keys, ptx, warp
from dsa_indexer.kernels.histogram import DIGIT_BITS, Bin, find_bin
from dsa_indexer.kernels.keys import CoarseKey
from dsa_indexer.kernels.pools import Pool
from dsa_indexer.kernels.warp import LANES
from dsa_indexer.plan import UNIT

_INT32_MIN = -(2**31)
_JUDGES = 4  # lanes that share the ranking of one finalist


def select(pool: Pool, k: Int32) -> None:
    """Put the columns of the k highest entries into `shared.winners`, in the pool's order. Ends synchronised."""
    settle(pool, *count_coarse(pool, k))
    _list_winners(pool)


@cute.jit
def count_coarse(pool: Pool, rank: Int32) -> tuple[CoarseKey, Bin]:
    """The coarse radix pass. Ends synchronised."""
    block = pool.block
    probed = pool.first + ptx.divide((pool.last - pool.first) * block.lane, LANES)
    key = CoarseKey.fit(block.format.decode_one(pool.entry(probed)[0]))
    for unit in cutlass.range(block.thread, pool.units, block.threads, unroll=1):
        _count(pool, key.bin_offsets(pool.scores(unit)), pool.present(unit))
    block.shared.finalist_count.store(0, 0, when=block.thread == 0)
    return key, find_bin(block, rank)


@cute.jit
def settle(pool: Pool, key: CoarseKey, cutoff: Bin) -> None:
    """Mark exactly the winners, and put the last one's tie key and full key in `shared.cutoff`. Ends synchronised."""
    block = pool.block
    for unit in cutlass.range(block.thread, pool.units, block.threads, unroll=1):
        _mark(pool, unit, key.compare(pool.scores(unit), cutoff.index) & (pool.present(unit) * 0x101), cutoff)
    while cutoff.size > block.config.finalist_capacity:
        cutoff = _refine(pool, cutoff.wanted)
    block.sync()
    _rank_finalists(pool, cutoff)
    block.sync()


@dataclass(frozen=True)
class _Digit:
    """The leading bits in which the undecided entries differ: of their full keys or, once those agree, tie keys."""

    by_column: cutlass.Boolean
    lowest: Int32
    shift: Int32

    def of_unit(self, pool: Pool, unit: Int32) -> list[Int32]:
        chosen = [ptx.choose(self.by_column, tie, key) for key, tie in _exact_keys(pool, unit)]
        return [ptx.shift_right(key - self.lowest, self.shift) for key in chosen]


@cute.jit
def _refine(pool: Pool, wanted: Int32) -> Bin:
    """One radix pass over the undecided entries. It always splits them, since no two are equal."""
    block, digit = pool.block, _fit_digit(pool)
    for unit in cutlass.range(block.thread, pool.units, block.threads, unroll=1):
        undecided = _undecided(block.shared.marks.load(unit))
        if undecided != 0:
            _count(pool, [4 * value for value in digit.of_unit(pool, unit)], undecided)
    cutoff = find_bin(block, wanted)
    for unit in cutlass.range(block.thread, pool.units, block.threads, unroll=1):
        marks = block.shared.marks.load(unit)
        if _undecided(marks) != 0:
            news = _compare(digit.of_unit(pool, unit), cutoff.index) & (_undecided(marks) * 0x101)
            _mark(pool, unit, (marks & 0xFF) * 0x101 | news, cutoff)
    return cutoff


@cute.jit
def _fit_digit(pool: Pool) -> _Digit:
    block = pool.block
    extremes = [Int32(_INT32_MIN)] * 4  # a minimum is kept as the maximum of the complements
    for unit in cutlass.range(block.thread, pool.units, block.threads, unroll=1):
        undecided = _undecided(block.shared.marks.load(unit))
        if undecided != 0:
            extremes = _widen(extremes, _exact_keys(pool, unit), undecided)
    top_key, low_key, top_tie, low_tie = block.maxima(extremes)
    by_column = top_key == ~low_key
    lowest, highest = ~ptx.choose(by_column, low_tie, low_key), ptx.choose(by_column, top_tie, top_key)
    return _Digit(by_column, lowest, cutlass.max(ptx.top_bit(highest - lowest) + 1 - DIGIT_BITS, 0))


def _widen(extremes: list[Int32], entries: list[tuple[Int32, Int32]], counted: Int32) -> list[Int32]:
    for i, (key, tie) in enumerate(entries):
        wider = [cutlass.max(*pair) for pair in zip(extremes, (key, ~key, tie, ~tie), strict=True)]
        extremes = [ptx.choose(ptx.has_bit(counted, i), *pair) for pair in zip(wider, extremes, strict=True)]
    return extremes


def _exact_keys(pool: Pool, unit: Int32) -> list[tuple[Int32, Int32]]:
    entries = zip(pool.scores(unit), pool.columns(unit), strict=True)
    return [(keys.full_key(score), column ^ pool.tie_flip) for score, column in entries]


def _count(pool: Pool, bin_offsets: list[Int32], counted: Int32) -> None:
    for i, offset in enumerate(bin_offsets):
        pool.block.shared.histogram.viewed(1).increment(offset, when=ptx.has_bit(counted, i))


def _compare(digits: list[Int32], cutoff: Int32) -> Int32:
    marks = Int32(0)
    for i, digit in enumerate(digits):
        marks |= ptx.choose(digit > cutoff, 0x101 << i, ptx.choose(digit == cutoff, 0x100 << i, 0))
    return marks


def _undecided(marks: Int32) -> Int32:
    return (marks >> 8) & ~marks


@cute.jit
def _mark(pool: Pool, unit: Int32, marks: Int32, cutoff: Bin) -> None:
    """Store a unit's marks. If this pass is the last, its undecided entries become finalists."""
    block, shared = pool.block, pool.block.shared
    shared.marks.store(unit, marks)
    undecided = ptx.choose(cutoff.size <= block.config.finalist_capacity, _undecided(marks), 0)
    while undecided != 0:
        bit = ptx.top_bit(undecided)
        bits, column = pool.entry(unit * UNIT + bit)
        slot = shared.finalist_count.fetch_add(1)
        shared.finalists.store_words(slot, [column ^ pool.tie_flip, keys.full_key(block.format.decode_one(bits))])
        shared.finalist_positions.store(slot, unit * UNIT + bit)
        undecided ^= 1 << bit


@cute.jit
def _rank_finalists(pool: Pool, cutoff: Bin) -> None:
    block, shared = pool.block, pool.block.shared
    judge, per_warp = block.lane & (_JUDGES - 1), LANES // _JUDGES
    for first in cutlass.range(block.warp * per_warp, cutoff.size, block.warps * per_warp, unroll=1):
        slot = first + ptx.divide(block.lane, _JUDGES)
        (tie, key), position = shared.finalists.load_words(slot, 2), shared.finalist_positions.load(slot)
        beaten_by = Int32(0)
        for batch in cutlass.range(0, cutoff.size, LANES, unroll=1):
            for step in cutlass.range_constexpr(0, LANES, _JUDGES):
                rival = batch + step + judge
                beaten_by += Int32((rival < cutoff.size) & (shared.finalists.load(rival) > keys.join(key, tie)))
        beaten_by += warp.read_partner(beaten_by, 1)
        beaten_by += warp.read_partner(beaten_by, 2)
        if (judge == 0) & (slot < cutoff.size) & (beaten_by < cutoff.wanted):
            # A word holds the marks of two units.
            shared.marks.viewed(4).set_bits(position >> 4, 1 << ((position & 7) + 2 * (position & 8)))
            shared.cutoff.store_words(0, [tie, key], when=beaten_by == cutoff.wanted - 1)


@cute.jit
def _list_winners(pool: Pool) -> None:
    """Each thread takes a stretch of units, so that one prefix sum keeps the pool's order."""
    block, marks = pool.block, pool.block.shared.marks
    stretch = ptx.divide(pool.units + block.threads - 1, block.threads)
    first = block.thread * stretch
    last = cutlass.min(first + stretch, pool.units)
    count = Int32(0)
    for unit in cutlass.range(first, last, unroll=1):
        count += ptx.count_bits(marks.load(unit) & 0xFF)
    offset = 4 * block.sum_before(count)
    for unit in cutlass.range(first, last, unroll=1):
        won, columns = marks.load(unit), pool.columns(unit)
        for i in cutlass.range_constexpr(UNIT):
            block.shared.winners.viewed(1).at(offset).viewed(4).store(0, columns[i], when=ptx.has_bit(won, i))
            offset = ptx.choose(ptx.has_bit(won, i), offset + 4, offset)
    block.sync()
