"""`warm`: from what a deployment will call to the binaries that it can need."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from dsa_indexer.jit.ahead import warm_configs
from dsa_indexer.kernels.archs import ARCHS, arch_name
from dsa_indexer.ops.target import target_of
from dsa_indexer.ops.top_k import plan


def warm(
    k: int | Iterable[int],
    dtype: torch.dtype | str | Iterable[torch.dtype | str] = torch.float32,
    arch: str | Iterable[str] | None = None,
    *,
    jobs: int | None = None,
    progress: bool = True,
) -> list[Path]:
    """Put every binary that these values of k and dtypes can need into the cache, so that no shape compiles later.

    Args:
        k: One value or several.
        dtype: The scores' dtype, or several.
        arch: Such as "sm_100a", or several. The default is the current GPU's. With one given, no GPU is needed.
        jobs: How many compiles run at once. The default is one per core, up to 16.
        progress: Show a progress bar on stderr.

    Returns:
        The cache entries, including those that were already there.
    """
    ks, dtypes = [checked_k(each) for each in _several(k)], [_dtype_name(each) for each in _several(dtype)]
    archs = [arch_name(each) for each in _several(_current_arch() if arch is None else arch)]
    configs = [config for arch in archs for dtype in dtypes for k in ks for config in plan.variants(dtype, k, arch)]
    return warm_configs(configs, jobs, progress)


def checked_k(k: int) -> int:
    if type(k) is not int or not 1 <= k <= plan.MAX_K:
        raise ValueError(f"k must be an int from 1 to {plan.MAX_K}, got {k!r}")
    return k


def _dtype_name(dtype: torch.dtype | str) -> str:
    name = str(dtype).removeprefix("torch.")
    if name not in plan.ITEM_BYTES:
        raise ValueError(f"dtype must be one of {', '.join(plan.ITEM_BYTES)}, got {dtype}")
    return name


def _current_arch() -> str:
    if not torch.cuda.is_available():
        raise ValueError(f"there is no GPU to take the arch from: give one of {', '.join(ARCHS)}")
    return target_of(torch.cuda.current_device()).arch


def _several(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
