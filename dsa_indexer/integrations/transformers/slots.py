"""The stand-in for `topk`'s indices, and for all that an indexer makes of them before it returns.

`torch.topk` gives int64 indices in the order of their scores. `top_k` gives the same set in int32, and in another
order. Sorting and widening them would cost time and memory, so `Slots` takes only operations that treat all slots of a
row alike. The indexer's result is then its own, but for the order within each row.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dsa_indexer.integrations.transformers.stand_in import StandIn, refuse

# The operators appear under both of their names, since eager calls and torch.compile differ in which they give.
_ELEMENTWISE = {"add", "sub", "mul", "ge", "le", "bitwise_not", "clamp_min", "masked_fill", "where", "full_like"}
_ELEMENTWISE |= {"__add__", "__sub__", "__mul__", "__ge__", "__le__"}


def _operator(func: Callable[..., Tensor]) -> Callable[..., "Slots"]:
    def method(*args: Any) -> "Slots":
        return _elementwise(func, args)

    return method


class Slots(StandIn):
    """A tensor that equals the model's own, but for a permutation of each row along one dimension.

    Attributes:
        tensor: The real tensor.
        slot_dim: The permuted dimension.
        flattened: The shape before each `flatten` so far, with its first dimension. Two tensors from one selection are
            permuted alike if these agree.
        is_narrowed: Whether `tensor` is int32 where the model's would be int64.
    """

    what = "selection"

    def __init__(self, tensor: Tensor, slot_dim: int, flattened: tuple[Any, ...], is_narrowed: bool) -> None:
        self.tensor = tensor
        self.slot_dim = slot_dim
        self.flattened = flattened
        self.is_narrowed = is_narrowed

    @property
    def shape(self) -> torch.Size:
        return self.tensor.shape

    @property
    def device(self) -> torch.device:
        return self.tensor.device

    @property
    def dtype(self) -> torch.dtype:
        return torch.int64 if self.is_narrowed else self.tensor.dtype

    def widened(self) -> Tensor:
        """Return the tensor in the model's own dtype, in which arithmetic cannot wrap sooner than the model's."""
        return self.tensor.long() if self.is_narrowed else self.tensor

    def holding(self, tensor: Tensor, is_narrowed: bool = False) -> "Slots":
        """Return the stand-in for another tensor that is permuted as this one is."""
        return Slots(tensor, self.slot_dim, self.flattened, is_narrowed)

    def as_result(self) -> Tensor:
        """Return the tensor for the model's attention, which reads each row as a set."""
        if self.slot_dim != 2 or self.tensor.ndim != 3:
            refuse(f"returns its selection in the shape {list(self.shape)}")
        return self.widened()

    __add__ = _operator(torch.add)
    __sub__ = _operator(torch.sub)
    __mul__ = _operator(torch.mul)
    __ge__ = _operator(torch.ge)
    __le__ = _operator(torch.le)
    __invert__ = _operator(torch.bitwise_not)
    clamp_min = _operator(torch.clamp_min)
    masked_fill = _operator(torch.masked_fill)

    def to(self, dtype: torch.dtype) -> "Slots":
        if not isinstance(dtype, torch.dtype):
            refuse("moves its selection")
        return self.holding(self.tensor.to(dtype))

    def expand_as(self, other: "Slots") -> "Slots":
        if not isinstance(other, Slots):
            refuse("expands its selection to another tensor's shape")
        _require_slotwise((self, other))
        return self.holding(self.tensor.expand_as(other.tensor), self.is_narrowed)

    def flatten(self, start_dim: int) -> "Slots":
        start = start_dim % self.tensor.ndim
        if not 1 <= start <= self.slot_dim:
            refuse(f"flattens its selection from dim {start_dim}")
        flattened = (*self.flattened, (tuple(self.shape), start))
        return Slots(self.tensor.flatten(start), start, flattened, self.is_narrowed)

    def reshape_as(self, other: "Slots") -> "Slots":
        """Undo a `flatten` of `other`."""
        if not isinstance(other, Slots) or self.flattened != (*other.flattened, (tuple(other.shape), self.slot_dim)):
            refuse("reshapes its selection")
        return other.holding(self.tensor.reshape_as(other.tensor), self.is_narrowed)

    def __getitem__(self, index: Any) -> "Slots":
        """Take `[..., None]`, and a `[..., :n]` that cuts nothing off."""
        if isinstance(index, tuple) and len(index) == 2 and index[0] is Ellipsis:
            last = index[1]
            if last is None:
                return self.holding(self.tensor[..., None], self.is_narrowed)
            is_prefix = isinstance(last, slice) and last.start is None and last.step is None
            if is_prefix and (last.stop is None or last.stop >= self.shape[-1]):
                return self
        refuse("takes a part of its selection, whose order is not that of the scores")

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> "Slots":
        name = func.__name__
        if name in _ELEMENTWISE and not kwargs and (name != "where" or len(args) == 3):
            return _elementwise(func, args)
        if name in _FUNCTIONS:
            return _FUNCTIONS[name](*args, **(kwargs or {}))
        refuse(f"passes its selection to {name}")


