"""The output stage of every path: padding, offsets, paging, values and counts, stored four slots at a time."""

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64

from dsa_indexer.kernels import arguments, ptx
from dsa_indexer.kernels.arguments import Outputs
from dsa_indexer.kernels.block import Block
from dsa_indexer.kernels.memory import VECTOR_BYTES, Array
from dsa_indexer.kernels.row import Row
from dsa_indexer.plan import MAX_COLS

_GROUP = 4


@cute.jit
def write_row(block: Block, row: Row, k: Int32, outputs: Outputs) -> None:
    """Write all k slots: the window itself if it fits, else `shared.winners`. All threads call it."""
    count = cutlass.min(row.length, k)
    indices = Array(outputs.indices + Int64(row.index) * outputs.indices_stride, 4, "global")
    for slot in cutlass.range(block.thread * _GROUP, k, block.threads * _GROUP, unroll=1):
        columns = [row.start + slot + i for i in range(_GROUP)]
        if row.length > k:
            columns = block.shared.winners.load_words(slot, _GROUP)
        valid = [slot + i < count for i in range(_GROUP)]
        located = [ptx.choose(is_valid, column, -1) for column, is_valid in zip(columns, valid, strict=True)]
        if (outputs.offsets.item_bytes | outputs.page_size.value) != 0:
            located = _locate(row, columns, valid, outputs)
        _store_group(indices.at(slot), located, k - slot)
        if outputs.values != 0:
            _write_values(block, row, columns, valid, slot, k, outputs)
    Array(outputs.counts, 4, "global").store(row.index, count, when=(outputs.counts != 0) & (block.thread == 0))


@cute.jit
def _locate(row: Row, columns: list[Int32], valid: list[Boolean], outputs: Outputs) -> list[Int32]:
    offset = arguments.look_up(outputs.offsets, row.index)
    located = [ptx.choose(valid[i], columns[i] + Int32(offset), -1) for i in range(_GROUP)]
    if outputs.page_size.value != 0:
        # Clamped so that a sum which lies outside the table cannot wrap back into it.
        safe_offset = Int32(ptx.clamp(offset, Int64(-MAX_COLS), Int64(2**31 - 1)))
        located = _through_pages(row, [column + safe_offset for column in columns], valid, outputs)
    return located


def _through_pages(row: Row, positions: list[Int32], valid: list[Boolean], outputs: Outputs) -> list[Int32]:
    request, _ = arguments.divide(row.index, outputs.rows_per_request)
    located = []
    for position, is_valid in zip(positions, valid, strict=True):
        mapped = is_valid & (cutlass.Uint32(position) < cutlass.Uint32(outputs.covered))
        page, within = arguments.divide(position, outputs.page_size)
        frame = arguments.entry(outputs.page_table, request, page).load(when=mapped)
        located.append(ptx.choose(mapped, frame * outputs.page_size.value + within, -1))
    return located


def _write_values(
    block: Block, row: Row, columns: list[Int32], valid: list[Boolean], slot: Int32, k: Int32, outputs: Outputs
) -> None:
    values = Array(outputs.values + Int64(row.index) * outputs.values_stride, block.format.item_bytes, "global")
    scores = [
        ptx.choose(is_valid, row.scores.load(column, when=is_valid), block.format.negative_infinity)
        for column, is_valid in zip(columns, valid, strict=True)
    ]
    _store_group(values.at(slot), scores, k - slot)


@cute.jit
def _store_group(target: Array, items: list[Int32], room: Int32) -> None:
    group_bytes = VECTOR_BYTES * target.item_bytes // 4
    if (room >= _GROUP) & (Int32(target.address) & (group_bytes - 1) == 0):
        target.store_words(0, _packed(items, target.item_bytes))
    else:
        for i in cutlass.range_constexpr(_GROUP):
            target.store(i, items[i], when=room > i)


def _packed(items: list[Int32], item_bytes: int) -> list[Int32]:
    return items if item_bytes == 4 else [items[i] | items[i + 1] << 16 for i in range(0, len(items), 2)]
