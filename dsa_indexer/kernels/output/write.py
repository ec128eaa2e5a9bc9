"""The output stage of every path: padding, masked winners, offsets, paging, values and counts.

It knows a kernel by its `Winners` alone. A thread always takes the same slots, so `list_window` needs no sync after it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64, Uint32, Uint64

from dsa_indexer.kernels.output.params import SLOTS_PER_VECTOR, OutputParams, Paging
from dsa_indexer.kernels.primitives import ptx, tables
from dsa_indexer.kernels.primitives.formats import Format
from dsa_indexer.kernels.primitives.group import Group
from dsa_indexer.kernels.primitives.memory import Array

_PAGES_PER_PREFETCH = 16  # 64 bytes of an int32 table
_INT32_MAX = 2**31 - 1


@dataclass(frozen=True)
class Winners:
    """A row's winners in shared memory, as any kernel hands them to the output stage.

    Each thread of `group` takes a vector of four slots at a time, and always the same ones.
    """

    group: Group
    columns: Array  # `max_k` of them, where -1 is padding
    max_k: int
    format: Format
    read_score: Callable[[Int32, Int32], Int32]  # its bits, from a slot and its column. For column -1 it reads nothing.

    def score(self, slot: Int32, column: Int32) -> Int32:
        return ptx.choose(column >= 0, self.read_score(slot, column), self.format.negative_infinity)


@cute.jit
def _drop_masked(winners: Winners, k: Int32, values: Array) -> Int32:
    """Close the gaps that the winners of -inf leave, keeping the order of the rest, and give their number.

    A score is known by its old slot, so the `values` are written here, unless their address is 0. All threads call it,
    with the group's scan free, and it ends synchronised.
    """
    group = winners.group
    wanted = values.address != 0
    kept = Int32(0)
    for first in cutlass.range(0, k, group.threads * SLOTS_PER_VECTOR, unroll=1):
        kept += _move_up(winners, first + group.thread * SLOTS_PER_VECTOR, k, kept, values, wanted)
        group.sync()
    for slot in cutlass.range(kept + group.thread, k, group.threads, unroll=1):
        winners.columns.store(slot, -1)
        values.store(slot, winners.format.negative_infinity, when=wanted)
    group.sync()
    return kept


def _move_up(winners: Winners, slot: Int32, k: Int32, kept: Int32, values: Array, wanted: Boolean) -> Int32:
    """Move each thread's vector of winners up to follow the `kept` ones, and count how many of them all stay.

    Winners move to lower slots only, and the scan's barrier lies between the group's loads and its stores.
    """
    loaded = winners.columns.load_words(slot, SLOTS_PER_VECTOR, when=slot < k)
    columns = [ptx.choose(k - slot > i, column, -1) for i, column in enumerate(loaded)]
    scores = [winners.score(slot + i, column) for i, column in enumerate(columns)]
    stays = [score != winners.format.negative_infinity for score in scores]
    new_slot = kept + winners.group.exclusive_scan(sum(map(Int32, stays), Int32(0)))
    for column, score, stay in zip(columns, scores, stays, strict=True):
        winners.columns.store(new_slot, column, when=stay)
        values.store(new_slot, score, when=stay & wanted)
        new_slot += Int32(stay)
    return winners.group.last_total()


class Window(Protocol):
    """A row's number and its columns."""

    @property
    def index(self) -> Int32: ...
    @property
    def start(self) -> Int32: ...
    @property
    def length(self) -> Int32: ...


@cute.jit
def list_window(winners: Winners, row: Window, k: Int32) -> None:
    """Make every column of a window of at most k a winner, without reading a score. All threads call it."""
    group = winners.group
    for slot in cutlass.range(group.thread * SLOTS_PER_VECTOR, k, group.threads * SLOTS_PER_VECTOR, unroll=1):
        columns = [ptx.choose(row.length - slot > i, row.start + slot + i, -1) for i in range(SLOTS_PER_VECTOR)]
        winners.columns.store_words(slot, columns)


@cute.jit
def prefetch_pages(group: Group, row: Window, paging: Paging) -> None:
    """Ask L2 for the start of the row's page table, so that the output stage does not wait for memory."""
    if paging.page_size.divisor != 0:
        own = _own_pages(row, paging)
        used, _ = tables.divide(cutlass.min(row.start + row.length, own.covered), own.page_size)
        page = group.thread * _PAGES_PER_PREFETCH
        if page < used:
            ptx.do("prefetch.global.L2 [$0];", _page_entry(own, page).address)


@cute.jit
def write_row(winners: Winners, row: Window, k: Int32, outputs: OutputParams) -> None:
    """Write all k slots of each output. All threads call it, with the group's scan free."""
    indices = Array(outputs.indices + Int64(row.index) * outputs.indices_stride, 4, "global")
    if outputs.plain != 0:
        _write_whole_vectors(winners, k, indices, lambda column, _: column)
    else:
        choices = row.length
        if outputs.drop_masked != 0:
            choices = _drop_masked(
                winners, k, _values_of(winners, row, outputs)
            )  # absent values have a stride of 0 too
        origin = row.start * outputs.relative
        if outputs.columns != 0:
            columns = Array(outputs.columns + Int64(row.index) * outputs.columns_stride, 4, "global")
            _write(winners, k, columns, partial(_shifted, -origin))
        offset = _narrow_offset(tables.look_up(outputs.offsets, row.index) - Int64(origin))
        if outputs.paging.page_size.divisor != 0:
            _write_paged(winners, row, k, choices, indices, _own_pages(row, outputs.paging), offset)
        else:
            _write(winners, k, indices, partial(_shifted, offset))
        if (outputs.values != 0) & (outputs.drop_masked == 0):
            _write(winners, k, _values_of(winners, row, outputs), winners.score)
        if (outputs.counts != 0) & (winners.group.thread == 0):
            Array(outputs.counts, 4, "global").store(row.index, cutlass.min(choices, k))


