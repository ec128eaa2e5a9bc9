"""Remembers eager calls by their metadata, since a model repeats each of them in every layer.

Checking and packing eight tensors takes twice the host time of recognising them.
"""

from torch import Tensor

from dsa_indexer.ops.dispatch import recorders
from dsa_indexer.ops.indexer import launch
from dsa_indexer.ops.indexer.call import Call
from dsa_indexer.ops.indexer.validation import ALIGNMENT

_CAPACITY = 4096
_known: dict[tuple, tuple[tuple[int, int], launch.Launcher]] = {}


def recall(call: Call, out: Tensor | None) -> tuple[tuple[int, int], launch.Launcher] | None:
    """The scores' shape and the launcher, if a call like this one has been valid. Its tensors must be plain ones."""
    try:
        known = _known.get(_signature(call, out))
    except (AttributeError, RuntimeError, TypeError):  # it is not even of the right form, as validation will say
        return None
    if known is None or recorders or (call.queries.data_ptr() | call.keys.data_ptr()) % ALIGNMENT:
        return None
    return known


def remember(call: Call, out: Tensor | None, scores: Tensor) -> None:
    """After a valid call has filled `scores`."""
    if scores.is_cuda and scores.numel() and launch.reads_in_place(call.queries):
        if len(_known) >= _CAPACITY:
            _known.clear()
        rows, cols = scores.shape
        _known[_signature(call, out)] = (rows, cols), launch.prepare(call, masks=out is None)


def _signature(call: Call, out: Tensor | None) -> tuple:
    """All that validation and the launcher depend on. The types tell 1 from 1.0 and True."""
    *tensors, next_n, compress_ratio, requests, relative = call
    layouts = [None if t is None else (t.shape, t.stride(), t.dtype, t.device) for t in (*tensors, requests, out)]
    tracked = out is not None and out.requires_grad
    return *layouts, tracked, relative, next_n, compress_ratio, type(next_n), type(compress_ratio)
