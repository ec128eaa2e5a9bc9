"""Which binaries a model needs, and `warm`, which puts them into the cache."""

import itertools
from collections.abc import Collection, Container, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from dsa_indexer.jit.ahead import warm_configs
from dsa_indexer.jit.config import Config
from dsa_indexer.kernels.archs import ARCHS, arch_name
from dsa_indexer.kernels.index.candidate_blocks.config import blocks_configs
from dsa_indexer.kernels.score.backward.config import GRADIENT_DTYPES
from dsa_indexer.kernels.score.config import (
    DIMS,
    FP8,
    KEY_DTYPES,
    MAX_HEADS,
    MXFP4,
    KeyLayout,
    ScoreConfig,
    WideningConfig,
)
from dsa_indexer.kernels.top_k.config import ITEM_BYTES
from dsa_indexer.ops.device import target_of
from dsa_indexer.ops.index.variants import fused_variants
from dsa_indexer.ops.score.backward.launch import backward_variants
from dsa_indexer.ops.score.launch import gathering_variant, layout_of, score_variants
from dsa_indexer.ops.score.validation import PAGE_SIZES
from dsa_indexer.ops.top_k.launch import MAX_K, bucket, top_k_variants

Dtypes = torch.dtype | str | Iterable[torch.dtype | str]


class ScoredKeys(NamedTuple):
    """What decides which of the scorer's binaries a model needs."""

    dtype: str
    dim: int
    heads: int
    layout: KeyLayout


def binaries_for(
    arch: str, ks: Collection[int], dtypes: Collection[str], scored: Collection[ScoredKeys]
) -> list[Config]:
    """Return every config that some shape can choose, for `top_k` on scores of these dtypes and `score` on these keys.

    `index` needs both, with float32 scores. Given those, its fused kernels are included. The variants
    for `columns` and for gradients, which no server uses, are not.
    """
    selectors = [config for dtype in dtypes for k in ks for config in top_k_variants(dtype, k, arch)]
    scorers = _scorers(arch, scored)
    fused = [config for k in ks for config in fused_variants(scorers, k)] if "float32" in dtypes else []
    widening = [WideningConfig(dim, arch) for dim in sorted({keys.dim for keys in scored if keys.dtype == MXFP4})]
    return [*fused, *selectors, *scorers, *widening]  # the slowest to compile go first


def binaries_for_blocks(arch: str, scored: Collection[ScoredKeys], slots: int = 0) -> list[Config]:
    """Return what candidate blocks need beside those. With the `slots` of a row's list, that includes their top-k."""
    scorers = _scorers(arch, scored)
    # A short prefill lists fewer blocks, and the last block is not chosen but pinned.
    ks = {bucket(min(k, slots - 1)) for k in (512, 1024, 2048, MAX_K)} if slots > 1 else set()
    selectors = [config for k in sorted(ks) for config in top_k_variants("float32", k, arch)]
    gatherers = [gathering_variant(*keys, arch) for keys in _with_widened(scored)]
    return [*selectors, *gatherers, *blocks_configs(arch, scorers)]


def _scorers(arch: str, scored: Collection[ScoredKeys]) -> list[ScoreConfig]:
    return [config for keys in _with_widened(scored) for config in score_variants(*keys, arch)]


def _with_widened(scored: Collection[ScoredKeys]) -> list[ScoredKeys]:
    """Add the FP8 keys that packed MXFP4 ones become in a call of many rows."""
    widened = [keys._replace(dtype=FP8) for keys in scored if keys.dtype == MXFP4 and keys.layout == "packed"]
    return list(dict.fromkeys([*scored, *widened]))


