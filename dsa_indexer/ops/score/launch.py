"""From a CUDA call of `score` to a kernel variant and its launch."""

import functools
from dataclasses import replace

import torch
from torch import Tensor

from dsa_indexer.jit import cache
from dsa_indexer.kernels.archs import ARCHS, DRIVER_SHARED_BYTES, check_can_imitate
from dsa_indexer.kernels.score.config import (
    FP8,
    KEY_DTYPES,
    KEY_ITEM_BYTES,
    LARGEST_DECODE,
    MAX_CHAIN,
    MMA_KEYS,
    MXFP4,
    PART_KEYS,
    QUAD,
    WARPGROUP_THREADS,
    KeyLayout,
    Mma,
    ScoreConfig,
    fixed_bytes,
    query_tile_bytes,
)
from dsa_indexer.ops.arguments import ArgumentValueError
from dsa_indexer.ops.calls import IndexCall, ScoreCall, count_key_sets
from dsa_indexer.ops.device import target_of, usable_sms
from dsa_indexer.ops.operator import AnyCall
from dsa_indexer.ops.score.widening import MXFP4_DTYPE, widened_bytes, with_widened_keys

KEY_ALIGNMENT = 16  # of every key and query, in bytes
Model = tuple[torch.dtype, int, int, int | None, int]  # see `model_of`

_NATIVE_FP8_MMA_SYNC = ("sm_89", "sm_120a", "sm_121a")  # elsewhere ptxas would widen both operands at every use
_LEAST_WIDTH = 16  # of a query tile
_PIPELINE_BYTES = 64 * 1024  # keeps memory busy. With more in flight, every other load of the SM waits for longer.
_DTYPE_NAMES = {getattr(torch, name): name for name in KEY_DTYPES}


def launch_score(
    call: ScoreCall,
    out: Tensor,
    masks: bool = False,
    config: ScoreConfig | None = None,
    sms: int | None = None,
    *,
    from_start: bool = False,
) -> None:
    """Write the windows of `out` on the current stream. The binary raises for a call outside the contract.

    Args:
        masks: Also write -inf around the windows.
        config: In place of the planned variant. It must be for the keys' layout.
        sms: The most SMs to share the work among. Blocks never wait for each other, so any number is right.
        from_start: Write each window at the front of its row, and let `out` have any width. It excludes `masks`.
    """
    call = readable_scoring(call)
    rows = call.queries.shape[0]
    if not rows:
        return
    device = call.queries.get_device()
    gathers = call.columns is not None
    if not gathers and config is None and (size := widened_bytes(call)):
        call = with_widened_keys(call, call.queries.new_empty(size, dtype=torch.uint8))
    binary = _binary_for(*model_of(call), device, gathers) if config is None else cache.load(config)
    origin_mask = -1 if from_start else 0
    binary(*call, out, masks, origin_mask, False, None, 0, device, *usable_sms(device, sms), 1, 0, rows)


def readable_scoring(call: AnyCall) -> AnyCall:
    """Return a call of `score` or `index` whose queries the kernel can read in place, as it must read the keys."""
    require_aligned_keys(call)
    queries = call.queries
    if queries.data_ptr() % KEY_ALIGNMENT == 0 and (queries.is_contiguous() or has_aligned_strides(queries)):
        return call
    return call._replace(queries=queries.clone(memory_format=torch.contiguous_format))


def require_aligned_keys(call: AnyCall) -> None:
    """Check where the keys start. It stands apart from the validation, since a traced tensor has no address."""
    keys = call.keys
    if (
        keys.dtype is MXFP4_DTYPE
        and keys.numel()
        and call.key_scales.data_ptr() % (groups := call.key_scales.shape[-1])
    ):
        raise ArgumentValueError(f"key_scales must start on {groups} bytes, got {call.key_scales.data_ptr():#x}")
    if keys.data_ptr() % KEY_ALIGNMENT:
        raise ArgumentValueError(
            f"keys must start on {KEY_ALIGNMENT} bytes to be read in place, got address {keys.data_ptr():#x}"
        )


