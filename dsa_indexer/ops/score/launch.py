"""From a model's sizes to the scorer's configs, and from a shape to its grid. No DSL and no torch in here."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_indexer.jit import cache
from dsa_indexer.kernels.archs import ARCHS, DRIVER_SHARED_BYTES, check_can_imitate
from dsa_indexer.kernels.score.config import (
    FP8,
    KEY_ITEM_BYTES,
    MAX_CHAIN,
    MMA_KEYS,
    WARPGROUP_THREADS,
    Layout,
    Mma,
    ScoreConfig,
    fixed_bytes,
    query_tile_bytes,
)
from dsa_indexer.ops.calls import ScoreCall, count_key_sets, shape_of
from dsa_indexer.ops.device import target_of
from dsa_indexer.ops.planned import Planned
from dsa_indexer.ops.tables import NO_LENGTHS, NO_TABLE, pack_lengths, pack_table

MAX_SCORE_ROWS = 2**28
KEY_ALIGNMENT = 16  # of every key and query, in bytes
MAX_PAGE_SIZE = 256

_NATIVE_FP8_MMA_SYNC = ("sm_89", "sm_120a", "sm_121a")  # elsewhere ptxas would widen both operands at every use
_RING_BYTES = 64 * 1024  # keeps memory busy. With more in flight, every other load of the SM waits for longer.
_MAX_WAVE_COST = 2**30  # the kernel sums a wave's key tiles in 32 bits


class ScoreGrid(NamedTuple):
    """The last arguments of the kernel's entry point. kernels/indexer/arguments.py explains them."""

    rows_per_request: int
    query_tiles: int
    row_tiles_per_request: int
    row_tiles: int
    row_tiles_per_wave: int
    blocks_per_wave: int
    waves: int
    stages: int
    item_cost: int


def layout_of(page_size: int | None) -> Layout:
    return "packed" if page_size is None else "paged" if page_size >= MMA_KEYS else "small_pages"


@functools.cache
def score_variants(
    dtype: str, dim: int, heads: int, layout: Layout, arch: str, like: str | None = None
) -> tuple[ScoreConfig, ...]:
    """Every config that `choose` can give for a model and a layout of keys, from narrow to wide.

    `like` gives another arch's configs, built so that a GPU of `arch` can test them.
    """
    if like:
        check_can_imitate(arch, like)
    heads, mma = 1 << (heads - 1).bit_length(), _mma_for(dtype, like or arch)
    if heads < MAX_CHAIN:  # a lane has registers for the windows of four rows
        widths: tuple[int, ...] = (min(64, 16 * heads),)
    elif mma != "wgmma":
        widths = (64,)
    else:  # a decode step of one or two rows is quicker with half the products
        widths = (128,) if layout == "packed" else (64, 128)
    return tuple(_size(dtype, dim, heads, layout, mma, width, arch, like) for width in widths)


def choose_score(dtype: str, dim: int, heads: int, layout: Layout, rows_per_request: int, arch: str) -> ScoreConfig:
    configs = score_variants(dtype, dim, heads, layout, arch)
    return configs[0] if rows_per_request <= configs[0].query_tile_rows else configs[-1]


