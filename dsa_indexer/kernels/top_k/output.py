"""The output stage of every path: padding, offsets, paging, values and counts.

It reads `shared.winners`, where -1 is padding, a vector of four slots at a time. A thread always takes the same slots,
so `list_window` needs no sync after it.
"""

from collections.abc import Callable
from functools import partial

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64, Uint32

from dsa_indexer.kernels.primitives import ptx, tables
from dsa_indexer.kernels.primitives.memory import Array
from dsa_indexer.kernels.top_k.arguments import Outputs, Paging
from dsa_indexer.kernels.top_k.block import Block
from dsa_indexer.kernels.top_k.config import MAX_COLS
from dsa_indexer.kernels.top_k.row import Row

SLOTS_PER_VECTOR = 4
_PAGES_PER_PREFETCH = 16  # 64 bytes of an int32 table


@cute.jit
def list_window(block: Block, row: Row, k: Int32) -> None:
    """Every column of a window of at most k wins, and no score is read. All threads call it."""
    group = block.group
    for slot in cutlass.range(group.thread * SLOTS_PER_VECTOR, k, group.threads * SLOTS_PER_VECTOR, unroll=1):
        columns = [ptx.choose(row.length - slot > i, row.start + slot + i, -1) for i in range(SLOTS_PER_VECTOR)]
        block.shared.winners.store_words(slot, columns)


@cute.jit
def prefetch_pages(block: Block, row: Row, paging: Paging) -> None:
    """Ask L2 for the start of the row's page table, so that the output stage does not wait for memory."""
    if paging.page_size.divisor != 0:
        used, _ = tables.divide(cutlass.min(row.start + row.length, paging.covered), paging.page_size)
        page = block.group.thread * _PAGES_PER_PREFETCH
        if page < used:
            ptx.do("prefetch.global.L2 [$0];", _page_entry(paging, _pages_of(row, paging), page).address)


@cute.jit
def write_row(block: Block, row: Row, k: Int32, outputs: Outputs) -> None:
    """Write all k slots of each output. All threads call it."""
    indices = Array(outputs.indices + Int64(row.index) * outputs.indices_stride, 4, "global")
    if outputs.plain != 0:
        _write_whole_vectors(block, k, indices, lambda column, _: column)
    else:
        offset = tables.look_up(outputs.offsets, row.index)
        if outputs.paging.page_size.divisor != 0:
            _write_paged(block, row, k, indices, outputs.paging, offset)
        else:
            _write(block, k, indices, partial(_shifted, Int32(offset)))
        if outputs.values != 0:
            values = outputs.values + Int64(row.index) * outputs.values_stride
            _write(block, k, Array(values, block.format.item_bytes, "global"), partial(_score, block, row))
        if (outputs.counts != 0) & (block.group.thread == 0):
            Array(outputs.counts, 4, "global").store(row.index, cutlass.min(row.length, k))


def _write_whole_vectors(block: Block, k: Int32, target: Array, convert: Callable[[Int32, Boolean], Int32]) -> None:
    """For an aligned `target`, and a k that is a multiple of four. `convert` takes a column and whether it exists.

    All of a thread's loads come before its first store, so that it waits for memory once.
    """
    own = block.group.thread * SLOTS_PER_VECTOR
    slots = range(0, block.config.max_k, block.group.threads * SLOTS_PER_VECTOR)
    live = {slot: k - own > slot for slot in slots}
    columns = {slot: block.shared.winners.at(own).load_words(slot, SLOTS_PER_VECTOR, live[slot]) for slot in slots}
    items = {slot: [convert(column, live[slot]) for column in columns[slot]] for slot in slots}
    for slot in slots:
        target.at(own).store_words(slot, items[slot], when=live[slot])


@cute.jit
def _write(block: Block, k: Int32, target: Array, convert: Callable[[Int32], Int32]) -> None:
    """For any `target` and k. `convert` takes a column or -1."""
    group, aligned = block.group, Int32(target.address) & (SLOTS_PER_VECTOR * target.item_bytes - 1) == 0
    for slot in cutlass.range(group.thread * SLOTS_PER_VECTOR, k, group.threads * SLOTS_PER_VECTOR, unroll=1):
        columns = block.shared.winners.load_words(slot, SLOTS_PER_VECTOR)
        if aligned & (k - slot >= SLOTS_PER_VECTOR):
            target.store_words(slot, _packed([convert(column) for column in columns], target.item_bytes))
        else:
            items = [convert(ptx.choose(k - slot > i, columns[i], -1)) for i in range(SLOTS_PER_VECTOR)]
            for i in cutlass.range_constexpr(SLOTS_PER_VECTOR):
                target.at(slot).store(i, items[i], when=k - slot > i)


@cute.jit
def _write_paged(block: Block, row: Row, k: Int32, target: Array, paging: Paging, offset: Int64) -> None:
    """A row with no padding that lies within a plain table needs no check for each slot."""
    pages = _pages_of(row, paging)
    mapped = (offset >= Int64(-row.start)) & (offset <= Int64(paging.covered - (row.start + row.length)))
    if (paging.plain != 0) & mapped & (row.length >= k):
        _write_whole_vectors(block, k, target, partial(_paged_plainly, paging, pages, Int32(offset)))
    else:  # clamped, so that a sum which lies outside the table cannot wrap back into it
        safe_offset = Int32(ptx.clamp(offset, Int64(-MAX_COLS), Int64(2**31 - 1)))
        _write(block, k, target, partial(_paged, paging, pages, safe_offset))


def _shifted(offset: Int32, column: Int32) -> Int32:
    return ptx.choose(column >= 0, column + offset, -1)


def _paged(paging: Paging, pages: Int64, offset: Int32, column: Int32) -> Int32:
    position = column + offset
    mapped = (column >= 0) & (Uint32(position) < Uint32(paging.covered))
    page, _ = tables.divide(position, paging.page_size)
    physical_page = _page_entry(paging, pages, page).load(when=mapped)
    return ptx.choose(mapped, (physical_page - page) * paging.page_size.divisor + position, -1)


def _paged_plainly(paging: Paging, pages: Int64, offset: Int32, column: Int32, live: Boolean) -> Int32:
    position = column + offset
    page, page_size = ptx.shift_right(position, paging.page_size.shift), paging.page_size.divisor
    return Array(pages, 4, "global").load(page, when=live) * page_size + (position & page_size - 1)


def _pages_of(row: Row, paging: Paging) -> Int64:
    """The address of the row's own row of the table."""
    request, _ = tables.divide(row.index, paging.rows_per_request)
    return tables.entry(paging.table, request).address


def _page_entry(paging: Paging, pages: Int64, page: Int32) -> Array:
    return Array(ptx.op("mad.wide.u32", page, paging.table.item_bytes, pages, result=Int64), 4, "global")


def _score(block: Block, row: Row, column: Int32) -> Int32:
    """Read again from the row, so that a NaN keeps its bits."""
    return ptx.choose(column >= 0, row.scores.load(column, when=column >= 0), block.format.negative_infinity)


def _packed(items: list[Int32], item_bytes: int) -> list[Int32]:
    return items if item_bytes == 4 else [items[i] | items[i + 1] << 16 for i in range(0, len(items), 2)]
