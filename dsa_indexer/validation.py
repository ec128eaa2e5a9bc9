"""Refuses bad arguments before anything is launched. It looks at metadata only, never at a tensor's contents."""

from typing import Any

import torch
from torch import Tensor

from dsa_indexer.call import Call
from dsa_indexer.plan import MAX_COLS, MAX_K, MAX_ROWS

SCORE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
INDEX_DTYPES = (torch.int32, torch.int64)
INT32_MAX = 2**31 - 1


def validate(call: Call) -> int:
    """Raise TypeError or ValueError, naming the argument, unless `call` is within the contract.

    Returns the number of rows, which is slow to read again.
    """
    scores, seq_lens, k, starts, next_n, compress_ratio, _, ties, offsets, page_table, page_size = call
    require_tensor("scores", scores, SCORE_DTYPES, None)
    shape, device = scores.shape, scores.device
    if len(shape) != 2:
        raise ValueError(f"scores must have shape [rows, cols], got {list(shape)}")
    rows, cols = shape
    if rows > MAX_ROWS or cols > MAX_COLS:
        raise ValueError(f"scores may have at most {MAX_ROWS} rows and {MAX_COLS} columns, got {list(shape)}")
    require_int("k", k, MAX_K)
    if not (type(next_n) is type(compress_ratio) is int and next_n == compress_ratio == 1):  # spares the usual call
        require_int("next_n", next_n, INT32_MAX)
        require_int("compress_ratio", compress_ratio, INT32_MAX)
    if ties not in ("first", "last"):
        raise ValueError(f"ties must be 'first' or 'last', got {ties!r}")
    batch = _count_requests(seq_lens, rows, next_n, device)
    if starts is not None:
        _require_row_vector("starts", starts, rows, device)
    if offsets is not None:
        _require_row_vector("offsets", offsets, rows, device)
    if page_table is not None or page_size is not None:
        _require_pages(page_table, page_size, rows, batch, device)
    return rows


def validate_written(
    call: Call,
    rows: int,
    out: Tensor | None,
    out_values: Tensor | None,
    out_counts: Tensor | None,
    workspace: Tensor | None,
) -> list[Tensor]:
    """Check the caller's tensors that the call overwrites, and return those that were given."""
    scores, written = call.scores, []
    if out is not None:
        validate_buffer("out", out, (rows, call.k), torch.int32, scores)
        written.append(out)
    if out_values is not None:
        validate_buffer("out_values", out_values, (rows, call.k), scores.dtype, scores)
        written.append(out_values)
    if out_counts is not None:
        validate_buffer("out_counts", out_counts, (rows,), torch.int32, scores)
        written.append(out_counts)
    if workspace is not None:
        require_tensor("workspace", workspace, (torch.uint8,), scores.device)
        if not workspace.is_contiguous():
            raise ValueError(f"workspace must be contiguous, got strides {list(workspace.stride())}")
        written.append(workspace)
    return written


def validate_buffer(name: str, buffer: Tensor, shape: tuple[int, ...], dtype: torch.dtype, scores: Tensor) -> None:
    """Raise unless the kernel can write each element of a caller's output buffer exactly once."""
    require_tensor(name, buffer, (dtype,), scores.device)
    if buffer.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(buffer.shape)}")
    if buffer.requires_grad:
        raise ValueError(f"{name} must not require gradients, since it is overwritten: detach it")
    if not buffer.is_contiguous():
        strides = buffer.stride()
        if len(shape) == 1 or (strides[1] != 1 and shape[1] > 1) or strides[0] < shape[1]:
            raise ValueError(f"{name} must have contiguous rows that do not overlap, got strides {list(strides)}")


def require_tensor(name: str, tensor: Any, dtypes: tuple[torch.dtype, ...], device: torch.device | None) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
    if tensor.layout is not torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got layout {tensor.layout}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} must be on {device} like the other tensors, got {tensor.device}")


def require_int(name: str, value: Any, limit: int, minimum: int = 1) -> None:
    if type(value) is not int and not isinstance(value, torch.SymInt):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    if not minimum <= value <= limit:
        raise ValueError(f"{name} must be from {minimum} to {limit}, got {value}")


def _require_row_vector(name: str, vector: Tensor, rows: int, device: torch.device) -> None:
    require_tensor(name, vector, INDEX_DTYPES, device)
    if vector.shape != (rows,):
        raise ValueError(f"{name} must have shape [{rows}], one entry per row, got {list(vector.shape)}")


def _count_requests(seq_lens: Tensor | None, rows: int, next_n: int, device: torch.device) -> int:
    if seq_lens is None:
        if rows % next_n:
            raise ValueError(f"next_n must divide the {rows} rows of scores, got {next_n}")
        return rows // next_n
    require_tensor("seq_lens", seq_lens, INDEX_DTYPES, device)
    shape = seq_lens.shape
    staggered = len(shape) == 1 and shape[0] * next_n == rows
    if not staggered and not (len(shape) == 2 and shape[0] * shape[1] == rows and next_n in (1, shape[1])):
        raise ValueError(
            f"seq_lens must have shape [batch] or [batch, next_n] with batch * next_n == {rows} rows, "
            f"got {list(shape)} with next_n={next_n}"
        )
    return shape[0]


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
