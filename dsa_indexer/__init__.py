"""Exact variable-length top-k for sparse-attention indexers."""

from dsa_indexer import capture
from dsa_indexer.api import top_k
from dsa_indexer.call import TopKResult
from dsa_indexer.jit.warm import warm

__all__ = ["TopKResult", "capture", "top_k", "warm"]