def _require_slotwise(operands: tuple[Any, ...]) -> Slots:
    """Raise unless broadcasting the operands pairs each slot with itself alone. Return the first `Slots` of them."""
    tracked = [operand for operand in operands if isinstance(operand, Slots)]
    if not tracked:
        refuse("looks something up in its selection")
    first = tracked[0]
    ndim = first.tensor.ndim
    from_end = first.slot_dim - ndim
    for operand in operands:
        if isinstance(operand, Slots):
            is_alike = operand.flattened == first.flattened and operand.tensor.ndim == ndim
        elif isinstance(operand, Tensor):
            is_alike = operand.ndim < -from_end or (operand.ndim <= ndim and operand.shape[from_end] == 1)
        else:
            is_alike = isinstance(operand, int | float)
        if not is_alike:
            refuse("treats the slots of its selection differently, whose order is not that of the scores")
    return first


def _unwrap(operands: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(operand.widened() if isinstance(operand, Slots) else operand for operand in operands)


def _elementwise(func: Callable[..., Tensor], operands: tuple[Any, ...]) -> Slots:
    return _require_slotwise(operands).holding(func(*_unwrap(operands)))


def _ends_in_slots(operand: Any) -> bool:
    return isinstance(operand, Slots) and operand.slot_dim == operand.tensor.ndim - 1


def _gather(table: Any, dim: int, index: Any) -> Slots:
    if not (isinstance(table, Tensor) and dim == -1 and _ends_in_slots(index)):
        refuse("gathers from its selection, or across its rows")
    return index.holding(table.gather(-1, index.widened()))


def _index(table: Any, indices: Any) -> Slots:
    """Answer `table[rows, slots]`. Integer tensors alone put their broadcast shape first, as they are."""
    are_integers = isinstance(indices, tuple) and all(
        isinstance(each, Tensor | Slots) and each.dtype in (torch.int32, torch.int64) for each in indices
    )
    if not (isinstance(table, Tensor) and are_integers):
        refuse("indexes a tensor by its selection in an unknown way")
    return _require_slotwise(indices).holding(table[_unwrap(indices)])


def _searchsorted(table: Any, slots: Any, *, right: bool = False, out_int32: bool = False) -> Slots:
    if not (isinstance(table, Tensor) and _ends_in_slots(slots)):
        refuse("searches in its selection")
    return slots.holding(torch.searchsorted(table, slots.tensor, right=right, out_int32=out_int32))


def _pad(slots: Slots, pad: Any, mode: str = "constant", value: float | None = None) -> Slots:
    is_appending = len(pad) == 2 and pad[0] == 0 and pad[1] >= 0
    if not (_ends_in_slots(slots) and is_appending and mode == "constant" and value == -1):
        refuse("pads its selection with something else than -1 at the end")
    return slots.holding(functional.pad(slots.tensor, pad, value=-1), slots.is_narrowed)


def _cat(tensors: Any, dim: int = 0) -> Slots:
    slots, *appended = tensors
    if not (_ends_in_slots(slots) and dim == -1 and all(isinstance(each, Tensor) for each in appended)):
        refuse("joins its selection to something else than a tail")
    return slots.holding(torch.cat([slots.widened(), *appended], dim=-1))


_FUNCTIONS: dict[str, Callable[..., Slots]] = {
    "gather": _gather,
    "__getitem__": _index,
    "searchsorted": _searchsorted,
    "pad": _pad,
    "cat": _cat,
}
