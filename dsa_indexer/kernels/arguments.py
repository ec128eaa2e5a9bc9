"""The kernel's run-time arguments, and the clamped window that they give each row. An address of 0 means None."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64

from dsa_indexer.kernels import ptx
from dsa_indexer.kernels.memory import Array
from dsa_indexer.kernels.row import Row


class Table(NamedTuple):
    """An int32 or int64 tensor of one or two dimensions. Strides count bytes."""

    address: Int64
    row_stride: Int64
    column_stride: Int64
    item_bytes: Int32


class Divisor(NamedTuple):
    """Divides numbers below 2^31 by a multiplication and a shift."""

    value: Int32
    multiplier: Int32
    shift: Int32


class Inputs(NamedTuple):
    scores: Int64
    row_stride: Int64  # in bytes
    rows: Int32
    cols: Int32
    k: Int32
    plain: Int32  # 1 if every row starts at 0 and has an int32 length of its own, to be taken as it is
    seq_lens: Table
    rows_per_length: Divisor
    stagger: Int32  # 1 if the rows of a request end one after the other, else 0
    compress_ratio: Int32
    starts: Table
    tie_flip: Int32
    deterministic: Int32
    scratch: Int64


class Outputs(NamedTuple):
    indices: Int64
    indices_stride: Int64  # in bytes
    plain: Int32  # 1 if only bare columns are wanted, in rows of whole, aligned vectors
    plain_pages: Int32  # 1 if the rows are such vectors, the page table is int32 and its page size a power of two
    values: Int64
    values_stride: Int64
    counts: Int64
    offsets: Table
    page_table: Table  # its rows are contiguous
    rows_per_request: Divisor
    page_size: Divisor  # of 0 without paging
    covered: Int32  # positions that the page table maps


def make_divisor(value: Int32) -> Divisor:
    """Runs on the host. The multiplier is ceil(2^(31 + shift) / value), where shift is ceil(log2(value))."""
    nonzero = Int64(cutlass.max(value, 1))
    shift = sum((Int32(nonzero > (1 << bit)) for bit in range(31)), Int32(0))
    return Divisor(value, Int32(((Int64(1) << Int64(31 + shift)) + nonzero - 1) // nonzero), shift)


def divide(dividend: Int32, divisor: Divisor) -> tuple[Int32, Int32]:
    """The quotient and the remainder."""
    quotient = ptx.shift_right(ptx.op("mul.hi.u32", 2 * dividend, divisor.multiplier), divisor.shift)
    return quotient, dividend - quotient * divisor.value


def entry(table: Table, row: Int32, column: Int32 | int = 0) -> Array:
    """Its first word is the entry's low half, whichever the table's dtype."""
    return Array(table.address + Int64(row) * table.row_stride + Int64(column) * table.column_stride, 4, "global")


def look_up(table: Table, row: Int32, column: Int32 | int = 0) -> Int64:
    """The whole entry, or 0 if there is no table."""
    words, wide = entry(table, row, column), table.item_bytes == 8
    return Int64(words.load(when=table.item_bytes == 4)) | words.viewed(8).load(when=Boolean(wide))


@cute.jit
def locate_row(inputs: Inputs, index: Int32, item_bytes: cutlass.Constexpr[int]) -> Row:
    """Lengths are never trusted: both bounds are clamped."""
    start, end = Int32(0), inputs.cols
    if inputs.plain != 0:
        end = ptx.clamp(entry(inputs.seq_lens, index).load(), 0, end)
    else:
        start, end = _any_window(inputs, index)
    scores = Array(inputs.scores + Int64(index) * inputs.row_stride, item_bytes, "global")
    return Row(index, scores, start, end - start, inputs.tie_flip)


@cute.jit
def _any_window(inputs: Inputs, index: Int32) -> tuple[Int32, Int32]:
    """In 64 bits, so that nothing wraps."""
    request, draft = divide(index, inputs.rows_per_length)
    length, start = look_up(inputs.seq_lens, request, draft), look_up(inputs.starts, index)
    later_drafts = Int64(inputs.stagger * (inputs.rows_per_length.value - 1 - draft))
    length = cutlass.max(length, later_drafts) - later_drafts
    if inputs.compress_ratio != 1:
        length = Int64(cutlass.Uint64(length) // cutlass.Uint64(inputs.compress_ratio))
    end = ptx.choose(inputs.seq_lens.item_bytes == 0, inputs.cols, Int32(cutlass.min(length, Int64(inputs.cols))))
    return Int32(ptx.clamp(start, Int64(0), Int64(end))), end
