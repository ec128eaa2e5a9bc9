"""The output stage's run-time arguments, and how the host function of `top_k` or `index` reads them.

Strides count bytes, and an address of 0 means that a tensor is absent.
"""

from typing import NamedTuple

from cutlass import Boolean, Int32, Int64

from dsa_indexer.kernels.primitives import tables
from dsa_indexer.kernels.primitives.ffi import INDEX_DTYPES, INT32_MAX, Argument, Reader, TensorView
from dsa_indexer.kernels.primitives.memory import VECTOR_BYTES
from dsa_indexer.kernels.primitives.tables import Divisor, Requests, Table

SLOTS_PER_VECTOR = 4


class Paging(NamedTuple):
    table: Table  # its rows are contiguous
    rows_per_request: Divisor
    page_size: Divisor  # of 0 without paging
    covered: Int32  # positions that a row of the table maps
    plain: Int32  # 1 for an int32 table, a page size that is a power of two, and indices in whole, aligned vectors
    requests: Requests


class OutputParams(NamedTuple):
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


def read_outputs(
    reader: Reader,
    *,
    dtype: str,
    rows: Int64,
    batch: Int64,
    k: Int32,
    relative: Boolean,
    requests: TensorView,
    offsets: Argument,
    page_table: Argument,
    page_size: Argument,
    drop_masked: Argument,
    out: Argument,
    out_values: Argument,
    out_counts: Argument,
    out_columns: Argument,
) -> OutputParams:
    """Read where `rows` rows of k slots go, and how their columns are placed. The values have `dtype`."""
    indices = reader.buffer(out, "int32", rows, k)
    reader.require(indices.present)
    values = reader.buffer(out_values, dtype, rows, k)
    counts = reader.buffer(out_counts, "int32", rows)
    columns = reader.buffer(out_columns, "int32", rows, k)
    shifts = reader.tensor(offsets, INDEX_DTYPES)
    reader.require(shifts.has_shape(rows), when=shifts.present)
    drops = reader.flag(drop_masked)

    aligned = (indices.address % VECTOR_BYTES == 0) & (indices.strides[0] % SLOTS_PER_VECTOR == 0)
    whole_vectors = aligned & (k % SLOTS_PER_VECTOR == 0)
    paging = _read_paging(reader, page_table, page_size, requests, rows, batch, whole_vectors)
    moves_columns = shifts.present | (paging.page_size.divisor != 0) | relative | (drops != 0)
    has_more_outputs = values.present | counts.present | columns.present
    return OutputParams(
        indices=indices.address,
        indices_stride=tables.table_of(indices).row_stride,
        plain=Int32(whole_vectors & ~moves_columns & ~has_more_outputs),
        values=values.address,
        values_stride=tables.table_of(values).row_stride,
        counts=counts.address,
        offsets=tables.table_of(shifts),
        paging=paging,
        columns=columns.address,
        columns_stride=tables.table_of(columns).row_stride,
        relative=Int32(relative),
        drop_masked=drops,
    )


def _read_paging(
    reader: Reader,
    page_table: Argument,
    page_size: Argument,
    requests: TensorView,
    rows: Int64,
    batch: Int64,
    whole_vectors: Boolean,
) -> Paging:
    table = reader.tensor(page_table, INDEX_DTYPES)
    size = reader.positive(page_size, optional=True)
    reader.require(table.present == (size != 0))
    named, rows_per_request = tables.read_requests(reader, table, requests, rows, batch)
    pages = table.shape[1]
    covered = pages * Int64(size)
    reader.require((pages <= INT32_MAX) & (covered <= INT32_MAX))
    reader.require(table.strides[1] == 1, when=pages > 1)
    is_power_of_two = (size & (size - 1)) == 0
    return Paging(
        table=tables.table_of(table),
        rows_per_request=tables.make_divisor(rows_per_request),
        page_size=tables.make_divisor(size),
        covered=Int32(covered),
        plain=Int32(whole_vectors & (table.item_bytes == 4) & is_power_of_two),
        requests=named,
    )
