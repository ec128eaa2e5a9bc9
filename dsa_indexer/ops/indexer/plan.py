"""From a model's sizes to the scorer's configs, and from a shape to its grid. No DSL and no torch in here."""

import functools
from typing import NamedTuple

from dsa_indexer.kernels.archs import ARCHS, DRIVER_SHARED_BYTES, check_can_imitate
from dsa_indexer.kernels.indexer.config import (
    FP8,
    ITEM_BYTES,
    MAX_CHAIN,
    MMA_KEYS,
    WARPGROUP_THREADS,
    Config,
    Layout,
    Mma,
    fixed_bytes,
    query_tile_bytes,
)

MAX_ROWS = 2**28
MAX_COLS = 2**30
MAX_PAGE_SIZE = 256

_NATIVE_FP8_MMA_SYNC = ("sm_89", "sm_120a", "sm_121a")  # elsewhere ptxas would widen both operands at every use
_RING_BYTES = 64 * 1024  # keeps memory busy. With more in flight, every other load of the SM waits for longer.
_MAX_WAVE_COST = 2**30  # the kernel sums a wave's key tiles in 32 bits


class Grid(NamedTuple):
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
def variants(
    dtype: str, dim: int, heads: int, layout: Layout, arch: str, like: str | None = None
) -> tuple[Config, ...]:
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


def choose(dtype: str, dim: int, heads: int, layout: Layout, rows_per_request: int, arch: str) -> Config:
    configs = variants(dtype, dim, heads, layout, arch)
    return configs[0] if rows_per_request <= configs[0].query_tile_rows else configs[-1]


def lay_out(config: Config, rows: int, rows_per_request: int, cols: int, sms: int) -> Grid:
    """A wave is one block on each SM. There are as few as can list the row tiles, with equally many of them each."""
    query_tiles = config.warpgroups
    while query_tiles > 1 and (
        rows_per_request <= query_tiles // 2 * config.query_tile_rows or config.stages(query_tiles) <= 0
    ):
        query_tiles //= 2
    per_request = _divide_up(rows_per_request, query_tiles * config.query_tile_rows)
    row_tiles, item_cost = rows // rows_per_request * per_request, 8 // query_tiles  # about 3 us on an H100
    waves = _divide_up(row_tiles, min(config.max_items, _MAX_WAVE_COST // (cols // config.tile_keys + 1 + item_cost)))
    return Grid(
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
) -> Config:
    """The most warpgroups, and then the deepest ring, that shared memory holds."""
    key_bytes, available = dim * ITEM_BYTES[dtype], ARCHS[like or arch].shared_per_sm - DRIVER_SHARED_BYTES
    # Two products for one turn of the ring halve its instructions, which count where a product is as quick as FP8's.
    # With fewer heads, a lane's several rows leave no registers for that.
    tile_keys = 2 * MMA_KEYS if layout == "packed" and mma == "wgmma" and key_bytes <= 128 and heads >= 16 else MMA_KEYS
    key_tile, query_tile = tile_keys * key_bytes, query_tile_bytes(key_bytes, width, mma)

    def fitting(warpgroups: int, query_tiles: int, items: int) -> Config | None:
        deepest = 16 if warpgroups == 4 and 16 * key_tile <= _RING_BYTES else 8
        for stages in range(deepest, 0, -warpgroups):
            room = (available - fixed_bytes(stages, tile_keys, warpgroups * width, items)) // 1024 * 1024
            if room >= max(query_tile + stages * key_tile, query_tiles * query_tile + warpgroups * key_tile):
                arena = min(room, warpgroups * query_tile + stages * key_tile)
                return Config(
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
