"""Decides when a training stack must keep its own scoring, and tells the user so."""

import functools
import logging

import torch
from torch import Tensor

from dsa_indexer.kernels.score.config import DIMS, MAX_HEADS

_logger = logging.getLogger("dsa_indexer")


def why_not_scored(queries: Tensor, keys: Tensor) -> str | None:
    """Return why `score` does not take these keys and `[..., heads, dim]` queries, or None if it does."""
    heads, dim = queries.shape[-2:]
    if heads > MAX_HEADS or dim not in DIMS:
        return f"score takes up to {MAX_HEADS} heads with a dim in {DIMS}, not {heads} of {dim}"
    if queries.dtype not in (torch.bfloat16, torch.float16) or keys.dtype != queries.dtype:
        return f"score takes bf16 or fp16, not {queries.dtype} queries with {keys.dtype} keys"
    return None


@functools.cache
def say_once(message: str) -> None:
    """Log a warning, unless this process has logged the same one before."""
    _logger.warning("dsa_indexer: %s", message)