def has_aligned_strides(vectors: Tensor, alignment: int = KEY_ALIGNMENT) -> bool:
    """Whether each vector is contiguous, and a multiple of `alignment` bytes from the first."""
    *strides, last = vectors.stride()
    items = alignment // vectors.itemsize
    axes = zip(vectors.shape, strides, strict=False)
    return last == 1 and all(size == 1 or stride % items == 0 for size, stride in axes)


def model_of(call: ScoreCall | IndexCall) -> Model:
    """Return what chooses a call's variant: its dtype, dim, heads and page size, and how many rows share keys."""
    rows, heads, dim = call.queries.shape
    if call.key_table is None:
        return call.keys.dtype, dim, heads, None, rows
    sharing_rows = rows // max(count_key_sets(call), 1)
    if sharing_rows == 1 and call.requests is not None and rows > min(call.key_table.shape[0], LARGEST_DECODE):
        sharing_rows = rows  # at most: the kernel finds the runs of rows that name one request
    return call.keys.dtype, dim, heads, call.keys.shape[1], sharing_rows


def score_config(
    dtype: torch.dtype,
    dim: int,
    heads: int,
    page_size: int | None,
    rows_per_request: int,
    device: int | torch.device,
    gathers: bool = False,
) -> ScoreConfig:
    """Return the variant for what `model_of` gives, on a GPU."""
    keys = (_DTYPE_NAMES[dtype], dim, heads, layout_of(page_size))
    arch = target_of(device).arch
    return gathering_variant(*keys, arch) if gathers else choose_score(*keys, rows_per_request, arch)


@functools.lru_cache(maxsize=4096)
def _binary_for(
    dtype: torch.dtype, dim: int, heads: int, page_size: int | None, rows_per_request: int, device: int, gathers: bool
) -> cache.Kernel:
    return cache.load(score_config(dtype, dim, heads, page_size, rows_per_request, device, gathers))


def describe_score(call: ScoreCall) -> str:
    """Say which kernel runs `call`, and on which GPU."""
    device = call.queries.device
    config = score_config(*model_of(call), device, call.columns is not None)
    return f"kernel {config.label} on {torch.cuda.get_device_name(device)}"


def layout_of(page_size: int | None) -> KeyLayout:
    """Name the layout of keys in pages of this size, or of packed ones for None."""
    return "packed" if page_size is None else "paged" if page_size >= PART_KEYS else "small_pages"


@functools.cache
def score_variants(
    dtype: str, dim: int, heads: int, layout: KeyLayout, arch: str, like: str | None = None
) -> tuple[ScoreConfig, ...]:
    """Return every config that a model can get for a layout of keys, from narrow to wide.

    `like` gives another arch's configs, built so that a GPU of `arch` can test them.
    """
    if like:
        check_can_imitate(arch, like)
    heads = 1 << (heads - 1).bit_length()
    mma = mma_for(dtype, like or arch)
    if heads < MAX_CHAIN:  # a lane has registers for the windows of four rows
        widths: tuple[int, ...] = (min(64, 16 * heads),)
        if layout != "packed" and mma == "wgmma" and _LEAST_WIDTH <= QUAD * heads < widths[0]:
            widths = (QUAD * heads, *widths)  # one row for each lane, in a decode step
    elif mma != "wgmma" or (dtype == MXFP4 and dim == 256):  # the keys too are held in registers
        widths = (64,)
    else:  # a decode step of one or two rows is quicker with half the products
        widths = (128,) if layout == "packed" else (64, 128)
    return tuple(_with_more_producers(_size(dtype, dim, heads, layout, mma, width, arch, like)) for width in widths)


@functools.cache
def gathering_variant(
    dtype: str, dim: int, heads: int, layout: KeyLayout, arch: str, like: str | None = None
) -> ScoreConfig:
    """Return the config for `columns`. It finds each key by itself, as on small pages, and multiplies it by one row."""
    narrowest = score_variants(dtype, dim, heads, "small_pages", arch, like)[0]
    width = max(_LEAST_WIDTH, 2 * min(narrowest.heads, MAX_CHAIN))
    return _with_more_producers(replace(narrowest, layout=gathered_layout(layout), width=width, gathers="listed"))


