"""Makes the sparse-attention indexers of Hugging Face models score and select with this library.

The model's own `forward` runs, so its projections, RoPE, caches and masks stay its own. `watching.py` notices where
it begins to score, `deferred.py` stands in for the tensors from there on, and `selecting.py` does the work at `topk`.
"""

from torch import nn

from dsa_indexer.integrations.transformers.indexers import find_indexers, slots_of
from dsa_indexer.integrations.transformers.watching import WatchedForward
from dsa_indexer.ops.arguments import require_int
from dsa_indexer.ops.top_k.launch import MAX_K

__all__ = ["patch", "unpatch"]


def patch(model: nn.Module, *, deterministic: bool | None = None) -> None:
    """Make every indexer in `model` use `score` and `top_k(..., deterministic=deterministic)`, until `unpatch`.

    Raises:
        ValueError: The model has no supported indexer, or selects too many keys. It is left as it was.
    """
    indexers = find_indexers(model)
    for indexer in indexers:
        require_int(*slots_of(indexer), MAX_K)
    for indexer in indexers:
        if isinstance(indexer.forward, WatchedForward):
            indexer.forward.deterministic = deterministic
        else:
            indexer.forward = WatchedForward(indexer, deterministic)


def unpatch(model: nn.Module) -> None:
    """Undo `patch`.

    Raises:
        ValueError: The model is not patched.
    """
    indexers = find_indexers(model)
    if not all(isinstance(indexer.forward, WatchedForward) for indexer in indexers):
        raise ValueError(f"this {type(model).__name__} is not patched, or its indexers were wrapped again since")
    for indexer in indexers:
        indexer.forward = indexer.forward.undo()
