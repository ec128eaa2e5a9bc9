"""The contract of `score`'s inputs, which `index` and the backward pass share."""

import torch
from torch import Tensor

from dsa_indexer.kernels.score.config import (
    DIMS,
    KEY_ITEM_BYTES,
    MAX_HEADS,
    MAX_KEYS,
    MAX_PAGE_SIZE,
    MAX_QUERY_ROWS,
    MX_GROUP_ITEMS,
)
from dsa_indexer.ops.arguments import INDEX_DTYPES, INT32_MAX, ArgumentValueError, require_tensor
from dsa_indexer.ops.calls import ScoreCall, result_shape
from dsa_indexer.ops.paging import validate_table
from dsa_indexer.ops.score.launch import KEY_ALIGNMENT, has_aligned_strides
from dsa_indexer.ops.score.widening import MXFP4_DTYPE
from dsa_indexer.ops.windows import validate_windows

VECTOR_DTYPES = tuple(getattr(torch, name) for name in KEY_ITEM_BYTES)
WEIGHT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
PAGE_SIZES = tuple(1 << bits for bits in range(MAX_PAGE_SIZE.bit_length()))


def validate_score(call: ScoreCall) -> tuple[int, int]:
    """Raise a `Refusal` that names the argument, unless `call` is within the contract. Return its scores' shape."""
    queries, keys, weights, _, key_scales, key_table = call[:6]
    require_tensor("queries", queries, VECTOR_DTYPES, None)
    shape = queries.shape
    device = queries.device
    if len(shape) != 3 or not 1 <= shape[1] <= MAX_HEADS or shape[2] not in DIMS:
        raise ArgumentValueError(
            f"queries must have shape [rows, heads, dim] with 1 to {MAX_HEADS} heads and a dim in {DIMS}, "
            f"got {list(shape)}"
        )
    rows, heads, dim = shape
    if weights is not None:
        require_tensor("weights", weights, WEIGHT_DTYPES, device)
        if weights.shape != (rows, heads):
            raise ArgumentValueError(f"weights must have shape [rows={rows}, heads={heads}], got {list(weights.shape)}")
    batch = validate_windows(call, rows, device)
    if call.relative is not None and call.relative != "lengths":
        raise ArgumentValueError(
            f"relative must be None or 'lengths', since scores have no indices, got {call.relative!r}"
        )

    key_dtypes = (queries.dtype, MXFP4_DTYPE) if queries.dtype is torch.float8_e4m3fn else (queries.dtype,)
    require_tensor("keys", keys, key_dtypes, device)
    shape = keys.shape
    items, items_text = (dim // 2, f"dim / 2={dim // 2}") if keys.dtype is MXFP4_DTYPE else (dim, f"dim={dim}")
    if key_table is None:
        if len(shape) != 2 or shape[1] != items:
            raise ArgumentValueError(
                f"keys must have shape [cols, {items_text}] without a key_table, got {list(shape)}"
            )
        if call.requests is not None:
            raise ArgumentValueError("requests needs key_table too, got key_table=None")
        cols = shape[0]
    else:
        _require_pages(shape, items, items_text)
        cols = validate_table("key_table", key_table, call.requests, rows, batch, device) * shape[1]
    if rows > MAX_QUERY_ROWS or cols > MAX_KEYS:
        raise ArgumentValueError(
            f"there may be at most {MAX_QUERY_ROWS} rows of queries and {MAX_KEYS} keys for each, got {rows} and {cols}"
        )
    if not keys.is_contiguous():
        _require_readable_in_place(keys)
    if keys.dtype is MXFP4_DTYPE:
        _require_exponents(key_scales, keys, dim // MX_GROUP_ITEMS)
    elif key_scales is not None:
        require_tensor("key_scales", key_scales, (torch.float32,), device)
        if key_scales.shape != shape[:-1]:
            raise ArgumentValueError(
                f"key_scales must have shape {list(shape[:-1])}, one for each key, got {list(key_scales.shape)}"
            )
    if call.columns is not None:
        _require_columns(call.columns, rows, device)
    return result_shape(call)


def _require_exponents(key_scales: Tensor | None, keys: Tensor, groups: int) -> None:
    if key_scales is None:
        raise ArgumentValueError("MXFP4 keys need key_scales, one of torch.float8_e8m0fnu for every 32 items")
    require_tensor("key_scales", key_scales, (torch.float8_e8m0fnu,), keys.device)
    shape = [*keys.shape[:-1], groups]
    if list(key_scales.shape) != shape:
        raise ArgumentValueError(f"key_scales must have shape {shape}, one for 32 items, got {list(key_scales.shape)}")
    if keys.numel() and not has_aligned_strides(key_scales, groups):
        raise ArgumentValueError(
            f"key_scales are read in place, so each key's must be contiguous and their strides multiples of {groups}, "
            f"got strides {list(key_scales.stride())}"
        )


def _require_columns(columns: Tensor, rows: int, device: torch.device) -> None:
    require_tensor("columns", columns, INDEX_DTYPES, device)
    if columns.dim() != 2 or columns.shape[0] != rows or columns.shape[1] > MAX_KEYS:
        raise ArgumentValueError(
            f"columns must have shape [rows={rows}, n] with n up to {MAX_KEYS}, got {list(columns.shape)}"
        )


def _require_pages(keys_shape: torch.Size, items: int, items_text: str) -> None:
    if len(keys_shape) != 3 or keys_shape[2] != items or keys_shape[1] not in PAGE_SIZES:
        raise ArgumentValueError(
            f"keys must have shape [pages, keys per page, {items_text}] with a key_table, and a page a power of two of "
            f"keys up to {MAX_PAGE_SIZE}, got {list(keys_shape)}"
        )
    if keys_shape[0] > INT32_MAX:
        raise ArgumentValueError(f"keys may have at most {INT32_MAX} pages, got {keys_shape[0]}")


def _require_readable_in_place(keys: Tensor) -> None:
    if not has_aligned_strides(keys):
        raise ArgumentValueError(
            f"keys are read in place, so each must be contiguous and their strides multiples of {KEY_ALIGNMENT} "
            f"bytes, got strides {list(keys.stride())} of {keys.dtype}. A server's page holds all its keys, then all "
            "their scales."
        )
