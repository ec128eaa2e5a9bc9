"""A drop-in for `cudnn.deepseek_sparse_attention.indexer_top_k` of nvidia-cudnn-frontend 1.35.1."""

from dsa_indexer.compat.cudnn.index_lists import compactify_wrapper, local_to_global_wrapper
from dsa_indexer.compat.cudnn.selection import IndexerTopK, indexer_top_k_wrapper

__all__ = ["IndexerTopK", "compactify_wrapper", "indexer_top_k_wrapper", "local_to_global_wrapper"]
