"""Exact variable-length top-k for sparse-attention indexers."""

from dsa_indexer import capture, moved
from dsa_indexer.ops.indexer.api import score
from dsa_indexer.ops.results import TopKResult
from dsa_indexer.ops.top_k.api import top_k
from dsa_indexer.warming import warm

__all__ = ["TopKResult", "__version__", "capture", "score", "top_k", "warm"]
__version__ = "0.2.0"

moved.install()
__getattr__ = moved.old_module
