"""Stand-ins for the tensors between an indexer's first product and its `topk`. They only record what is asked of them.

The product is fp32 `[batch, seq, heads, keys]`, which is 64 GiB at 16K tokens, and it is never made. A chain of
stand-ins can spell only one formula, so one that reaches `topk` has shown that it computes this:

    topk(mask(scale * sum over heads of weight * relu(query . key))), with a positive scale and at most one mask

torch.compile asks an operator's right-hand tensor first. So `positions < starts` arrives as `starts.gt(positions)`, and
`scores * weights` as `weights.mul(scores)`, in the stand-in's `__torch_function__`.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from dsa_indexer.integrations.transformers.selecting import ScoreTerms, score_and_select, select_from
from dsa_indexer.integrations.transformers.slots import Slots
from dsa_indexer.integrations.transformers.stand_in import StandIn, refuse
from dsa_indexer.ops.arguments import INDEX_DTYPES

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class SavedTensor:
    """A tensor's contents at the moment when the model would have read them."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


class Deferral:
    """The work that one call of an indexer has put off. It keeps the inputs of that work from changing meanwhile."""

    def __init__(self, deterministic: bool, stop_watching: Callable[[], None]) -> None:
        self.deterministic = deterministic
        self.stop_watching = stop_watching
        self.has_selected = False
        self.shared: dict[Any, list[SavedTensor]] = {}  # by the storages that the model can still reach

    def save(self, tensor: Tensor) -> SavedTensor:
        """Keep a tensor for later. A graph has no storages to compare, but its compiler drops a needless copy."""
        if is_compiling():
            return SavedTensor(tensor.clone())
        saved = SavedTensor(tensor)
        self.shared.setdefault(tensor.untyped_storage(), []).append(saved)
        return saved

    def copy_if_reached(self, arguments: Any) -> None:
        """Copy each saved tensor that a torch call with these arguments could write, before the call runs."""
        for argument in arguments:
            if isinstance(argument, Tensor):
                if argument.layout is torch.strided:
                    for saved in self.shared.pop(argument.untyped_storage(), ()):
                        saved.tensor = saved.tensor.clone()
            elif isinstance(argument, (tuple, list)):
                self.copy_if_reached(argument)

    def finish(self) -> None:
        """End the watch before the selection runs. Nothing guards the saved tensors after that."""
        if self.has_selected:
            refuse("selects twice")
        self.has_selected = True
        self.stop_watching()


class TransposedKeys(StandIn):
    """`keys.transpose(-1, -2)`, which must then be widened and given a dimension for the queries' rows."""

    what = "keys"

    def __init__(self, keys: SavedTensor, is_widened: bool = False, is_unsqueezed: bool = False) -> None:
        self.keys = keys
        self.is_widened = is_widened
        self.is_unsqueezed = is_unsqueezed

    def float(self) -> "TransposedKeys":
        return TransposedKeys(self.keys, True, self.is_unsqueezed)

    def unsqueeze(self, dim: int) -> "TransposedKeys":
        if dim != 1 or self.is_unsqueezed:
            refuse(f"unsqueezes its keys at dim {dim}")
        return TransposedKeys(self.keys, self.is_widened, True)

    def compute(self) -> Tensor:
        """Return the real tensor, for a model that multiplies by itself after all."""
        keys = self.keys.tensor.transpose(-1, -2)
        keys = keys.float() if self.is_widened else keys
        return keys.unsqueeze(1) if self.is_unsqueezed else keys


class _Formula(StandIn):
    """A part of the formula. `terms` has the arguments of `ScoreTerms` so far, with each tensor saved."""

    def __init__(self, deferral: Deferral, sizes: tuple[int, int, int, int], terms: dict[str, Any]) -> None:
        self.deferral = deferral
        self.sizes = sizes  # batch, seq, heads and keys
        self.terms = terms

    def _then(self, stage: Any, **terms: Any) -> Any:
        return stage(self.deferral, self.sizes, {**self.terms, **terms})

    def _scaled(self, factor: Any) -> Any:
        """Record a positive factor, which commutes with the ReLU and with the sum over heads."""
        if not isinstance(factor, int | float) or not 0 < factor < math.inf:
            refuse(f"scales its {self.what} by something else than a positive number")
        return self._then(type(self), scale=self.terms.get("scale", 1.0) * factor)


class HeadProducts(_Formula):
    """`[batch, seq, heads, keys]`: each head's product with each key."""

    what = "products"

    def __mul__(self, factor: Any) -> "HeadProducts":
        return self._scaled(factor)

    def relu(self) -> "HeadScores":
        return self._then(HeadScores)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ != "relu":
            refuse(f"passes its products to {func.__name__}")
        if any(args[1:]) or any((kwargs or {}).values()):
            refuse("takes the ReLU in place")
        return args[0].relu()


