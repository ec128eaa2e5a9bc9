"""Makes Megatron's cuDNN backend for sparse attention score and select with this library.

`serving.py` has the functions that take the place of Megatron's. Its attention and loss kernels stay its own.
"""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from dsa_indexer.integrations.megatron import serving
from dsa_indexer.integrations.notices import say_once

__all__ = ["patch", "unpatch"]

_TESTED = (0, 21)
_PACKAGE = "megatron.core.transformer.experimental_attention_variant"


class _Site(NamedTuple):
    """A function, under the name by which Megatron's callers find it."""

    module: str
    name: str
    parameters: str
    serve: Callable[..., Any]


_SITES = [
    _Site(
        "dsa_cudnn_kernels",
        "_indexer_topk_bshd",
        "q_bshd k_bsd w_bsh topk varlen_starts varlen_ends key_positions return_scores return_topk_scores "
        "use_local_indexer_varlen single_packed_thd_sequence local_packed_cp_rank local_packed_cp_query_start "
        "local_packed_cp_query_len packed_cu_seqlens_q packed_cu_seqlens_k packed_max_seqlen_q packed_max_seqlen_k "
        "packed_cp_size",
        serving.select_tokens,
    ),
    _Site(
        "csa",
        "indexer_topk",
        "q_indexer k_indexer weights topk ratio indexer_softmax_scale deterministic",
        serving.select_compressed,
    ),
    _Site(
        "csa_utils.fused_sparse_attention",
        "_indexer_topk_bshd",
        "q_bshd k_bsd w_bsh topk ratio deterministic",
        serving.select_compressed_with_scores,
    ),
    _Site(
        "csa_utils.cp_utils",
        "indexer_topk",
        "q k weights topk ratio indexer_softmax_scale cu_seqlens_q cu_seqlens_kv max_seqlen_q max_seqlen_kv "
        "q_causal_offsets deterministic",
        serving.select_compressed_packed,
    ),
    _Site("dsa_kernels", "use_fused_dsa_kernels", "config", serving.check_config),
    _Site("csa", "use_fused_dsa_kernels", "config", serving.check_config),
    _Site(
        "dsa_masking",
        "build_fused_indexer_varlen_bounds",
        "sq skv device mask varlen_starts varlen_ends key_positions",
        serving.check_mask,
    ),
]
_originals: dict[_Site, Callable[..., Any]] = {}


def patch() -> None:
    """Serve the indexer of every Megatron model in this process, until `unpatch`. A second call does nothing.

    Raises:
        RuntimeError: Megatron's version is untested, or one of its functions has changed. Nothing was patched.
    """
    if _originals:
        return
    info = importlib.import_module("megatron.core.package_info")
    if (info.MAJOR, info.MINOR) != _TESTED:
        raise RuntimeError(f"this patch is for megatron-core {_TESTED[0]}.{_TESTED[1]}, got {info.__version__}")
    _originals.update({site: _find(site) for site in _SITES})
    for site, original in _originals.items():
        setattr(_module_of(site), site.name, _served(original, site.serve))


def unpatch() -> None:
    """Undo `patch`.

    Raises:
        ValueError: Megatron is not patched.
    """
    if not _originals:
        raise ValueError("Megatron is not patched")
    for site, original in _originals.items():
        setattr(_module_of(site), site.name, original)
    _originals.clear()


def _module_of(site: _Site) -> Any:
    return importlib.import_module(f"{_PACKAGE}.{site.module}")


def _find(site: _Site) -> Callable[..., Any]:
    function = getattr(_module_of(site), site.name, None)
    found = None if function is None else " ".join(inspect.signature(function).parameters)
    if function is None or found != site.parameters:
        raise RuntimeError(
            f"Megatron's {site.module}.{site.name} has changed: it should take ({site.parameters}), "
            + ("but is missing" if found is None else f"but takes ({found})")
        )
    return function


def _served(original: Callable[..., Any], serve: Callable[..., Any]) -> Callable[..., Any]:
    """`serve` gets every argument by name, with Megatron's defaults. If it gives None, Megatron's function runs."""
    signature = inspect.signature(original)

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        arguments = signature.bind(*args, **kwargs)
        arguments.apply_defaults()
        try:
            result = serve(**arguments.arguments)
        except serving.NotCovered as reason:
            say_once(f"Megatron keeps its own indexer: {reason}")
            result = None
        return original(*args, **kwargs) if result is None else result

    return replacement
