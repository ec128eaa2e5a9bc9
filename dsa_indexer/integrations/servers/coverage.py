"""Which calls the plugins take, and by which kernels. The figures behind it are in docs/performance.md."""

import functools

import torch

from dsa_indexer.ops.device import target_of
from dsa_indexer.ops.index.launch import MAX_INDEX_COLS, fusing_pays

FAST_PAGE_SIZE = 64
_KEYS_PER_ROW = 32


def index_is_fastest(rows: int, cols: int, packed: bool) -> bool:
    """Against `score` and then `top_k`, for whose matrix the server has set memory aside.

    Beyond one chunk it leads on long windows only. A table's width says nothing of those, but few rows on many packed
    keys do.
    """
    long_windows = packed and fusing_pays(cols, item_bytes=1) and cols >= _KEYS_PER_ROW * rows
    return rows * cols <= MAX_INDEX_COLS or long_windows


def require_faster_scoring(device: torch.device, page_size: int | None = None, deterministic: bool = False) -> None:
    """Raises NotImplementedError where DeepGEMM should score.

    The size of a batch has no say, since the two scorers' bits differ and a row's must not depend on its batch.
    For that reason too, a deterministic server's small pages are scored as its packed keys are.
    """
    arch = arch_of(device)
    if arch not in (None, "sm_90a"):
        raise NotImplementedError(f"our scorer is tuned for sm_90a, and this GPU is {arch}")
    if page_size is not None and page_size < FAST_PAGE_SIZE and not deterministic:
        raise NotImplementedError(f"our scorer is slower on pages of {page_size} keys")


@functools.cache
def arch_of(device: torch.device) -> str | None:
    """None for the CPU, where the references run. Raises NotImplementedError for a device without kernels."""
    if device.type == "cpu":
        return None
    if device.type != "cuda" or torch.version.hip:  # torch calls AMD's GPUs "cuda" too, and gfx90a 9.0
        raise NotImplementedError(f"there are kernels for NVIDIA's GPUs only, and {device} is none")
    try:
        return target_of(device).arch
    except RuntimeError as error:
        raise NotImplementedError(str(error)) from None
