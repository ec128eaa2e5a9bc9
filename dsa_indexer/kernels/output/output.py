"""The output stage of every path: padding, offsets, paging, values and counts.

It knows a kernel by its `Winners` alone. A thread always takes the same slots, so `list_window` needs no sync after it.
"""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64, Uint32

from dsa_indexer.kernels.output.winners import SLOTS_PER_VECTOR, Winners, drop_masked
from dsa_indexer.kernels.primitives import ptx, tables
from dsa_indexer.kernels.primitives.group import Group
from dsa_indexer.kernels.primitives.memory import Array
from dsa_indexer.kernels.top_k.arguments import Options, Outputs, Paging
from dsa_indexer.kernels.top_k.config import MAX_COLS

_PAGES_PER_PREFETCH = 16  # 64 bytes of an int32 table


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
    """Every column of a window of at most k wins, and no score is read. All threads call it."""
    group = winners.group
    for slot in cutlass.range(group.thread * SLOTS_PER_VECTOR, k, group.threads * SLOTS_PER_VECTOR, unroll=1):
        columns = [ptx.choose(row.length - slot > i, row.start + slot + i, -1) for i in range(SLOTS_PER_VECTOR)]
        winners.columns.store_words(slot, columns)


@cute.jit
def prefetch_pages(group: Group, row: Window, paging: Paging) -> None:
    """Ask L2 for the start of the row's page table, so that the output stage does not wait for memory."""
    if paging.page_size.divisor != 0:
        own = _as_named(row, paging)
        used, _ = tables.divide(cutlass.min(row.start + row.length, own.covered), own.page_size)
        page = group.thread * _PAGES_PER_PREFETCH
        if page < used:
            ptx.do("prefetch.global.L2 [$0];", _page_entry(own, _pages_of(row, own), page).address)


@cute.jit
def write_row(winners: Winners, row: Window, k: Int32, outputs: Outputs) -> None:
    """Write all k slots of each output. All threads call it, with the group's scan free."""
    indices = Array(outputs.indices + Int64(row.index) * outputs.indices_stride, 4, "global")
    if outputs.plain != 0:
        _write_whole_vectors(winners, k, indices, lambda column, _: column)
    else:
        offset, choices, wants_values = tables.look_up(outputs.offsets, row.index), row.length, outputs.values != 0
        if cutlass.const_expr(outputs.options is not None):
            origin, choices, wants_values = _apply_options(winners, row, k, outputs, outputs.options)
            offset -= Int64(origin)
        if outputs.paging.page_size.divisor != 0:
            _write_paged(winners, row, k, choices, indices, _as_named(row, outputs.paging), offset)
        else:
            _write(winners, k, indices, partial(_shifted, Int32(offset)))
        if wants_values:
            _write(winners, k, _values_of(winners, row, outputs), winners.score)
        if (outputs.counts != 0) & (winners.group.thread == 0):
            Array(outputs.counts, 4, "global").store(row.index, cutlass.min(choices, k))


@cute.jit
def _apply_options(
    winners: Winners, row: Window, k: Int32, outputs: Outputs, options: Options
) -> tuple[Int32, Int32, Boolean]:
    """Gives the column that indices count from, how many columns could win, and whether values are still to write."""
    origin, choices = row.start * options.relative, row.length
    if options.drop_masked != 0:
        choices = drop_masked(winners, k, _values_of(winners, row, outputs))  # absent values have a stride of 0 too
    if options.columns != 0:
        columns = Array(options.columns + Int64(row.index) * options.columns_stride, 4, "global")
        _write(winners, k, columns, partial(_shifted, -origin))
    return origin, choices, (outputs.values != 0) & (options.drop_masked == 0)


def _write_whole_vectors(winners: Winners, k: Int32, target: Array, convert: Callable[[Int32, Boolean], Int32]) -> None:
    """For an aligned `target`, and a k that is a multiple of four. `convert` takes a column and whether it exists.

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
    """For any `target` and k. `convert` takes a slot, and its column or -1."""
    group, aligned = winners.group, Int32(target.address) & (SLOTS_PER_VECTOR * target.item_bytes - 1) == 0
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
    winners: Winners, row: Window, k: Int32, choices: Int32, target: Array, paging: Paging, offset: Int64
) -> None:
    """A row with no padding that lies within a plain table needs no check for each slot."""
    pages = _pages_of(row, paging)
    mapped = (offset >= Int64(-row.start)) & (offset <= Int64(paging.covered - (row.start + row.length)))
    if (paging.plain != 0) & mapped & (choices >= k):
        _write_whole_vectors(winners, k, target, partial(_paged_plainly, paging, pages, Int32(offset)))
    else:  # clamped, so that a sum which lies outside the table cannot wrap back into it
        safe_offset = Int32(ptx.clamp(offset, Int64(-MAX_COLS), Int64(2**31 - 1)))
        _write(winners, k, target, partial(_paged, paging, pages, safe_offset))


def _shifted(offset: Int32, slot: Int32, column: Int32) -> Int32:
    return ptx.choose(column >= 0, column + offset, -1)


def _paged(paging: Paging, pages: Int64, offset: Int32, slot: Int32, column: Int32) -> Int32:
    position = column + offset
    mapped = (column >= 0) & (Uint32(position) < Uint32(paging.covered))
    page, _ = tables.divide(position, paging.page_size)
    physical_page = _page_entry(paging, pages, page).load(when=mapped)
    return ptx.choose(mapped, (physical_page - page) * paging.page_size.divisor + position, -1)


def _paged_plainly(paging: Paging, pages: Int64, offset: Int32, column: Int32, live: Boolean) -> Int32:
    position = column + offset
    page, page_size = ptx.shift_right(position, paging.page_size.shift), paging.page_size.divisor
    return Array(pages, 4, "global").load(page, when=live) * page_size + (position & page_size - 1)


def _as_named(row: Window, paging: Paging) -> Paging:
    """With the one row of the table that `requests` names. If it names none, no position is covered."""
    if paging.requests is None:
        return paging
    named = tables.table_row(paging.requests, tables.divide(row.index, paging.rows_per_request)[0])
    table = paging.table._replace(address=tables.entry(paging.table, named).address, row_stride=Int64(0))
    return paging._replace(table=table, covered=ptx.choose(named >= 0, paging.covered, 0))


def _pages_of(row: Window, paging: Paging) -> Int64:
    """The address of the row's own row of the table."""
    request, _ = tables.divide(row.index, paging.rows_per_request)
    return tables.entry(paging.table, request).address


def _page_entry(paging: Paging, pages: Int64, page: Int32) -> Array:
    return Array(ptx.op("mad.wide.u32", page, paging.table.item_bytes, pages, result=Int64), 4, "global")


def _values_of(winners: Winners, row: Window, outputs: Outputs) -> Array:
    return Array(outputs.values + Int64(row.index) * outputs.values_stride, winners.format.item_bytes, "global")


def _packed(items: list[Int32], item_bytes: int) -> list[Int32]:
    return items if item_bytes == 4 else [items[i] | items[i + 1] << 16 for i in range(0, len(items), 2)]
