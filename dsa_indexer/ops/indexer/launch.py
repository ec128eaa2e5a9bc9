"""Runs a validated CUDA call: plan, find the binary, pass the arguments. Every microsecond here is the caller's."""

import functools

import torch
from torch import Tensor

from dsa_indexer.jit import cache
from dsa_indexer.kernels.indexer.config import ITEM_BYTES, Config
from dsa_indexer.ops.indexer import plan
from dsa_indexer.ops.indexer.call import Call, shape_of
from dsa_indexer.ops.indexer.validation import ALIGNMENT, has_aligned_strides
from dsa_indexer.ops.tables import NO_LENGTHS, NO_TABLE, pack_lengths, pack_table
from dsa_indexer.ops.target import target_of

_DTYPE_NAMES = {getattr(torch, name): name for name in ITEM_BYTES}
_ABSENT = (0, 0, 0, 0)


def launch(
    call: Call,
    out: Tensor,
    masks: bool = False,
    config: Config | None = None,
    sms: int | None = None,
    min_length: int = 1,
    from_start: bool = False,
) -> None:
    """Write the windows of `out` on the current stream, and if it `masks`, -inf around them.

    Windows under `min_length` may be left unwritten. With `from_start`, each goes to the front of its row, and `out`
    may have any width. The gate picks the config, which must be of the keys' layout, and plans for fewer SMs.
    """
    query_vectors, key_vectors, weight_matrix, seq_lens, key_scales, key_table, start_table, next_n, compress_ratio = (
        call
    )
    (rows, cols), (_, heads, dim) = out.shape, query_vectors.shape
    if from_start:
        assert not masks, "the -inf would go around the windows' own columns"
        _, cols = shape_of(call)
    if not rows or not cols:
        return
    if query_vectors.data_ptr() % ALIGNMENT or not (
        query_vectors.is_contiguous() or has_aligned_strides(query_vectors)
    ):
        query_vectors = query_vectors.clone(memory_format=torch.contiguous_format)
    queries, (queries_row_stride, queries_head_stride, _) = query_vectors.data_ptr(), query_vectors.stride()
    weights, weights_row_stride, weights_head_stride, weights_bytes = _pack_matrix(weight_matrix)
    bf16_weights = weights_bytes == 2 and weight_matrix is not None and weight_matrix.dtype is torch.bfloat16

    if key_table is None:
        pages, page_size, rows_per_request, (keys_stride, _) = 1, cols, rows, key_vectors.stride()
        scales, scales_stride, scales_bytes = NO_TABLE if key_scales is None else pack_table(key_scales)
        keys_page_stride = scales_page_stride = 0
    else:
        (pages, page_size, _), (keys_page_stride, keys_stride, _) = key_vectors.shape, key_vectors.stride()
        scales, scales_page_stride, scales_stride, scales_bytes = _pack_matrix(key_scales)
        rows_per_request = rows // key_table.shape[0]
    # TMA wants an address and aligned strides even where it will not use them: with no pages, or only one.
    keys = key_vectors.data_ptr() if pages else queries
    keys_page_stride, keys_stride = keys_page_stride if pages > 1 else dim, keys_stride if page_size > 1 else dim
    page_shift = page_size.bit_length() - 1
    table, table_row_stride, table_column_stride, table_bytes = _pack_matrix(key_table)
    lengths, lengths_stride, lengths_bytes, draft_stride, rows_per_length, staggered = (
        NO_LENGTHS if seq_lens is None else pack_lengths(seq_lens, next_n)
    )
    starts, starts_stride, starts_bytes = NO_TABLE if start_table is None else pack_table(start_table)

    kernel, grid = _prepare(
        rows, rows_per_request, cols, heads, dim, query_vectors.dtype, None if key_table is None else page_size,
        out.get_device(), config, sms,
    )  # fmt: skip
    kernel(  # the parameters of kernels/indexer/entry.py, by position since keywords cost host time
        out, cols, masks, from_start, min_length,
        queries, queries_row_stride, queries_head_stride, heads,
        weights, weights_row_stride, weights_head_stride, weights_bytes, bf16_weights,
        keys, keys_page_stride, keys_stride, pages, page_size, page_shift,
        scales, scales_page_stride, scales_stride, scales_bytes,
        table, table_row_stride, table_column_stride, table_bytes,
        lengths, lengths_stride, lengths_bytes, draft_stride, rows_per_length, staggered, compress_ratio,
        starts, starts_stride, starts_bytes,
        *grid,
    )  # fmt: skip


def describe(call: Call) -> str:
    """Which kernel runs `call`, and on which GPU."""
    (rows, heads, dim), device, table = call.queries.shape, call.queries.device, call.key_table
    layout = plan.layout_of(None if table is None else call.keys.shape[1])
    rows_per_request = rows if table is None else rows // max(len(table), 1)
    config = plan.choose(_DTYPE_NAMES[call.queries.dtype], dim, heads, layout, rows_per_request, target_of(device).arch)
    return f"kernel {config.label} on {torch.cuda.get_device_name(device)}"


@functools.lru_cache(maxsize=4096)
def _prepare(
    rows: int, rows_per_request: int, cols: int, heads: int, dim: int, dtype: torch.dtype, page_size: int | None,
    device: int, config: Config | None, sms: int | None,
) -> tuple[cache.Kernel, plan.Grid]:  # fmt: skip
    """Blocks never wait for each other, so a plan for the whole GPU is also right on a part of it."""
    target, layout = target_of(device), plan.layout_of(page_size)
    config = config or plan.choose(_DTYPE_NAMES[dtype], dim, heads, layout, rows_per_request, target.arch)
    return cache.load(config), plan.lay_out(config, rows, rows_per_request, cols, sms or target.sms)


def _pack_matrix(matrix: Tensor | None) -> tuple[int, ...]:
    """The address, both strides and the item bytes."""
    return _ABSENT if matrix is None else (matrix.data_ptr(), *matrix.stride(), matrix.itemsize)
