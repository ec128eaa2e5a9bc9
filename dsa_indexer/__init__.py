"""Exact variable-length top-k for sparse-attention indexers."""

from dsa_indexer.api import top_k
from dsa_indexer.call import TopKResult

__all__ = ["TopKResult", "top_k"]
