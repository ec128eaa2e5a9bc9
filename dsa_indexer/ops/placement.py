"""What is written for a chosen column: its offset is added, and then a page table is applied."""

from typing import Protocol

import torch
from torch import Tensor

from dsa_indexer.ops.checks import INDEX_DTYPES, INT32_MAX, require_int, require_row_vector, require_tensor


class Placed(Protocol):
    """The part of any operator's call that places its columns."""

    @property
    def offsets(self) -> Tensor | None: ...
    @property
    def page_table(self) -> Tensor | None: ...
    @property
    def page_size(self) -> int | None: ...


def validate_placement(call: Placed, rows: int, batch: int, device: torch.device) -> None:
    """Raise TypeError or ValueError unless `call` can place the columns of `rows` rows of `batch` requests."""
    if call.offsets is not None:
        require_row_vector("offsets", call.offsets, rows, device)
    if call.page_table is not None or call.page_size is not None:
        _require_pages(call.page_table, call.page_size, rows, batch, device)


def locate(call: Placed, columns: Tensor) -> Tensor:
    """What is written for the chosen `columns`, after offsets and the page table. Padding stays -1."""
    valid, position = columns >= 0, columns.long()
    if call.offsets is not None:
        position = position + call.offsets[:, None]
    if call.page_table is not None and call.page_size is not None:
        (requests, pages), rows = call.page_table.shape, columns.shape[0]
        valid = valid & (position >= 0) & (position < pages * call.page_size)
        if requests and pages:
            request = torch.arange(rows, device=columns.device) // (rows // requests)
            page = call.page_table[request[:, None], (position // call.page_size).clamp(0, pages - 1)]
            position = page.long() * call.page_size + position % call.page_size
    return position.masked_fill(~valid, -1).int()


def _require_pages(table: Tensor | None, page_size: int | None, rows: int, batch: int, device: torch.device) -> None:
    if table is None or page_size is None:
        given, missing = ("page_size", "page_table") if table is None else ("page_table", "page_size")
        raise ValueError(f"{given} needs {missing} too, got {missing}=None")
    require_tensor("page_table", table, INDEX_DTYPES, device)
    require_int("page_size", page_size, INT32_MAX)
    shape = table.shape
    if len(shape) != 2 or (shape[0] != batch and shape[0] != rows):
        raise ValueError(
            f"page_table must have shape [batch={batch}, pages] or [rows={rows}, pages], got {list(shape)}"
        )
    if shape[1] * page_size > INT32_MAX:
        raise ValueError(f"page_table may cover at most {INT32_MAX} positions, got {shape[1]} pages of {page_size}")