class HeadScores(_Formula):
    """`[batch, seq, heads, keys]`: the products after the ReLU."""

    what = "heads' scores"

    def __mul__(self, factor: Any) -> "HeadScores":
        if not isinstance(factor, Tensor):
            return self._scaled(factor)
        return self._weighted(HeadScores, factor, (self.sizes[2], 1))

    def sum(self, dim: int) -> "TokenScores":
        if dim not in (2, -2):
            refuse(f"sums along dim {dim}, which is not that of its heads")
        return self._then(TokenScores)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ not in ("matmul", "mul") or kwargs or not isinstance(args[0], Tensor):
            refuse(f"passes its heads' scores to {func.__name__}")
        weights, scores = args
        if func.__name__ == "mul":
            return scores.__mul__(weights)
        return scores._weighted(SummedHeads, weights, (1, scores.sizes[2]))

    def _weighted(self, stage: Any, weights: Tensor, last_sizes: tuple[int, int]) -> Any:
        if "weights" in self.terms:
            refuse("weighs its heads twice")
        if weights.shape != (*self.sizes[:2], *last_sizes) or weights.dtype not in FLOAT_DTYPES:
            refuse(f"weighs its heads by a {weights.dtype} tensor of shape {list(weights.shape)}")
        return self._then(stage, weights=self.deferral.save(weights))


class SummedHeads(_Formula):
    """`[batch, seq, 1, keys]`: the product of the weights and the heads' scores."""

    what = "unsqueezed scores"

    def squeeze(self, dim: int) -> "TokenScores":
        if dim not in (2, -2):
            refuse(f"squeezes its scores at dim {dim}")
        return self._then(TokenScores)


