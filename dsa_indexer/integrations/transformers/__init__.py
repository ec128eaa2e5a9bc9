"""Makes the sparse-attention indexers of Hugging Face models score and select with this library.

The model's own `forward` runs, so its projections, RoPE, caches and masks stay its own. From its product of queries and
keys to its result, it handles stand-ins in place of tensors. Each takes only the operations that are known to give the
model's own answer, and raises an error for any other.

- `watching.py` notices where the indexer begins to score.
- `deferred.py` has the stand-ins up to `topk`, which only record what is asked of them.
- `selecting.py` does the recorded work.
- `slots.py` has the stand-in after `topk`, which checks that nothing depends on the order of the chosen keys.
"""

from torch import nn

from dsa_indexer.integrations.transformers.indexers import find_indexers, selection_size
from dsa_indexer.integrations.transformers.watching import WatchedForward
from dsa_indexer.ops.arguments import require_int
from dsa_indexer.ops.top_k.launch import MAX_K

__all__ = ["patch", "unpatch"]


def patch(model: nn.Module, *, deterministic: bool | None = None) -> None:
    """Make every indexer in `model` use `score` and `top_k`, until `unpatch`.

    `deterministic` is that of `top_k`, so None means True. False also leaves small eager decode steps to the model.

    Raises:
        ValueError: The model has no supported indexer, or selects too many keys. It is left as it was.
    """
    indexers = find_indexers(model)
    for indexer in indexers:
        setting, k = selection_size(indexer)
        require_int(setting, k, MAX_K)
    if deterministic is None:
        deterministic = True
    for indexer in indexers:
        if isinstance(indexer.forward, WatchedForward):
            indexer.forward.deterministic = deterministic
        else:
            indexer.forward = WatchedForward(indexer, deterministic)


def unpatch(model: nn.Module) -> None:
    """Give every indexer in `model` the `forward` that it had before `patch`.

    Raises:
        ValueError: The model is not patched.
    """
    indexers = find_indexers(model)
    if not all(isinstance(indexer.forward, WatchedForward) for indexer in indexers):
        raise ValueError(f"this {type(model).__name__} is not patched, or its indexers were wrapped again since")
    for indexer in indexers:
        indexer.forward.remove()