def warm(
    k: int | Iterable[int] | None = None,
    dtype: Dtypes = torch.float32,
    arch: str | Iterable[str] | None = None,
    *,
    heads: int | Iterable[int] | None = None,
    dim: int | Iterable[int] | None = None,
    key_dtype: Dtypes | None = None,
    page_size: int | Iterable[int] | None = None,
    jobs: int | None = None,
    progress: bool = True,
) -> list[Path]:
    """Put every binary that a model can need into the cache, so that no shape compiles later.

    Each of the model's arguments takes one value or several. `index` needs those of `score`, and of `top_k` in float32.
    Given both, it also gets its fused kernels and those for candidate blocks, whose number counts as another k.
    16-bit keys get the backward pass too.

    Args:
        k: For `top_k`.
        dtype: The scores' dtype, for `top_k`.
        arch: Such as "sm_100a". The default is the current GPU's. With one given, no GPU is needed.
        heads: For `score`, together with `dim` and `key_dtype`. Packed keys are always built for.
        dim: Of a key.
        key_dtype: Of the keys.
        page_size: The keys per page, if `score` will read paged keys.
        jobs: How many compiles run at once. The default is one per core, up to 16.
        progress: Show a progress bar on stderr.

    Returns:
        The cache entries, including those that were already there.
    """
    scored = _scored_keys(heads, dim, key_dtype, page_size)
    if k is None and not scored:
        raise ValueError("there is nothing to warm: give k for top_k, or heads, dim and key_dtype for score")
    ks = [] if k is None else [checked_k(each) for each in _several(k)]
    dtypes = [_dtype_name("dtype", each, ITEM_BYTES) for each in _several(dtype)]
    archs = [arch_name(each) for each in _several(_current_arch() if arch is None else arch)]
    configs = [config for each in archs for config in binaries_for(each, ks, dtypes, scored)]
    configs += [gathering_variant(*keys, each) for each in archs for keys in scored]
    configs += [config for each in archs if ks and scored for config in binaries_for_blocks(each, scored)]
    trained = [keys for keys in scored if keys.dtype in GRADIENT_DTYPES]
    configs += [
        config for each in archs for keys in trained for config in backward_variants(keys.dtype, keys.dim, each)
    ]
    return warm_configs(configs, jobs, progress)


def checked_k(k: int) -> int:
    if type(k) is not int or not 1 <= k <= MAX_K:
        raise ValueError(f"k must be an int from 1 to {MAX_K}, got {k!r}")
    return k


def _scored_keys(heads: Any, dim: Any, key_dtype: Any, page_size: Any) -> list[ScoredKeys]:
    """Return each combination of a dtype, dim, heads and layout of keys."""
    needed = {"heads": heads, "dim": dim, "key_dtype": key_dtype}
    missing = [name for name, value in needed.items() if value is None]
    if len(missing) == len(needed) and page_size is None:
        return []
    if missing:
        raise ValueError(f"warming score needs heads, dim and key_dtype, but got no {' or '.join(missing)}")
    page_sizes = _checked_ints("page_size", page_size, PAGE_SIZES, f"a power of two up to {PAGE_SIZES[-1]}")
    combinations = itertools.product(
        [_dtype_name("key_dtype", each, KEY_DTYPES) for each in _several(key_dtype)],
        _checked_ints("dim", dim, DIMS, f"one of {DIMS}"),
        _checked_ints("heads", heads, range(1, MAX_HEADS + 1), f"an int from 1 to {MAX_HEADS}"),
        [layout_of(each) for each in (None, *page_sizes)],
    )
    return [ScoredKeys(*each) for each in combinations]


def _checked_ints(name: str, given: Any, allowed: Container[int], in_words: str) -> list[int]:
    values = [] if given is None else _several(given)
    for value in values:
        if type(value) is not int or value not in allowed:
            raise ValueError(f"{name} must be {in_words}, got {value!r}")
    return values


def _dtype_name(argument: str, dtype: torch.dtype | str, allowed: Collection[str]) -> str:
    name = str(dtype).removeprefix("torch.")
    if name not in allowed:
        raise ValueError(f"{argument} must be one of {', '.join(allowed)}, got {dtype}")
    return name


def _current_arch() -> str:
    if not torch.cuda.is_available():
        raise ValueError(f"there is no GPU to take the arch from: give one of {', '.join(ARCHS)}")
    return target_of(torch.cuda.current_device()).arch


def _several(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
