"""The output stage's run-time arguments. Strides count bytes, and an address of 0 means that a tensor is absent."""

from typing import NamedTuple

from cutlass import Int32, Int64

from dsa_indexer.kernels.primitives.tables import Divisor, Requests, Table


class Paging(NamedTuple):
    table: Table  # its rows are contiguous
    rows_per_request: Divisor
    page_size: Divisor  # of 0 without paging
    covered: Int32  # positions that a row of the table maps
    plain: Int32  # 1 for an int32 table, a page size that is a power of two, and indices in whole, aligned vectors
    requests: Requests


class Outputs(NamedTuple):
    indices: Int64
    indices_stride: Int64
    plain: Int32  # 1 if only bare columns are wanted, in rows of whole, aligned vectors
    values: Int64
    values_stride: Int64
    counts: Int64
    offsets: Table
    paging: Paging
    columns: Int64
    columns_stride: Int64
    relative: Int32  # 1 if indices count from the window's start
    drop_masked: Int32