def gathered_layout(layout: KeyLayout) -> KeyLayout:
    """Name the layout as which a gathering scorer reads keys. Any two of them may lie on different pages."""
    return "packed" if layout == "packed" else "small_pages"


def choose_score(dtype: str, dim: int, heads: int, layout: KeyLayout, rows_per_request: int, arch: str) -> ScoreConfig:
    """Choose the narrowest config if it holds all the rows that share their keys, and else the widest."""
    configs = score_variants(dtype, dim, heads, layout, arch)
    return configs[0] if rows_per_request <= configs[0].query_tile_rows else configs[-1]


def mma_for(dtype: str, arch: str) -> Mma:
    if arch == "sm_90a":
        return "wgmma"
    return "mma_sync_widened" if dtype in (FP8, MXFP4) and arch not in _NATIVE_FP8_MMA_SYNC else "mma_sync"


def _with_more_producers(config: ScoreConfig) -> ScoreConfig:
    """Double the producers that copy key by key, where the math warps can spare the registers."""
    has_registers = config.warpgroups == 4 and config.width < 128 and config.lane_rows == 1 and not config.mxfp4
    return replace(config, producers=8 if has_registers and not config.uses_tma and config.max_stages % 8 == 0 else 4)


def _size(
    dtype: str, dim: int, heads: int, layout: KeyLayout, mma: Mma, width: int, arch: str, like: str | None
) -> ScoreConfig:
    """Make the config with the most warpgroups, and then the deepest pipeline, that shared memory holds."""
    mxfp4 = dtype == MXFP4
    dtype = FP8 if mxfp4 else dtype
    key_bytes = dim * KEY_ITEM_BYTES[dtype]
    available = ARCHS[like or arch].shared_per_sm - DRIVER_SHARED_BYTES
    # Two products for each stage halve the pipeline's instructions, which count where a product is as quick as FP8's.
    # With fewer heads, a lane's several rows leave no registers for that, and neither does widening.
    has_registers = heads >= 16 and not mxfp4
    tile_keys = (
        2 * MMA_KEYS if layout == "packed" and mma == "wgmma" and key_bytes <= 128 and has_registers else MMA_KEYS
    )
    key_tile = tile_keys * key_bytes // (2 if mxfp4 else 1)
    query_tile = query_tile_bytes(key_bytes, width, mma)

    def fitting(warpgroups: int, query_tiles: int, items: int) -> ScoreConfig | None:
        deepest = 16 if warpgroups == 4 and 16 * key_tile <= _PIPELINE_BYTES else 8
        for stages in range(deepest, 0, -warpgroups):
            room = (available - fixed_bytes(stages, tile_keys, warpgroups * width, items, dim, mxfp4)) // 1024 * 1024
            if room >= max(query_tile + stages * key_tile, query_tiles * query_tile + warpgroups * key_tile):
                arena = min(room, warpgroups * query_tile + stages * key_tile)
                sizes = (width, tile_keys, warpgroups, stages, items, arena)
                return ScoreConfig(dtype, dim, heads, arch, layout, mma, *sizes, like, mxfp4=mxfp4)
        return None

    # Among five warpgroups a thread has too few registers for the operands of mma.sync. MXFP4 keys are held there too,
    # and fit only up to a dim of 128, in a lane that has one row and one chain.
    is_crowded = mma != "wgmma" or (mxfp4 and (dim == 256 or heads not in (16, MAX_CHAIN)))
    config = None if is_crowded else fitting(4, 4, 5 * WARPGROUP_THREADS)
    config = config or fitting(2, 2, 3 * WARPGROUP_THREADS) or fitting(2, 1, 64)
    assert config, "every arch has room for one query tile and two key tiles"
    return config