def _narrow_offset(offset: Int64) -> Int32:
    """Narrow an offset so that its sum with a column is negative just if the true sum is negative or beyond int32.

    A column is under 2^30, so a sum that passes the top of int32 wraps to a negative number, and no further.
    """
    return ptx.choose(Int64(Int32(offset)) == offset, Int32(offset), -(2**31))


def _write_whole_vectors(winners: Winners, k: Int32, target: Array, convert: Callable[[Int32, Boolean], Int32]) -> None:
    """Write to an aligned `target`, for a k that is a multiple of 4. `convert` takes a column and whether it exists.

    All of a thread's loads come before its first store, so that it waits for memory once.
    """
    own = winners.group.thread * SLOTS_PER_VECTOR
    slots = range(0, winners.max_k, winners.group.threads * SLOTS_PER_VECTOR)
    live = {slot: k - own > slot for slot in slots}
    columns = {slot: winners.columns.at(own).load_words(slot, SLOTS_PER_VECTOR, live[slot]) for slot in slots}
    items = {slot: [convert(column, live[slot]) for column in columns[slot]] for slot in slots}
    for slot in slots:
        target.at(own).store_words(slot, items[slot], when=live[slot])


@cute.jit
def _write(winners: Winners, k: Int32, target: Array, convert: Callable[[Int32, Int32], Int32]) -> None:
    """Write k slots to any `target`. `convert` takes a slot, and its column or -1."""
    group = winners.group
    aligned = (Int32(target.address) & (SLOTS_PER_VECTOR * target.item_bytes - 1)) == 0
    for slot in cutlass.range(group.thread * SLOTS_PER_VECTOR, k, group.threads * SLOTS_PER_VECTOR, unroll=1):
        columns = winners.columns.load_words(slot, SLOTS_PER_VECTOR)
        if aligned & (k - slot >= SLOTS_PER_VECTOR):
            whole = [convert(slot + i, columns[i]) for i in range(SLOTS_PER_VECTOR)]
            target.store_words(slot, _packed(whole, target.item_bytes))
        else:
            items = [convert(slot + i, ptx.choose(k - slot > i, columns[i], -1)) for i in range(SLOTS_PER_VECTOR)]
            for i in cutlass.range_constexpr(SLOTS_PER_VECTOR):
                target.at(slot).store(i, items[i], when=k - slot > i)


@cute.jit
def _write_paged(
    winners: Winners, row: Window, k: Int32, choices: Int32, target: Array, paging: Paging, offset: Int32
) -> None:
    """Write slots through the page table. A row with no padding that lies within a plain table takes a quicker way."""
    mapped = (offset >= -row.start) & (offset <= paging.covered - (row.start + row.length))
    if (paging.plain != 0) & mapped & (choices >= k):
        _write_whole_vectors(winners, k, target, partial(_paged_plainly, paging, offset))
    else:
        _write(winners, k, target, partial(_paged, paging, offset))


def _shifted(offset: Int32, slot: Int32, column: Int32) -> Int32:
    return ptx.choose(column >= 0, cutlass.max(column + offset, -1), -1)


def _paged(paging: Paging, offset: Int32, slot: Int32, column: Int32) -> Int32:
    """Map a column to its place in the cache, or to -1 if it has none, or one that is negative or beyond int32."""
    position = column + offset
    mapped = (column >= 0) & (Uint32(position) < Uint32(paging.covered))
    page, within_page = tables.divide(position, paging.page_size)
    entry = _page_entry(paging, page)
    low_half = entry.load(when=mapped)
    high_half = entry.load(1, when=mapped & (paging.table.item_bytes == 8))
    # Unsigned, so that a negative page is too large as well.
    place = ptx.op("mad.wide.u32", low_half, paging.page_size.divisor, Int64(within_page), result=Int64)
    return ptx.choose(mapped & (high_half == 0) & (Uint64(place) <= _INT32_MAX), Int32(place), -1)


def _paged_plainly(paging: Paging, offset: Int32, column: Int32, live: Boolean) -> Int32:
    """Map a column as `_paged` does, given a plain table that covers it."""
    position = column + offset
    page_size = paging.page_size.divisor
    shift = paging.page_size.shift
    page = Array(paging.table.address, 4, "global").load(ptx.shift_right(position, shift), when=live)
    fits = Uint32(page) <= Uint32(ptx.shift_right(Int32(_INT32_MAX), shift))
    return ptx.choose(fits, page * page_size + (position & (page_size - 1)), -1)


def _own_pages(row: Window, paging: Paging) -> Paging:
    """Cut the table of `paging` to the row's own pages. If `requests` names none, no position is covered."""
    named = tables.table_row(paging.requests, tables.divide(row.index, paging.rows_per_request)[0])
    table = paging.table._replace(address=tables.entry(paging.table, named).address, row_stride=Int64(0))
    return paging._replace(table=table, covered=ptx.choose(named >= 0, paging.covered, 0))


def _page_entry(paging: Paging, page: Int32) -> Array:
    return Array(ptx.op("mad.wide.u32", page, paging.table.item_bytes, paging.table.address, result=Int64), 4, "global")


def _values_of(winners: Winners, row: Window, outputs: OutputParams) -> Array:
    return Array(outputs.values + Int64(row.index) * outputs.values_stride, winners.format.item_bytes, "global")


def _packed(items: list[Int32], item_bytes: int) -> list[Int32]:
    return items if item_bytes == 4 else [items[i] | (items[i + 1] << 16) for i in range(0, len(items), 2)]
