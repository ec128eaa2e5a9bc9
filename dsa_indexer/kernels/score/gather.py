"""Scoring each row at columns of its own. The scorer then walks the *slots* of those lists as it would walk columns.

Every slot gets a score, so the schedule and the epilogue see whole windows of slots, and each row is a row tile of its
own. Only the producers know the true windows. They look a slot's column up, and treat one outside the window as they
do a missing page.
"""

from typing import NamedTuple

from cutlass import Boolean, Int32, Int64, Uint64

from dsa_indexer.kernels.primitives import tables
from dsa_indexer.kernels.primitives.tables import Table
from dsa_indexer.kernels.primitives.windows import Windows, window


class ColumnLists(NamedTuple):
    table: Table  # [rows, slots]
    windows: Windows  # in columns


class ListedRow(NamedTuple):
    """One row's list of columns, and its window."""

    table: Table
    row: Int32
    start: Int32
    end: Int32

    @staticmethod
    def of(lists: ColumnLists, row: Int32) -> "ListedRow":
        return ListedRow(lists.table, row, *window(lists.windows, row))

    def column_at(self, slot: Int32, when: Boolean) -> tuple[Int32, Boolean]:
        """Load a slot's column, and say whether it lies in the window. Under a false `when` it does not."""
        column = tables.look_up(self.table, self.row, slot, when)  # a negative int32 comes as too large
        return Int32(column), when & (Uint64(column - Int64(self.start)) < Uint64(self.end - self.start))


def slot_windows(windows: Windows, slots: Int32) -> Windows:
    """Return windows that cover every slot of every row. It runs in the host function."""
    absent = Table(Int64(0), Int64(0), Int64(0), Int32(0))
    return windows._replace(cols=slots, plain=Int32(0), lengths=absent, starts=absent, compress_ratio=Int32(1))
