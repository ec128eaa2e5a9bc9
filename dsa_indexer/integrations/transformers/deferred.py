"""Stand-ins for the tensors between an indexer's first product and its `topk`. They only note what is asked of them.

The product is fp32 `[batch, seq, heads, keys]`, which is 64 GiB at 16K tokens, and it is never made. Each stand-in
takes the few operations that the supported indexers apply at its stage. Any other is an error, never a wrong answer.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional

from dsa_indexer.integrations.transformers.selecting import Request, Selection, score_and_select

CHANGED = "this version of transformers is not supported"
# torch.compile asks an operator's right-hand tensor first, so `columns < starts` arrives as `starts.gt(columns)`.
_REFLECTED = {"gt": "__lt__", "le": "__ge__", "mul": "__mul__", "add": "__add__"}


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise RuntimeError(f"the indexer {what}: {CHANGED}")


class _StandIn:
    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"the indexer uses .{name} of its {type(self).__name__.lower()}: {CHANGED}")

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.matmul and isinstance(args[1], Keys | Products):
            return args[1].multiplied_by(args[0])
        if func is functional.relu:
            return args[0].relu()
        if func.__name__ in _REFLECTED and isinstance(args[1], _StandIn):
            return getattr(args[1], _REFLECTED[func.__name__])(args[0])
        _require(func is torch.arange and len(args) == 1, f"passes its {cls.__name__.lower()} to {func.__name__}")
        return args[0]


class Keys(_StandIn):
    """The transposed keys."""

    def __init__(self, request: Request, stop_watch: Callable[[], None]) -> None:
        self.request, self.stop_watch = request, stop_watch

    def float(self) -> "Keys":
        self.stop_watch()  # here, since a torch function mode cannot leave from within its own handler
        return self

    def unsqueeze(self, dim: int) -> "Keys":
        _require(dim == 1, f"unsqueezes its keys at dim {dim}")
        return self

    def multiplied_by(self, queries: Tensor) -> "Products":
        _require(queries.shape == self.request.queries.shape, "multiplies its keys by other queries")
        return Products(self.request)


class _Scalable(_StandIn):
    """A positive factor commutes with the ReLU and with the sum over heads."""

    def __init__(self, request: Request) -> None:
        self.request = request

    def __mul__(self, factor: Any) -> Any:
        _require(isinstance(factor, float) and factor > 0, "scales its scores by more than a positive number")
        _require(self.request.mask is None, "scales its masked scores")
        self.request.scale *= factor
        return self

    def __truediv__(self, divisor: float) -> Any:
        return self * (1 / divisor)


class Products(_Scalable):
    """`[batch, seq, heads, keys]`: each head's product with each key."""

    is_rectified = False

    def relu(self) -> "Products":
        _require(self.request.weights is None, "weighs its heads before the ReLU")
        self.is_rectified = True
        return self

    def __mul__(self, factor: Any) -> "Products":
        if not isinstance(factor, Tensor):
            return super().__mul__(factor)
        self._weigh(factor, (self.request.queries.shape[2], 1))
        return self

    def multiplied_by(self, weights: Tensor) -> "Scores":
        self._weigh(weights, (1, self.request.queries.shape[2]))
        return self.sum(2)

    def sum(self, dim: int) -> "Scores":
        _require(self.is_rectified and dim in (2, -2), "sums something else than its heads' ReLUs")
        return Scores(self.request)

    def _weigh(self, weights: Tensor, last_dims: tuple[int, int]) -> None:
        fits = self.request.weights is None and weights.shape == (*self.request.queries.shape[:2], *last_dims)
        _require(fits, f"weighs its heads by a tensor of shape {list(weights.shape)}")
        self.request.weights = weights


class Scores(_Scalable):
    """`[batch, seq, keys]`."""

    dtype = torch.float32

    @property
    def device(self) -> torch.device:
        return self.request.queries.device

    @property
    def shape(self) -> tuple[int, int, Any]:
        """Before it masks, an indexer reads the last size only to pass it to `torch.arange`."""
        request = self.request
        is_masked = request.mask is not None or request.ends is not None
        return request.queries.shape[0], request.queries.shape[1], request.keys.shape[1] if is_masked else Columns()

    def squeeze(self, dim: int) -> "Scores":
        _require(dim == -2, f"squeezes its scores at dim {dim}")
        return self

    def masked_fill(self, mask: "Tensor | Outside", value: float) -> "Scores":
        if not isinstance(mask, Outside):
            return self._mask(mask, value)
        _require(value == -torch.inf and mask.ends is not None, "fills its windows' surroundings in another way")
        self.request.starts, self.request.ends = mask.starts, mask.ends
        return self

    def __add__(self, mask: Tensor) -> "Scores":
        return self._mask(mask, None)

    def topk(self, k: int, dim: int = -1) -> Selection:
        _require(dim == -1, f"selects along dim {dim}")
        return Selection(lambda with_values: score_and_select(self.request, k, with_values))

    def _mask(self, mask: Tensor, fill: float | None) -> "Scores":
        _require(isinstance(mask, Tensor) and self.request.mask is None, "masks its scores twice")
        self.request.mask, self.request.fill = mask, fill
        return self


class Columns(_StandIn):
    """The number of keys, and its own `torch.arange`. Comparisons give bounds, not a `[batch, seq, keys]` mask."""

    def __lt__(self, starts: Tensor) -> "Outside":
        return Outside(starts, None)

    def __ge__(self, ends: Tensor) -> "Outside":
        return Outside(None, ends)


class Outside(_StandIn):
    """The mask of the columns outside each row's window. The bounds are `[batch, seq, 1]`."""

    def __init__(self, starts: Tensor | None, ends: Tensor | None) -> None:
        self.starts, self.ends = starts, ends

    def __or__(self, other: "Outside") -> "Outside":
        _require(isinstance(other, Outside) and self.ends is None and other.starts is None, "joins other masks")
        return Outside(self.starts, other.ends)
