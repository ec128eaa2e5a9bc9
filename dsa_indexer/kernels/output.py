"""The output stage of every path: padding, offsets, paging, values and counts.

It reads `shared.winners`, where -1 is padding, four slots at a time. A thread always takes the same slots.
"""

from collections.abc import Callable
from functools import partial

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64

from dsa_indexer.kernels import arguments, ptx
from dsa_indexer.kernels.arguments import Divisor, Outputs
from dsa_indexer.kernels.block import Block
from dsa_indexer.kernels.memory import Array
from dsa_indexer.kernels.row import Row
from dsa_indexer.ops.top_k.plan import MAX_COLS

_GROUP = 4


@cute.jit
def list_window(block: Block, row: Row, k: Int32) -> None:
    """Every column of a window of at most k wins, and no score is read. All threads call it."""
    for slot in cutlass.range(block.thread * _GROUP, k, block.threads * _GROUP, unroll=1):
        columns = [ptx.choose(row.length - slot > i, row.start + slot + i, -1) for i in range(_GROUP)]
        block.shared.winners.store_words(slot, columns)


@cute.jit
def prefetch_pages(block: Block, row: Row, outputs: Outputs) -> None:
    """Ask L2 for the start of the row's page table, so that the output stage does not wait for memory."""
    if outputs.page_size.value != 0:
        used, _ = arguments.divide(cutlass.min(row.start + row.length, outputs.covered), outputs.page_size)
        page = block.thread * 16
        if page < used:
            ptx.do("prefetch.global.L2 [$0];", _page_entry(outputs, _pages_of(row, outputs), page).address)


@cute.jit
def write_row(block: Block, row: Row, k: Int32, outputs: Outputs) -> None:
    """Write all k slots of each output. All threads call it."""
    indices = Array(outputs.indices + Int64(row.index) * outputs.indices_stride, 4, "global")
    if outputs.plain != 0:
        _write_whole_groups(block, k, indices, lambda column, _: column)
    else:
        offset = arguments.look_up(outputs.offsets, row.index)
        if outputs.page_size.value != 0:
            _write_paged(block, row, k, indices, outputs, offset)
        else:
            _write(block, k, indices, partial(_shifted, Int32(offset)))
        if outputs.values != 0:
            values = outputs.values + Int64(row.index) * outputs.values_stride
            _write(block, k, Array(values, block.format.item_bytes, "global"), partial(_score, block, row))
        if (outputs.counts != 0) & (block.thread == 0):
            Array(outputs.counts, 4, "global").store(row.index, cutlass.min(row.length, k))


def _write_whole_groups(block: Block, k: Int32, target: Array, convert: Callable[[Int32, Boolean], Int32]) -> None:
    """All of a thread's loads come before its first store, so that it waits for memory once."""
    own, slots = block.thread * _GROUP, range(0, block.config.max_k, block.threads * _GROUP)
    live = {slot: k - own > slot for slot in slots}
    columns = {slot: block.shared.winners.at(own).load_words(slot, _GROUP, when=live[slot]) for slot in slots}
    items = {slot: [convert(column, live[slot]) for column in columns[slot]] for slot in slots}
    for slot in slots:
        target.at(own).store_words(slot, items[slot], when=live[slot])


@cute.jit
def _write(block: Block, k: Int32, target: Array, convert: Callable[[Int32], Int32]) -> None:
    aligned = Int32(target.address) & (_GROUP * target.item_bytes - 1) == 0
    for slot in cutlass.range(block.thread * _GROUP, k, block.threads * _GROUP, unroll=1):
        columns = block.shared.winners.load_words(slot, _GROUP)
        if aligned & (k - slot >= _GROUP):
            target.store_words(slot, _packed([convert(column) for column in columns], target.item_bytes))
        else:
            items = [convert(ptx.choose(k - slot > i, columns[i], -1)) for i in range(_GROUP)]
            for i in cutlass.range_constexpr(_GROUP):
                target.at(slot).store(i, items[i], when=k - slot > i)


@cute.jit
def _write_paged(block: Block, row: Row, k: Int32, target: Array, outputs: Outputs, offset: Int64) -> None:
    """A row with no padding that lies within a plain table needs no check for each slot."""
    pages = _pages_of(row, outputs)
    mapped = (offset >= Int64(-row.start)) & (offset <= Int64(outputs.covered - (row.start + row.length)))
    if (outputs.plain_pages != 0) & mapped & (row.length >= k):
        frames = Array(pages, 4, "global")
        _write_whole_groups(block, k, target, partial(_paged_plainly, frames, outputs.page_size, Int32(offset)))
    else:  # clamped, so that a sum which lies outside the table cannot wrap back into it
        safe_offset = Int32(ptx.clamp(offset, Int64(-MAX_COLS), Int64(2**31 - 1)))
        _write(block, k, target, partial(_paged, outputs, pages, safe_offset))


def _shifted(offset: Int32, column: Int32) -> Int32:
    return ptx.choose(column >= 0, column + offset, -1)


def _paged(outputs: Outputs, pages: Int64, offset: Int32, column: Int32) -> Int32:
    position = column + offset
    mapped = (column >= 0) & (cutlass.Uint32(position) < cutlass.Uint32(outputs.covered))
    page, _ = arguments.divide(position, outputs.page_size)
    frame = _page_entry(outputs, pages, page).load(when=mapped)
    return ptx.choose(mapped, (frame - page) * outputs.page_size.value + position, -1)


def _paged_plainly(frames: Array, page_size: Divisor, offset: Int32, column: Int32, live: Boolean) -> Int32:
    position = column + offset
    page = ptx.shift_right(position, page_size.shift)
    return frames.load(page, when=live) * page_size.value + (position & page_size.value - 1)


def _pages_of(row: Row, outputs: Outputs) -> Int64:
    request, _ = arguments.divide(row.index, outputs.rows_per_request)
    return arguments.entry(outputs.page_table, request).address


def _page_entry(outputs: Outputs, pages: Int64, page: Int32) -> Array:
    return Array(ptx.op("mad.wide.u32", page, outputs.page_table.item_bytes, pages, result=Int64), 4, "global")


def _score(block: Block, row: Row, column: Int32) -> Int32:
    return ptx.choose(column >= 0, row.scores.load(column, when=column >= 0), block.format.negative_infinity)


def _packed(items: list[Int32], item_bytes: int) -> list[Int32]:
    return items if item_bytes == 4 else [items[i] | items[i + 1] << 16 for i in range(0, len(items), 2)]
