"""A drop-in for the `DSA` namespace of nvidia-cudnn-frontend 1.35.1. The top-k is ours, and other names are cuDNN's."""

import importlib
from typing import Any

from dsa_indexer.compat.cudnn.index_lists import compactify_wrapper, local_to_global_wrapper
from dsa_indexer.compat.cudnn.selection import IndexerTopK, indexer_top_k_wrapper

__all__ = ["IndexerTopK", "compactify_wrapper", "indexer_top_k_wrapper", "local_to_global_wrapper"]


def __getattr__(name: str) -> Any:
    """Every failure is an AttributeError, so that `hasattr` can probe for a kernel as it does on cuDNN."""
    if name.startswith("_"):  # tools probe every module for such names, which must not import cuDNN
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(importlib.import_module("cudnn").DSA, name)
    except ImportError as error:
        raise AttributeError(
            f"{__name__} leaves {name} to cuDNN, which could not be imported ({error}): "
            'pip install "nvidia-cudnn-frontend[cutedsl]"'
        ) from error
