"""Refuses bad arguments before anything is launched. It looks at metadata only, never at a tensor's contents."""

import torch
from torch import Tensor

from dsa_indexer.kernels.indexer.config import DIMS, ITEM_BYTES, MAX_HEADS
from dsa_indexer.ops.checks import INT32_MAX, require_tensor
from dsa_indexer.ops.indexer.call import Call
from dsa_indexer.ops.indexer.plan import MAX_COLS, MAX_PAGE_SIZE, MAX_ROWS
from dsa_indexer.ops.requests import validate_table
from dsa_indexer.ops.windows import validate_windows

VECTOR_DTYPES = tuple(getattr(torch, name) for name in ITEM_BYTES)
WEIGHT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
PAGE_SIZES = tuple(1 << bits for bits in range(MAX_PAGE_SIZE.bit_length()))
ALIGNMENT = 16  # of every key and query, in bytes


def validate(call: Call) -> tuple[int, int]:
    """Raise TypeError or ValueError, naming the argument, unless `call` is within the contract.

    Returns the rows and columns of its scores, which are slow to read again.
    """
    queries, keys, weights, _, key_scales, key_table = call[:6]
    require_tensor("queries", queries, VECTOR_DTYPES, None)
    shape, device = queries.shape, queries.device
    if len(shape) != 3 or not 1 <= shape[1] <= MAX_HEADS or shape[2] not in DIMS:
        raise ValueError(
            f"queries must have shape [rows, heads, dim] with 1 to {MAX_HEADS} heads and a dim in {DIMS}, "
            f"got {list(shape)}"
        )
    rows, heads, dim = shape
    if weights is not None:
        require_tensor("weights", weights, WEIGHT_DTYPES, device)
        if weights.shape != (rows, heads):
            raise ValueError(f"weights must have shape [rows={rows}, heads={heads}], got {list(weights.shape)}")
    batch = validate_windows(call, rows, device)
    if call.relative is not None and call.relative != "lengths":
        raise ValueError(f"relative must be None or 'lengths', since scores have no indices, got {call.relative!r}")

    require_tensor("keys", keys, (queries.dtype,), device)
    shape = keys.shape
    if key_table is None:
        if len(shape) != 2 or shape[1] != dim:
            raise ValueError(f"keys must have shape [cols, dim={dim}] without a key_table, got {list(shape)}")
        if call.requests is not None:
            raise ValueError("requests needs key_table too, got key_table=None")
        cols = shape[0]
    else:
        _require_pages(shape, dim)
        cols = validate_table("key_table", key_table, call.requests, rows, batch, device) * shape[1]
    if rows > MAX_ROWS or cols > MAX_COLS:
        raise ValueError(
            f"there may be at most {MAX_ROWS} rows of queries and {MAX_COLS} keys for each, got {rows} and {cols}"
        )
    if not keys.is_contiguous():
        _require_readable_in_place(keys)
    if key_scales is not None:
        require_tensor("key_scales", key_scales, (torch.float32,), device)
        if key_scales.shape != shape[:-1]:
            raise ValueError(
                f"key_scales must have shape {list(shape[:-1])}, one for each key, got {list(key_scales.shape)}"
            )
    return rows, cols


def require_aligned(keys: Tensor) -> None:
    """Apart from the other checks, since a traced tensor has no address."""
    if keys.data_ptr() % ALIGNMENT:
        raise ValueError(f"keys must start on {ALIGNMENT} bytes to be read in place, got address {keys.data_ptr():#x}")


def has_aligned_strides(vectors: Tensor) -> bool:
    """Whether each vector is contiguous, and a whole number of 16 bytes from the first."""
    (*strides, last), items = vectors.stride(), ALIGNMENT // vectors.itemsize
    if last == 1 and not (strides[0] % items or strides[-1] % items):
        return True
    return last == 1 and all(
        size == 1 or stride % items == 0 for size, stride in zip(vectors.shape, strides, strict=False)
    )


def _require_pages(keys_shape: torch.Size, dim: int) -> None:
    if len(keys_shape) != 3 or keys_shape[2] != dim or keys_shape[1] not in PAGE_SIZES:
        raise ValueError(
            f"keys must have shape [pages, keys per page, dim={dim}] with a key_table, and a page a power of two of "
            f"keys up to {MAX_PAGE_SIZE}, got {list(keys_shape)}"
        )
    if keys_shape[0] > INT32_MAX:
        raise ValueError(f"keys may have at most {INT32_MAX} pages, got {keys_shape[0]}")


def _require_readable_in_place(keys: Tensor) -> None:
    if not has_aligned_strides(keys):
        raise ValueError(
            f"keys are read in place, so each must be contiguous and their strides multiples of {ALIGNMENT} bytes, got "
            f"strides {list(keys.stride())} of {keys.dtype}. A server's page holds all its keys, then all their scales."
        )