class MaskedScores(_Formula):
    """`[batch, seq, keys]`, from which an indexer can only select."""

    what = "masked scores"
    dtype = torch.float32

    @property
    def device(self) -> torch.device:
        return self.terms["queries"].tensor.device

    @property
    def shape(self) -> tuple[int, int, Any]:
        batch, seq, _, cols = self.sizes
        return batch, seq, cols

    def topk(self, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> "DeferredTopK":
        if dim not in (2, -1) or not largest or not 0 <= k <= self.sizes[3]:
            refuse(f"calls topk({k}, dim={dim}, largest={largest}) on {self.sizes[3]} keys")

        def select(drop_masked: bool) -> Tensor:
            terms: dict[str, Any] = {
                name: term.tensor if isinstance(term, SavedTensor) else term for name, term in self.terms.items()
            }
            for name in ("starts", "ends"):  # only now, since looking at a tensor is slow while the watch is on
                if terms.get(name) is not None:
                    self._require_broadcasts(terms[name], INDEX_DTYPES, 1)
            return score_and_select(ScoreTerms(**terms), k, self.deferral.deterministic, drop_masked)

        return DeferredTopK(self.deferral, select)

    def _require_broadcasts(self, mask: Any, dtypes: tuple[torch.dtype, ...], last_size: int) -> None:
        if not isinstance(mask, Tensor):
            refuse("masks its scores with something else than a tensor or a window")
        full_sizes = (last_size, self.sizes[1], self.sizes[0])
        fits = all(size == full or size == 1 for size, full in zip(mask.shape[::-1], full_sizes, strict=False))
        if mask.dtype not in dtypes or not 1 <= mask.ndim <= 3 or not fits:
            refuse(f"masks its scores with a {mask.dtype} tensor of shape {list(mask.shape)}")


class TokenScores(MaskedScores):
    """`[batch, seq, keys]`, which may still be scaled and masked."""

    what = "scores"

    @property
    def shape(self) -> tuple[int, int, Any]:
        """Before it masks, an indexer reads the last size only to pass it to `torch.arange`."""
        batch, seq, _, _ = self.sizes
        return batch, seq, KeyCount(self.deferral)

    def __truediv__(self, divisor: Any) -> "TokenScores":
        return self._scaled(1 / divisor)

    def __add__(self, mask: Any) -> MaskedScores:
        self._require_broadcasts(mask, FLOAT_DTYPES, self.sizes[3])
        return self._then(MaskedScores, mask=self.deferral.save(mask))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ != "add" or kwargs or not isinstance(args[0], Tensor):
            refuse(f"passes its scores to {func.__name__}")
        mask, scores = args
        return scores.__add__(mask)

    def masked_fill(self, mask: Any, value: Any) -> MaskedScores:
        is_window = isinstance(mask, OutsideWindow) and mask.ends is not None
        # A higher fill could outrank a score, and then the scale would matter.
        highest_fill = -math.inf if is_window else torch.finfo(torch.float32).min
        if not isinstance(value, float) or not value <= highest_fill:
            refuse("fills its masked scores with something else than the lowest value")
        if is_window:
            return self._then(MaskedScores, starts=mask.starts, ends=mask.ends)
        self._require_broadcasts(mask, (torch.bool,), self.sizes[3])
        return self._then(MaskedScores, mask=self.deferral.save(mask), fill=value)


class KeyCount(StandIn):
    """The number of keys. Its `torch.arange` is a stand-in too, so that no `[batch, seq, keys]` mask is made."""

    what = "number of keys"

    def __init__(self, deferral: Deferral) -> None:
        self.deferral = deferral

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.arange or len(args) != 1 or any(name != "device" for name in kwargs or {}):
            refuse(f"passes its number of keys to {func.__name__} in an unknown way")
        return KeyPositions(args[0].deferral)


class KeyPositions(StandIn):
    """`torch.arange(keys)`, whose comparisons give the bounds of the rows' windows."""

    what = "keys' positions"

    def __init__(self, deferral: Deferral) -> None:
        self.deferral = deferral

    def __lt__(self, starts: Any) -> "OutsideWindow":
        return OutsideWindow(self._save_bound(starts), None)

    def __ge__(self, ends: Any) -> "OutsideWindow":
        return OutsideWindow(None, self._save_bound(ends))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ not in ("gt", "le") or kwargs or not isinstance(args[0], Tensor):
            refuse(f"passes its keys' positions to {func.__name__}")
        bound, positions = args
        return positions.__lt__(bound) if func.__name__ == "gt" else positions.__ge__(bound)

    def _save_bound(self, bound: Any) -> SavedTensor:
        if not isinstance(bound, Tensor):
            refuse("compares its keys' positions with something else than a tensor")
        return self.deferral.save(bound)


class OutsideWindow(StandIn):
    """The mask of the keys before each row's start, or from its end on, or both."""

    what = "window mask"

    def __init__(self, starts: SavedTensor | None, ends: SavedTensor | None) -> None:
        self.starts = starts
        self.ends = ends

    def __or__(self, other: Any) -> "OutsideWindow":
        if not isinstance(other, OutsideWindow) or self.ends is not None or other.starts is not None:
            refuse("joins other masks than a window's start and end")
        return OutsideWindow(self.starts, other.ends)


class DeferredTopK(StandIn):
    """The result of `topk`. It selects when it is read, since only then is it known whether -inf will be dropped."""

    what = "topk's result"

    def __init__(self, deferral: Deferral, select: Callable[[bool], Tensor]) -> None:
        self.deferral = deferral
        self.select = select

    @staticmethod
    def of_real_scores(deferral: Deferral, scores: Tensor, k: int) -> "DeferredTopK":
        """Defer only the `topk` of scores that the model has made by itself."""
        saved = deferral.save(scores)

        def select(drop_masked: bool) -> Tensor:
            return select_from(saved.tensor, k, deferral.deterministic, drop_masked)

        return DeferredTopK(deferral, select)

    def run(self, drop_masked: bool) -> Slots:
        """Select, and write -1 for each chosen score of -inf if `drop_masked`."""
        self.deferral.finish()
        return Slots(self.select(drop_masked), slot_dim=2, flattened=(), is_narrowed=True)

    @property
    def indices(self) -> Slots:
        return self.run(drop_masked=False)

    def __iter__(self) -> Iterator[StandIn]:
        return iter((TopKValues(self), TopKIndices(self)))


class _TopKPart(StandIn):
    """A part of `indices.masked_fill(values == -inf, -1)`, which is the one known use of `topk`'s values."""

    def __init__(self, source: DeferredTopK) -> None:
        self.source = source


class TopKValues(_TopKPart):
    what = "topk's values"

    def __eq__(self, other: object) -> Any:
        if not isinstance(other, float) or other != -math.inf:
            refuse("compares its topk's values with something else than -inf")
        return MaskedSlots(self.source)


class MaskedSlots(_TopKPart):
    what = "mask of the chosen scores of -inf"


class TopKIndices(_TopKPart):
    what = "topk's indices"

    def masked_fill(self, mask: Any, value: Any) -> Slots:
        if not isinstance(mask, MaskedSlots) or mask.source is not self.source or not isinstance(value, int):
            refuse("masks its topk's indices by something else than their scores of -inf")
        if value != -1:
            refuse(f"writes {value} for a chosen score of -inf")
        return self.source.run(drop_masked=True)
