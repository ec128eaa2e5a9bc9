"""Watches an indexer's torch calls for the line that begins its scoring:

    torch.matmul(q.float(), k.transpose(-1, -2).float().unsqueeze(1))

If `score` takes that `q` and `k`, the product is answered with a stand-in. If not, the model scores for itself and only
its `topk` is answered. Either way the watch goes on until the selection, to see whether an input is changed before it.

Watching adds a microsecond or two to every torch call, and a decode step is little but such calls. So the watch starts
as late as it can: when the cache has returned the keys, or when the indexer calls its `scorer`.
"""

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from dsa_indexer.integrations.fallback import say_once, why_not_scored
from dsa_indexer.integrations.transformers.deferred import (
    FLOAT_DTYPES,
    Deferral,
    DeferredTopK,
    HeadProducts,
    TransposedKeys,
)
from dsa_indexer.integrations.transformers.slots import Slots
from dsa_indexer.integrations.transformers.stand_in import StandIn, refuse
from dsa_indexer.ops.top_k.launch import MAX_K

# On a GPU, an eager decode step over fewer keys waits for the host alone, which the stock operations load less.
LEAST_DECODE_KEYS = 2**19
_CACHE_METHODS = ("update_indexer", "update_compressed_states")  # that return the keys: up to 5.25, and from 5.26 on
_METADATA = (Tensor.shape, Tensor.dtype, Tensor.device, Tensor.ndim, Tensor.layout)


class Watch(TorchFunctionMode):
    """Sees the torch calls of one call of an indexer, on the current thread."""

    def __init__(self, deterministic: bool, may_score: bool) -> None:
        super().__init__()
        self.deferral = Deferral(deterministic, self.stop)
        self.may_score = may_score
        self.is_on = False
        self.is_spared = False
        self.queries: tuple[Tensor, Tensor] | None = None  # before and after `float`, until any other call runs

    def start(self) -> None:
        if not self.is_on and not self.deferral.has_selected:
            self.is_on = True
            self.__enter__()

    def start_unless_small(self, keys: Tensor, tokens: int) -> None:
        """Start, unless this is a small decode step over `[batch, keys, dim]`, and ties may go either way."""
        may_spare = not self.deferral.deterministic and tokens == 1 and keys.is_cuda
        if may_spare and keys.shape[:2].numel() < LEAST_DECODE_KEYS and not torch.cuda.is_current_stream_capturing():
            self.is_spared = True
        else:
            self.start()

    def stop(self) -> None:
        if self.is_on:
            self.is_on = False
            self.__exit__(None, None, None)
        self.queries = None
        self.deferral.shared = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.matmul and len(args) == 2 and isinstance(args[1], TransposedKeys) and not kwargs:
            return self._multiply(*args)
        if func is Tensor.topk and len(args) > 1 and _is_plain_topk(*args, **kwargs):
            return DeferredTopK.of_real_scores(self.deferral, args[0], args[1])
        if func is Tensor.transpose and self.queries is not None and args[1:] == (-1, -2) and args[0].ndim == 3:
            return TransposedKeys(self.deferral.save(args[0]))

        self.queries = None
        if self.deferral.shared and getattr(func, "__self__", None) not in _METADATA:
            self.deferral.copy_if_reached((*args, *kwargs.values()))
        result = func(*args, **kwargs)
        if func is Tensor.float and self.may_score and not kwargs and result.ndim == 4:
            self.queries = args[0], result
        return result

    def _multiply(self, left: Any, transposed: TransposedKeys) -> Any:
        """Answer the product with a stand-in if it is that of 16-bit queries and keys, and else compute it."""
        widened = self.queries
        self.queries = None
        if widened is None or left is not widened[1] or not transposed.is_widened or not transposed.is_unsqueezed:
            _decline("it does not multiply its queries and keys as they are")
            return torch.matmul(left, transposed.compute())

        queries = widened[0]
        keys = transposed.keys.tensor
        if torch.is_autocast_enabled(queries.device.type):  # the model's own product would round them so too
            dtype = torch.get_autocast_dtype(queries.device.type)
            queries = queries.to(dtype)
            keys = keys.to(dtype)
        batch, seq, heads, dim = queries.shape
        reason = why_not_scored(queries, keys)
        if keys.shape[0] != batch or keys.shape[2] != dim:
            reason = "its sequences do not each have keys of the queries' size"
        if reason:
            _decline(reason)
            return torch.matmul(left, transposed.compute())
        terms = {"queries": self.deferral.save(queries), "keys": self.deferral.save(keys)}
        return HeadProducts(self.deferral, (batch, seq, heads, keys.shape[1]), terms)


