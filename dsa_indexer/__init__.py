"""Scoring and exact variable-length top-k for sparse-attention indexers."""

# First, since it records which release the other imports come from.
from dsa_indexer.jit import sources

# isort: split
from dsa_indexer import capture, training
from dsa_indexer.ops.index.api import index
from dsa_indexer.ops.results import TopKResult
from dsa_indexer.ops.score.api import score
from dsa_indexer.ops.top_k.api import top_k
from dsa_indexer.version import __version__
from dsa_indexer.warming import warm

__all__ = ["TopKResult", "__version__", "capture", "index", "score", "top_k", "training", "warm"]

sources.require_whole_import()