def score_grid(config: ScoreConfig, rows: int, rows_per_request: int, cols: int, sms: int) -> ScoreGrid:
    """A wave is one block on each SM. There are as few as can list the row tiles, with equally many of them each."""
    query_tiles = config.warpgroups
    while query_tiles > 1 and (
        rows_per_request <= query_tiles // 2 * config.query_tile_rows or config.stages(query_tiles) <= 0
    ):
        query_tiles //= 2
    per_request = _divide_up(rows_per_request, query_tiles * config.query_tile_rows)
    row_tiles, item_cost = rows // rows_per_request * per_request, 8 // query_tiles  # about 3 us on an H100
    waves = _divide_up(row_tiles, min(config.max_items, _MAX_WAVE_COST // (cols // config.tile_keys + 1 + item_cost)))
    return ScoreGrid(
        rows_per_request=rows_per_request,
        query_tiles=query_tiles,
        row_tiles_per_request=per_request,
        row_tiles=row_tiles,
        row_tiles_per_wave=_divide_up(row_tiles, waves),
        blocks_per_wave=sms,
        waves=waves,
        stages=config.stages(query_tiles),
        item_cost=item_cost,
    )


def _mma_for(dtype: str, arch: str) -> Mma:
    if arch == "sm_90a":
        return "wgmma"
    return "mma_sync_widened" if dtype == FP8 and arch not in _NATIVE_FP8_MMA_SYNC else "mma_sync"


def _size(
    dtype: str, dim: int, heads: int, layout: Layout, mma: Mma, width: int, arch: str, like: str | None
) -> ScoreConfig:
    """The most warpgroups, and then the deepest ring, that shared memory holds."""
    key_bytes, available = dim * KEY_ITEM_BYTES[dtype], ARCHS[like or arch].shared_per_sm - DRIVER_SHARED_BYTES
    # Two products for one turn of the ring halve its instructions, which count where a product is as quick as FP8's.
    # With fewer heads, a lane's several rows leave no registers for that.
    tile_keys = 2 * MMA_KEYS if layout == "packed" and mma == "wgmma" and key_bytes <= 128 and heads >= 16 else MMA_KEYS
    key_tile, query_tile = tile_keys * key_bytes, query_tile_bytes(key_bytes, width, mma)

    def fitting(warpgroups: int, query_tiles: int, items: int) -> ScoreConfig | None:
        deepest = 16 if warpgroups == 4 and 16 * key_tile <= _RING_BYTES else 8
        for stages in range(deepest, 0, -warpgroups):
            room = (available - fixed_bytes(stages, tile_keys, warpgroups * width, items)) // 1024 * 1024
            if room >= max(query_tile + stages * key_tile, query_tiles * query_tile + warpgroups * key_tile):
                arena = min(room, warpgroups * query_tile + stages * key_tile)
                return ScoreConfig(
                    dtype, dim, heads, arch, layout, mma, width, tile_keys, warpgroups, stages, items, arena, like
                )
        return None

    # mma.sync keeps its operands in registers, and among five warpgroups a thread has too few for that.
    config = fitting(4, 4, 5 * WARPGROUP_THREADS) if mma == "wgmma" else None
    config = config or fitting(2, 2, 3 * WARPGROUP_THREADS) or fitting(2, 1, 64)
    assert config, "every arch has room for one query tile and two key tiles"
    return config


def _divide_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


_DTYPE_NAMES = {getattr(torch, name): name for name in KEY_ITEM_BYTES}


def launch_score(
    call: ScoreCall,
    out: Tensor,
    masks: bool = False,
    config: ScoreConfig | None = None,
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
    prepare_score(call, masks, config, sms, min_length, from_start).run(call, out)


def readable(call: ScoreCall) -> ScoreCall:
    """With a copy of the queries, if the kernel cannot read them in place."""
    if reads_in_place(call.queries):
        return call
    return call._replace(queries=call.queries.clone(memory_format=torch.contiguous_format))


def has_aligned_strides(vectors: Tensor) -> bool:
    """Whether each vector is contiguous, and a whole number of 16 bytes from the first."""
    (*strides, last), items = vectors.stride(), KEY_ALIGNMENT // vectors.itemsize
    if last == 1 and not (strides[0] % items or strides[-1] % items):
        return True
    return last == 1 and all(
        size == 1 or stride % items == 0 for size, stride in zip(vectors.shape, strides, strict=False)
    )


def reads_in_place(queries: Tensor) -> bool:
    return not queries.data_ptr() % KEY_ALIGNMENT and (queries.is_contiguous() or has_aligned_strides(queries))


class ScoreLauncher(NamedTuple):
    """All of a launch but its addresses. It serves any tensors with the same shapes, strides, dtypes and device."""

    kernel: cache.Kernel
    arguments: tuple[int, ...]

    def run(self, call: ScoreCall, out: Tensor) -> None:
        """Passes the parameters of kernels/indexer/entry.py, by position since keywords cost host time."""
        self.kernel(out, *addresses(call), *self.arguments)


def addresses(call: ScoreCall) -> tuple[int, ...]:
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


def prepare_score(
    call: ScoreCall,
    masks: bool,
    config: ScoreConfig | None = None,
    sms: int | None = None,
    min_length: int = 1,
    from_start: bool = False,
) -> ScoreLauncher:
    """For a call that has rows and columns, and queries that are read in place. The arguments are `launch`'s."""
    assert not (masks and from_start), "the -inf would go around the windows' own columns"
    planned, arguments = pack(call, config, sms, min_length, masks, from_start)
    return ScoreLauncher(planned.kernel, arguments)


def pack(
    call: ScoreCall,
    config: ScoreConfig | None,
    sms: int | None,
    min_length: int,
    masks: bool = False,
    from_start: bool = False,
) -> tuple[Planned[ScoreConfig, ScoreGrid], tuple[int, ...]]:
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


def is_extended(call: ScoreCall) -> bool:
    """Whether it needs an extended binary. Without starts, `relative` changes nothing."""
    return call.requests is not None or (call.relative is not None and call.starts is not None)


def describe_score(call: ScoreCall) -> str:
    """Which kernel runs `call`, and on which GPU."""
    return f"kernel {score_config_for(call).label} on {torch.cuda.get_device_name(call.queries.device)}"


def score_config_for(call: ScoreCall) -> ScoreConfig:
    (rows, heads, dim), device, table = call.queries.shape, call.queries.device, call.key_table
    layout = layout_of(None if table is None else call.keys.shape[1])
    rows_per_request = rows // max(count_key_sets(call), 1)
    config = choose_score(
        _DTYPE_NAMES[call.queries.dtype], dim, heads, layout, rows_per_request, target_of(device).arch
    )
    return config


@functools.lru_cache(maxsize=4096)
def _plan(
    rows: int, rows_per_request: int, cols: int, heads: int, dim: int, dtype: torch.dtype, page_size: int | None,
    device: int, config: ScoreConfig | None, sms: int | None, extended: bool,
) -> Planned[ScoreConfig, ScoreGrid]:  # fmt: skip
    """Blocks never wait for each other, so a plan for the whole GPU is also right on a part of it."""
    target, layout = target_of(device), layout_of(page_size)
    config = config or choose_score(_DTYPE_NAMES[dtype], dim, heads, layout, rows_per_request, target.arch)
    return Planned(config, score_grid(config, rows, rows_per_request, cols, sms or target.sms))


def _layout(matrix: Tensor | None) -> tuple[int, ...]:
    """Both strides and the item bytes."""
    return (0, 0, 0) if matrix is None else (*matrix.stride(), matrix.itemsize)
