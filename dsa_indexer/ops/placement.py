"""What is written for a chosen column: it may count from its start, its offset is added, and a page table applied."""

from typing import Protocol

import torch
from torch import Tensor

from dsa_indexer.ops.checks import INT32_MAX, require_int, require_row_vector
from dsa_indexer.ops.requests import entries, table_rows, validate_table
from dsa_indexer.ops.windows import RELATIVE_INDICES


class Placed(Protocol):
    """The part of any operator's call that places its columns."""

    @property
    def starts(self) -> Tensor | None: ...
    @property
    def relative(self) -> str | None: ...
    @property
    def offsets(self) -> Tensor | None: ...
    @property
    def page_table(self) -> Tensor | None: ...
    @property
    def page_size(self) -> int | None: ...
    @property
    def requests(self) -> Tensor | None: ...


def validate_placement(call: Placed, rows: int, batch: int, device: torch.device) -> None:
    """Raise TypeError or ValueError unless `call` can place the columns of `rows` rows of `batch` requests."""
    if call.offsets is not None:
        require_row_vector("offsets", call.offsets, rows, device)
    table, page_size = call.page_table, call.page_size
    if table is None and page_size is None:
        return
    if table is None or page_size is None:
        given, missing = ("page_size", "page_table") if table is None else ("page_table", "page_size")
        raise ValueError(f"{given} needs {missing} too, got {missing}=None")
    pages = validate_table("page_table", table, call.requests, rows, batch, device)
    require_int("page_size", page_size, INT32_MAX)
    if pages * page_size > INT32_MAX:
        raise ValueError(f"page_table may cover at most {INT32_MAX} positions, got {pages} pages of {page_size}")


def origins(call: Placed) -> Tensor | None:
    """The column from which each row's indices count, as int64 `[rows, 1]`, or None if all count from 0."""
    if call.starts is None or call.relative not in RELATIVE_INDICES:
        return None
    return call.starts.long().clamp(min=0)[:, None]


def from_origins(call: Placed, columns: Tensor) -> Tensor:
    """The chosen `columns` as `out_columns` gets them. Padding stays -1."""
    origin = origins(call)
    return (columns if origin is None else (columns - origin).masked_fill(columns < 0, -1)).int()


def locate(call: Placed, columns: Tensor) -> Tensor:
    """What is written for the chosen `columns`, after offsets and the page table. Padding stays -1."""
    valid, position = columns >= 0, from_origins(call, columns).long()
    if call.offsets is not None:
        position = position + call.offsets[:, None]
    if call.page_table is not None and call.page_size is not None:
        row, pages = table_rows(call.page_table, call.requests, columns.shape[0])[:, None], call.page_table.shape[1]
        valid = valid & (row >= 0) & (position >= 0) & (position < pages * call.page_size)
        if pages:
            page = entries(call.page_table, row, (position // call.page_size).clamp(0, pages - 1))
            position = page * call.page_size + position % call.page_size
    return position.masked_fill(~valid, -1).int()
