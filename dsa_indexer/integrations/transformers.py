"""Makes the sparse-attention indexers of Hugging Face models select with `dsa_indexer.top_k`.

Each of these indexers ends in `scores.topk(k, dim=-1).indices`. Only that call is replaced, and only while the
indexer runs, so its projections and RoPE stay the model's own, as does the `topk` of the MoE routers.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dsa_indexer.ops.checks import require_int
from dsa_indexer.ops.top_k.api import top_k
from dsa_indexer.ops.top_k.plan import MAX_K

__all__ = ["patch", "unpatch"]

_INDEXERS = {
    "deepseek_v32": "DeepseekV32Indexer",
    "glm_moe_dsa": "GlmMoeDsaIndexer",
    "deepseek_v4": "DeepseekV4Indexer",
}


def patch(model: nn.Module, *, deterministic: bool | None = None) -> None:
    """Make every indexer in `model` select with `top_k(..., deterministic=deterministic)`, until `unpatch`.

    Raises:
        ValueError: The model has no supported indexer, or too large an `index_topk`. It is left as it was.
    """
    indexers = _find_indexers(model)
    for indexer in indexers:
        require_int("index_topk", indexer.index_topk, MAX_K)
    for indexer in indexers:
        if isinstance(indexer.forward, _PatchedForward):
            indexer.forward.deterministic = deterministic
        else:
            indexer.forward = _PatchedForward(indexer.forward, deterministic)


def unpatch(model: nn.Module) -> None:
    """Undo `patch`.

    Raises:
        ValueError: The model is not patched.
    """
    indexers = _find_indexers(model)
    if not all(isinstance(indexer.forward, _PatchedForward) for indexer in indexers):
        raise ValueError(f"this {type(model).__name__} is not patched, or its indexers were wrapped again since")
    for indexer in indexers:
        indexer.forward = indexer.forward.original


def _find_indexers(model: nn.Module) -> list[Any]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    indexers = [module for module in model.modules() if type(module).__name__ in _INDEXERS.values()]
    if not indexers:
        raise ValueError(f"this {type(model).__name__} has no indexer of a supported model: {', '.join(_INDEXERS)}")
    return indexers


class _PatchedForward:
    """An object, not a closure, so that a deep copy of the model runs its own weights."""

    def __init__(self, original: Callable[..., Tensor], deterministic: bool | None) -> None:
        self.original, self.deterministic = original, deterministic

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        selector = _Selector(self.deterministic)
        with selector:
            indices = self.original(*args, **kwargs)
        if not selector.was_called:
            raise RuntimeError("the indexer never called Tensor.topk: this version of transformers is not supported")
        return indices


@dataclass
class _Selection:
    """All that the indexers read of `topk`'s result."""

    indices: Tensor


class _Selector(TorchFunctionMode):
    """Answers `Tensor.topk` on the current thread."""

    def __init__(self, deterministic: bool | None) -> None:
        super().__init__()
        self.deterministic, self.was_called = deterministic, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._topk if func is Tensor.topk else func)(*args, **(kwargs or {}))

    def _topk(self, scores: Tensor, k: int, dim: int = -1) -> Any:
        self.was_called = True
        if k == 0:  # deepseek_v4, before its first block of keys is complete
            return scores.topk(k, dim)
        scores = scores.movedim(dim, -1)
        indices = top_k(scores.flatten(0, -2), None, k, deterministic=self.deterministic).indices
        return _Selection(indices.view(*scores.shape[:-1], k).movedim(-1, dim).long())
