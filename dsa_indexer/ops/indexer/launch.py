"""Runs a validated CUDA call: plan, find the binary, pass the arguments. Every microsecond here is the caller's."""

import functools
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_indexer.jit import cache
from dsa_indexer.kernels.indexer.config import ITEM_BYTES, Config
from dsa_indexer.ops.indexer import plan
from dsa_indexer.ops.indexer.call import Call, count_key_sets, shape_of
from dsa_indexer.ops.indexer.validation import ALIGNMENT, has_aligned_strides
from dsa_indexer.ops.planned import Planned
from dsa_indexer.ops.tables import NO_LENGTHS, NO_TABLE, pack_lengths, pack_table
from dsa_indexer.ops.target import target_of

_DTYPE_NAMES = {getattr(torch, name): name for name in ITEM_BYTES}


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
    if not out.numel() or (from_start and 0 in shape_of(call)):
        return
    call = readable(call)
    prepare(call, masks, config, sms, min_length, from_start).run(call, out)


def readable(call: Call) -> Call:
    """With a copy of the queries, if the kernel cannot read them in place."""
    if reads_in_place(call.queries):
        return call
    return call._replace(queries=call.queries.clone(memory_format=torch.contiguous_format))


def reads_in_place(queries: Tensor) -> bool:
    return not queries.data_ptr() % ALIGNMENT and (queries.is_contiguous() or has_aligned_strides(queries))


class Launcher(NamedTuple):
    """All of a launch but its addresses. It serves any tensors with the same shapes, strides, dtypes and device."""

    kernel: cache.Kernel
    arguments: tuple[int, ...]

    def run(self, call: Call, out: Tensor) -> None:
        """Passes the parameters of kernels/indexer/entry.py, by position since keywords cost host time."""
        self.kernel(out, *addresses(call), *self.arguments)


def addresses(call: Call) -> tuple[int, ...]:
    queries, keys, weights, lengths, scales, table, starts, _, _, requests, _ = call
    return (
        queries.data_ptr(),
        0 if weights is None else weights.data_ptr(),
        keys.data_ptr() or queries.data_ptr(),  # TMA wants an address even for a cache with no pages
        0 if scales is None else scales.data_ptr(),
        0 if table is None else table.data_ptr(),
        0 if lengths is None else lengths.data_ptr(),
        0 if starts is None else starts.data_ptr(),
        0 if requests is None else requests.data_ptr(),
    )


def prepare(
    call: Call,
    masks: bool,
    config: Config | None = None,
    sms: int | None = None,
    min_length: int = 1,
    from_start: bool = False,
) -> Launcher:
    """For a call that has rows and columns, and queries that are read in place. The arguments are `launch`'s."""
    assert not (masks and from_start), "the -inf would go around the windows' own columns"
    planned, arguments = pack(call, config, sms, min_length, masks, from_start)
    return Launcher(planned.kernel, arguments)


def pack(
    call: Call, config: Config | None, sms: int | None, min_length: int, masks: bool = False, from_start: bool = False
) -> tuple[Planned[Config, plan.Grid], tuple[int, ...]]:
    """The plan, and the parameters that follow the `addresses`."""
    queries, keys, weights, seq_lens, key_scales, key_table, starts, next_n, compress_ratio, requests, relative = call
    (rows, heads, dim), (queries_row_stride, queries_head_stride, _) = queries.shape, queries.stride()
    weights_row_stride, weights_head_stride, weights_bytes = _layout(weights)
    bf16_weights = weights is not None and weights.dtype is torch.bfloat16
    if key_table is None:
        (page_size, _), (keys_stride, _) = keys.shape, keys.stride()
        _, scales_stride, scales_bytes = NO_TABLE if key_scales is None else pack_table(key_scales)
        pages, cols, rows_per_request, keys_page_stride, scales_page_stride = 1, page_size, rows, 0, 0
        table_rows = 0
    else:
        (pages, page_size, _), (keys_page_stride, keys_stride, _) = keys.shape, keys.stride()
        scales_page_stride, scales_stride, scales_bytes = _layout(key_scales)
        table_rows, table_width = key_table.shape
        cols, rows_per_request = table_width * page_size, rows // (table_rows if requests is None else len(requests))
    # TMA wants aligned strides even where it will not use them.
    keys_page_stride, keys_stride = keys_page_stride if pages > 1 else dim, keys_stride if page_size > 1 else dim
    page_shift = page_size.bit_length() - 1
    table_row_stride, table_column_stride, table_bytes = _layout(key_table)
    _, lengths_stride, lengths_bytes, draft_stride, rows_per_length, staggered = (
        NO_LENGTHS if seq_lens is None else pack_lengths(seq_lens, next_n)
    )
    _, starts_stride, starts_bytes = NO_TABLE if starts is None else pack_table(starts)
    _, requests_stride, requests_bytes = NO_TABLE if requests is None else pack_table(requests)

    planned = _plan(
        rows, rows_per_request, cols, heads, dim, queries.dtype, None if key_table is None else page_size,
        queries.get_device(), config, sms, is_extended(call),
    )  # fmt: skip
    arguments = (
        cols, masks, from_start, min_length,
        queries_row_stride, queries_head_stride, heads,
        weights_row_stride, weights_head_stride, weights_bytes, bf16_weights,
        keys_page_stride, keys_stride, pages, page_size, page_shift,
        scales_page_stride, scales_stride, scales_bytes,
        table_row_stride, table_column_stride, table_bytes,
        lengths_stride, lengths_bytes, draft_stride, rows_per_length, staggered, compress_ratio,
        starts_stride, starts_bytes,
        requests_stride, requests_bytes, table_rows, relative is not None,
        *planned.grid,
    )  # fmt: skip
    return planned, arguments


def is_extended(call: Call) -> bool:
    """Whether it needs an extended binary. Without starts, `relative` changes nothing."""
    return call.requests is not None or (call.relative is not None and call.starts is not None)


def describe(call: Call) -> str:
    """Which kernel runs `call`, and on which GPU."""
    return f"kernel {config_for(call).label} on {torch.cuda.get_device_name(call.queries.device)}"


def config_for(call: Call) -> Config:
    (rows, heads, dim), device, table = call.queries.shape, call.queries.device, call.key_table
    layout = plan.layout_of(None if table is None else call.keys.shape[1])
    rows_per_request = rows // max(count_key_sets(call), 1)
    config = plan.choose(_DTYPE_NAMES[call.queries.dtype], dim, heads, layout, rows_per_request, target_of(device).arch)
    return replace(config, extended=is_extended(call))


@functools.lru_cache(maxsize=4096)
def _plan(
    rows: int, rows_per_request: int, cols: int, heads: int, dim: int, dtype: torch.dtype, page_size: int | None,
    device: int, config: Config | None, sms: int | None, extended: bool,
) -> Planned[Config, plan.Grid]:  # fmt: skip
    """Blocks never wait for each other, so a plan for the whole GPU is also right on a part of it."""
    target, layout = target_of(device), plan.layout_of(page_size)
    config = config or plan.choose(_DTYPE_NAMES[dtype], dim, heads, layout, rows_per_request, target.arch)
    if extended:
        config = replace(config, extended=True)
    return Planned(config, plan.lay_out(config, rows, rows_per_request, cols, sms or target.sms))


def _layout(matrix: Tensor | None) -> tuple[int, ...]:
    """Both strides and the item bytes."""
    return (0, 0, 0) if matrix is None else (*matrix.stride(), matrix.itemsize)
