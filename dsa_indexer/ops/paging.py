"""Which row of a page table or a key table each row uses: its own, its request's, or the one that `requests` names."""

from typing import Protocol

import torch
from torch import Tensor

from dsa_indexer.ops.arguments import (
    INDEX_DTYPES,
    INT32_MAX,
    ArgumentValueError,
    require_int,
    require_row_vector,
    require_tensor,
)
from dsa_indexer.ops.windows import RELATIVE_INDICES


def validate_table(
    name: str, table: Tensor, requests: Tensor | None, rows: int, batch: int, device: torch.device
) -> int:
    """Raise TypeError or ValueError unless `table` serves `rows` rows of `batch` requests. Returns its width."""
    require_tensor(name, table, INDEX_DTYPES, device)
    shape = table.shape
    if requests is None:
        if len(shape) != 2 or (shape[0] != batch and shape[0] != rows):
            raise ArgumentValueError(
                f"{name} must have shape [batch={batch}, pages] or [rows={rows}, pages], got {list(shape)}"
            )
        return shape[1]
    if len(shape) != 2 or shape[0] > INT32_MAX:
        raise ArgumentValueError(f"{name} must have shape [n, pages] with n at most {INT32_MAX}, got {list(shape)}")
    require_tensor("requests", requests, INDEX_DTYPES, device)
    named = requests.shape
    if len(named) != 1 or (named[0] != batch and named[0] != rows):
        raise ArgumentValueError(f"requests must have shape [batch={batch}] or [rows={rows}], got {list(named)}")
    return shape[1]


def table_rows(table: Tensor, requests: Tensor | None, rows: int) -> Tensor:
    """Return the row of `table` that each of `rows` rows uses, as int64, or -1 if `requests` names none."""
    owners = table.shape[0] if requests is None else requests.shape[0]
    owner = torch.arange(rows, device=table.device) // (rows // owners if rows else 1)
    if requests is None:
        return owner
    named = requests[owner].long()
    return named.where((named >= 0) & (named < table.shape[0]), -1)


def entries(table: Tensor, row: Tensor, column: Tensor) -> Tensor:
    """Look up `table[row, column]` as int64, with -1 for a `row` of -1 or an empty table. Other columns must exist."""
    if not table.numel():
        return torch.full_like(row + column, -1)
    return table[row, column].long().where(row >= 0, -1)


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
        raise ArgumentValueError(f"{given} needs {missing} too, got {missing}=None")
    pages = validate_table("page_table", table, call.requests, rows, batch, device)
    require_int("page_size", page_size, INT32_MAX)
    if pages * page_size > INT32_MAX:
        raise ArgumentValueError(
            f"page_table may cover at most {INT32_MAX} positions, got {pages} pages of {page_size}"
        )


def origins(call: Placed) -> Tensor | None:
    """Return the column from which each row's indices count, as int64 `[rows, 1]`, or None if all count from 0."""
    if call.starts is None or call.relative not in RELATIVE_INDICES:
        return None
    return call.starts.long().clamp(min=0)[:, None]


def from_origins(call: Placed, columns: Tensor) -> Tensor:
    """Return the chosen `columns` as `out_columns` gets them. Padding stays -1."""
    origin = origins(call)
    return (columns if origin is None else (columns - origin).masked_fill(columns < 0, -1)).int()


def locate(call: Placed, columns: Tensor) -> Tensor:
    """Return what is written for the chosen `columns`, after offsets and the page table. Padding stays -1."""
    valid, position = columns >= 0, from_origins(call, columns).long()
    if call.offsets is not None:
        position = position + call.offsets[:, None]
    if call.page_table is not None and call.page_size is not None:
        row, pages = table_rows(call.page_table, call.requests, columns.shape[0])[:, None], call.page_table.shape[1]
        valid = valid & (row >= 0) & (position >= 0) & (position < pages * call.page_size)
        if pages:
            page = entries(call.page_table, row, (position // call.page_size).clamp(0, pages - 1))
            valid = valid & (page >= 0) & (page <= INT32_MAX)  # so that the product cannot wrap either
            position = page * call.page_size + position % call.page_size
    return position.where(valid & (position >= 0) & (position <= INT32_MAX), -1).int()
