"""Whether `score` takes a model's 16-bit queries and keys, in words for its user."""

import torch
from torch import Tensor

from dsa_indexer.kernels.score.config import DIMS, MAX_HEADS


def why_not_scored(queries: Tensor, keys: Tensor) -> str | None:
    """`queries` ends in `[heads, dim]`."""
    heads, dim = queries.shape[-2:]
    if heads > MAX_HEADS or dim not in DIMS:
        return f"score takes up to {MAX_HEADS} heads with a dim in {DIMS}, not {heads} of {dim}"
    if queries.dtype not in (torch.bfloat16, torch.float16) or keys.dtype != queries.dtype:
        return f"score takes bf16 or fp16, not {queries.dtype} queries with {keys.dtype} keys"
    return None
