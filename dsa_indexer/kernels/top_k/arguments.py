"""The kernel's run-time arguments, as entry.py puts them together. Strides count bytes. An address of 0 means None."""

from typing import NamedTuple

from cutlass import Int32, Int64

from dsa_indexer.kernels.primitives.tables import Divisor, Requests, Table
from dsa_indexer.kernels.primitives.windows import Windows


class Inputs(NamedTuple):
    scores: Int64
    row_stride: Int64
    rows: Int32
    rows_per_team: Int32  # that it takes at a time: see sharing.py
    early: Int32  # 1 only if each team has one row, whose window it may then look at early: see opening.py
    k: Int32
    windows: Windows
    tie_flip: Int32  # see select/keys.py
    deterministic: Int32
    scratch: Int64


class Paging(NamedTuple):
    table: Table  # its rows are contiguous
    rows_per_request: Divisor
    page_size: Divisor  # of 0 without paging
    covered: Int32  # positions that a row of the table maps
    plain: Int32  # 1 for an int32 table, a page size that is a power of two, and indices in whole, aligned vectors
    requests: Requests | None  # None in a binary that is not extended


class Options(NamedTuple):
    """What only an extended binary's output stage does."""

    columns: Int64
    columns_stride: Int64
    relative: Int32  # 1 if indices count from the window's start
    drop_masked: Int32


class Outputs(NamedTuple):
    indices: Int64
    indices_stride: Int64
    plain: Int32  # 1 if only bare columns are wanted, in rows of whole, aligned vectors
    values: Int64
    values_stride: Int64
    counts: Int64
    offsets: Table
    paging: Paging
    options: Options | None
