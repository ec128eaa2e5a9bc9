"""Remembers eager calls by their metadata, since a model repeats each of them in every layer.

Checking and packing eight tensors takes twice the host time of recognising them.
"""

from typing import Any, Generic, TypeVar

from torch import Tensor

from dsa_indexer.ops.dispatch import recorders
from dsa_indexer.ops.score.launch import KEY_ALIGNMENT

_CAPACITY = 4096

Launcher = TypeVar("Launcher")
Inputs = tuple[Any, ...]  # the queries, the keys and the other arguments that are only read
Written = tuple[Tensor | None, ...]


class Repeats(Generic[Launcher]):
    """One operator's valid calls, each with the shape of its output and a launcher that serves any like it."""

    def __init__(self) -> None:
        self._known: dict[tuple, tuple[tuple[int, int], Launcher]] = {}

    def recall(self, inputs: Inputs, written: Written) -> tuple[tuple[int, int], Launcher] | None:
        """No tensor may be of a subclass."""
        try:
            known = self._known.get(_signature(inputs, written))
        except (AttributeError, RuntimeError, TypeError):  # it is not even of the right form, as validation will say
            return None
        if known is None or recorders or (inputs[0].data_ptr() | inputs[1].data_ptr()) % KEY_ALIGNMENT:
            return None
        return known

    def remember(self, inputs: Inputs, written: Written, shape: tuple[int, int], launcher: Launcher) -> None:
        if len(self._known) >= _CAPACITY:
            self._known.clear()
        self._known[_signature(inputs, written)] = shape, launcher


def _signature(inputs: Inputs, written: Written) -> tuple:
    """All that validation and a launcher depend on. The types tell 1 from 1.0 and True."""
    read = [(x.shape, x.stride(), x.dtype, x.device) if type(x) is Tensor else x for x in inputs]
    buffers = [x if x is None else (x.shape, x.stride(), x.dtype, x.device, x.requires_grad) for x in written]
    return *read, *buffers, *map(type, inputs)
