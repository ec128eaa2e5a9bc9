"""Watches an indexer's torch calls for the line that begins its scoring:

    torch.matmul(q.float(), k.transpose(-1, -2).float().unsqueeze(1))

If `score` takes that `q` and `k`, the transpose is answered with a stand-in, and the watch is over. If not, the model
scores for itself and only its `topk` is answered.

Watching adds a microsecond to every torch call, and a decode step is little but such calls. So the watch starts as late
as it can: when the cache has returned the keys, or when the indexer calls its `scorer`. In a small decode step it
does not start at all.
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

from dsa_indexer.integrations.notices import say_once
from dsa_indexer.integrations.scorable import why_not_scored
from dsa_indexer.integrations.transformers.deferred import CHANGED, Keys
from dsa_indexer.integrations.transformers.selecting import Chosen, Request, Selection, select_from

# On a GPU, an eager decode step over fewer keys waits for the host alone, which the stock operations load less.
LEAST_DECODE_KEYS = 2**19


class Watch(TorchFunctionMode):
    """Over one call of an indexer, on the current thread."""

    def __init__(self, deterministic: bool | None, may_defer: bool) -> None:
        super().__init__()
        self.deterministic, self.may_defer = deterministic, may_defer
        self.is_on = self.is_spared = self.has_answered = False
        self.widened: Tensor | None = None  # by the call just before

    def start(self) -> None:
        if not self.is_on:
            self.is_on = True
            self.__enter__()

    def start_unless_small(self, keys: Tensor, tokens: int) -> None:
        """`keys` is `[batch, keys, dim]`, and `tokens` are the new ones of each sequence."""
        is_small = tokens == 1 and keys.is_cuda and keys.shape[0] * keys.shape[1] < LEAST_DECODE_KEYS
        if is_small and not self.deterministic and not torch.cuda.is_current_stream_capturing():
            self.is_spared = True
        else:
            self.start()

    def stop(self) -> None:
        if self.is_on:
            self.is_on = False
            self.__exit__(None, None, None)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        queries, self.widened = self.widened, None
        if func is Tensor.float:
            self.widened = args[0]
        elif func is Tensor.topk:
            return self._topk(*args, **(kwargs or {}))
        elif func is Tensor.transpose and queries is not None and args[1:] == (-1, -2):
            request = self._request(queries, args[0])
            if request is not None:
                self.has_answered = True
                return Keys(request, self.stop)
        return func(*args, **(kwargs or {}))

    def _request(self, queries: Tensor, keys: Tensor) -> Request | None:
        if not self.may_defer or queries.dim() != 4 or keys.dim() != 3:
            return None
        device = "cuda" if queries.is_cuda else "cpu"
        if torch.is_autocast_enabled(device):  # the model's own product would round them so too
            dtype = torch.get_autocast_dtype(device)
            queries, keys = queries.to(dtype), keys.to(dtype)
        if reason := why_not_scored(queries, keys):
            _decline(reason)
            return None
        return Request(queries, keys, self.deterministic)

    def _topk(self, scores: Tensor, k: int, dim: int = -1) -> Selection:
        if dim != -1:
            raise RuntimeError(f"the indexer selects along dim {dim}: {CHANGED}")
        self.has_answered = True
        return Selection(functools.partial(self._select, scores, k))

    def _select(self, scores: Tensor, k: int, with_values: bool) -> Chosen:
        self.stop()
        return select_from(scores, k, self.deterministic, with_values)


class WatchedForward:
    """Takes the place of an indexer's `forward`. An object, not a closure, so that a deep copy runs its own weights."""

    def __init__(self, indexer: Any, deterministic: bool | None) -> None:
        self.original: Callable[..., Tensor] = indexer.forward
        self.deterministic = deterministic
        self.scorer: nn.Module | None = getattr(indexer, "scorer", None)
        self.hook = None if self.scorer is None else self.scorer.register_forward_pre_hook(_start_current_watch)

    def undo(self) -> Callable[..., Tensor]:
        if self.hook is not None:
            self.hook.remove()
        return self.original

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        watch = Watch(self.deterministic, self.scorer is None or _keeps_its_scores_private(self.scorer))
        try:
            indices = self._run(watch, args, kwargs)
        finally:
            watch.stop()
        if not (watch.has_answered or watch.is_spared):
            raise RuntimeError(f"the indexer never called Tensor.topk: {CHANGED}")
        return indices if self.scorer is None else indices.long()  # deepseek_v4 returns `topk`'s own dtype

    def _run(self, watch: Watch, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        cache = "cache" if "cache" in kwargs else "past_key_values"
        if is_compiling() or (self.scorer is None and kwargs.get(cache) is None):
            watch.start()
        elif self.scorer is None:
            kwargs[cache] = _StartingCache(
                kwargs[cache], watch, (args[0] if args else kwargs["hidden_states"]).shape[1]
            )
        else:
            token = _current_watch.set(watch)
            try:
                return self.original(*args, **kwargs)
            finally:
                _current_watch.reset(token)
        return self.original(*args, **kwargs)


class _StartingCache:
    """The model's cache, which starts the watch once it has returned the keys."""

    def __init__(self, cache: Any, watch: Watch, tokens: int) -> None:
        self._cache, self._watch, self._tokens = cache, watch, tokens

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    def update_indexer(self, *args: Any, **kwargs: Any) -> Tensor:  # up to 5.25
        keys = self._cache.update_indexer(*args, **kwargs)
        self._watch.start_unless_small(keys, self._tokens)
        return keys

    def update_compressed_states(self, *args: Any, **kwargs: Any) -> Tensor:
        keys = self._cache.update_compressed_states(*args, **kwargs)
        self._watch.start_unless_small(keys, self._tokens)
        return keys


_current_watch: ContextVar[Watch | None] = ContextVar("watch", default=None)


def _start_current_watch(scorer: nn.Module, args: Any) -> None:
    if not is_compiling() and (watch := _current_watch.get()):
        watch.start()


def _keeps_its_scores_private(scorer: nn.Module) -> bool:
    """A hook needs real scores, and so does tensor parallelism, which wraps `forward` to sum them over ranks."""
    forward = getattr(scorer, "_old_forward", scorer.forward)  # under accelerate's wrapper, which only moves inputs
    if inspect.ismethod(forward) and not scorer._forward_hooks:
        return True
    _decline("a hook or wrapper reads its scorer's output")
    return False


def _decline(reason: str) -> None:
    if not is_compiling():
        say_once(f"the indexer keeps its own scoring, and only selects with top_k: {reason}")
