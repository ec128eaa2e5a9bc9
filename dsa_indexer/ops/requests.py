"""Which row of a page table or a key table each row uses: its own, its request's, or the one that `requests` names."""

import torch
from torch import Tensor

from dsa_indexer.ops.checks import INDEX_DTYPES, INT32_MAX, require_tensor


def validate_table(
    name: str, table: Tensor, requests: Tensor | None, rows: int, batch: int, device: torch.device
) -> int:
    """Raise TypeError or ValueError unless `table` serves `rows` rows of `batch` requests. Returns its width."""
    require_tensor(name, table, INDEX_DTYPES, device)
    shape = table.shape
    if requests is None:
        if len(shape) != 2 or (shape[0] != batch and shape[0] != rows):
            raise ValueError(
                f"{name} must have shape [batch={batch}, pages] or [rows={rows}, pages], got {list(shape)}"
            )
        return shape[1]
    if len(shape) != 2 or shape[0] > INT32_MAX:
        raise ValueError(f"{name} must have shape [n, pages] with n at most {INT32_MAX}, got {list(shape)}")
    require_tensor("requests", requests, INDEX_DTYPES, device)
    named = requests.shape
    if len(named) != 1 or (named[0] != batch and named[0] != rows):
        raise ValueError(f"requests must have shape [batch={batch}] or [rows={rows}], got {list(named)}")
    return shape[1]


def table_rows(table: Tensor, requests: Tensor | None, rows: int) -> Tensor:
    """For each of `rows` rows, which row of `table` it uses, as int64, or -1 if `requests` names none."""
    owners = table.shape[0] if requests is None else requests.shape[0]
    owner = torch.arange(rows, device=table.device) // (rows // owners if rows else 1)
    if requests is None:
        return owner
    named = requests[owner].long()
    return named.where((named >= 0) & (named < table.shape[0]), -1)


def entries(table: Tensor, row: Tensor, column: Tensor) -> Tensor:
    """`table[row, column]` as int64, and -1 where `row` is -1. Every column must exist."""
    if not table.shape[0]:
        return torch.full_like(row + column, -1)
    return table[row, column].long().where(row >= 0, -1)
