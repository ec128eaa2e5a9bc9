"""Joins a server's two calls, which score and then select, into one of `index`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from dsa_indexer.compat.deep_gemm import padded
from dsa_indexer.ops.calls import ScoreCall


class PendingScores:
    """Stands in for a score matrix that is not computed unless something other than `select` reads it.

    It is no tensor, on purpose. Python code and torch's operators get the real scores through it, and a kernel that
    bypasses both raises an error, where a tensor would have given it unwritten memory.
    """

    dtype = torch.float32

    def __init__(self, call: ScoreCall, width: int, compute: Callable[[], Tensor]) -> None:
        """With `call.starts`, each row's window begins at column 0."""
        self.call, self._compute = call, compute
        self.shape, self.device = torch.Size((call.queries.shape[0], width)), call.queries.device
        self.scores: Tensor | None = None

    def stride(self, dim: int) -> int:
        return (padded(self.shape[1]), 1)[dim]

    def new_empty(self, size: tuple[int, ...], dtype: torch.dtype = dtype) -> Tensor:
        return self.call.queries.new_empty(size, dtype=dtype)

    def __getattr__(self, name: str) -> Any:
        return getattr(computed(self), name)

    def __getitem__(self, key: Any) -> Tensor:
        return computed(self)[key]

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*tree_map(computed, args), **tree_map(computed, kwargs or {}))


def computed(value: Any) -> Any:
    """The real scores of pending ones, the same tensor each time. Any other value as it is."""
    if not isinstance(value, PendingScores):
        return value
    if value.scores is None:
        value.scores = value._compute()
    return value.scores