def _is_plain_topk(scores: Tensor, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True) -> bool:
    """Return whether `top_k` can answer this call of `Tensor.topk` on `[batch, seq, keys]` scores."""
    is_of_rows = scores.ndim == 3 and scores.dtype in FLOAT_DTYPES and dim in (2, -1)
    return is_of_rows and largest and isinstance(k, int) and 0 <= k <= min(scores.shape[2], MAX_K)


class WatchedForward:
    """Takes the place of an indexer's `forward`. An object, not a closure, so that a deep copy runs its own weights."""

    def __init__(self, indexer: Any, deterministic: bool) -> None:
        self.indexer = indexer
        self.deterministic = deterministic
        self.override: Callable[..., Any] | None = vars(indexer).get("forward")  # accelerate sets one, for example
        self.has_scorer = hasattr(indexer, "scorer")
        self.hook = indexer.scorer.register_forward_pre_hook(_start_current_watch) if self.has_scorer else None

    def remove(self) -> None:
        """Leave the indexer as it was before this took the place of its `forward`."""
        if self.hook is not None:
            self.hook.remove()
        if self.override is None:
            del self.indexer.forward
        else:
            self.indexer.forward = self.override

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        may_score = not self.has_scorer or _keeps_its_scores_private(self.indexer.scorer)
        watch = Watch(self.deterministic, may_score)
        try:
            result = self._run_watched(watch, args, kwargs)
        finally:
            watch.stop()
        if isinstance(result, Slots):
            return result.as_result()
        if isinstance(result, StandIn):
            refuse(f"returns its {result.what}")
        if not watch.deferral.has_selected and not watch.is_spared and not is_compiling():
            say_once(
                "the indexer keeps its own scoring and selection: it does not call Tensor.topk as the known ones do"
            )
        return result

    def _run_watched(self, watch: Watch, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run the indexer's own `forward`, and start the watch at the last known point before the scoring."""
        cache = kwargs.get("cache", kwargs.get("past_key_values"))
        if is_compiling() or (not self.has_scorer and cache is None):
            watch.start()
            return self._forward(args, kwargs)

        if self.has_scorer:
            token = _current_watch.set(watch)
            try:
                return self._forward(args, kwargs)
            finally:
                _current_watch.reset(token)

        hidden_states = args[0] if args else kwargs["hidden_states"]
        # The indexer gets the cache itself, so this call shadows its methods. One that is shadowed already is left.
        names = [name for name in _CACHE_METHODS if hasattr(cache, name) and name not in vars(cache)]
        for name in names:
            setattr(cache, name, functools.partial(_update_cache, getattr(cache, name), watch, hidden_states.shape[1]))
        try:
            return self._forward(args, kwargs)
        finally:
            for name in names:
                delattr(cache, name)

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.override is not None:
            return self.override(*args, **kwargs)
        return type(self.indexer).forward(self.indexer, *args, **kwargs)  # the class may have changed since `patch`


def _update_cache(update: Callable[..., Tensor], watch: Watch, tokens: int, /, *args: Any, **kwargs: Any) -> Tensor:
    keys = update(*args, **kwargs)
    watch.start_unless_small(keys, tokens)
    return keys


_current_watch: ContextVar[Watch | None] = ContextVar("watch", default=None)


def _start_current_watch(scorer: nn.Module, args: Any) -> None:
    if not is_compiling() and (watch := _current_watch.get()):
        watch.start()


def _keeps_its_scores_private(scorer: nn.Module) -> bool:
    """Return whether only the indexer reads the scorer's output. Tensor parallelism wraps it to sum over ranks."""
    forward = getattr(scorer, "_old_forward", scorer.forward)  # under accelerate's wrapper, which only moves inputs
    if inspect.ismethod(forward) and not scorer._forward_hooks:
        return True
    _decline("a hook or wrapper reads its scorer's output")
    return False


def _decline(reason: str) -> None:
    if not is_compiling():
        say_once(f"the indexer keeps its own scoring, and only selects with top_k: {reason}")
