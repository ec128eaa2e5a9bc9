"""Spots the entries of a file that might bound its rows. A replay without them would pass, and prove nothing."""

import re
from typing import Any

import torch
from torch import Tensor

_BOUND_WORDS = re.compile(
    r"lens?(?![a-z])|length|start|begin|stop|bound|limit|window|valid|context|causal|mask|compress|draft|next"
    r"|(?<![a-z])(ends?|k[se]|n|ctx|pos|positions?|cols|lo|hi)(?![a-z])"
)
_RESULT_NAMES = re.compile(r"(\w+_)?(indices|values|counts)|out|output|expected")


def might_be_bound(name: str, value: Any, scores: Tensor) -> bool:
    """Whole numbers in a shape that could describe the rows, a mask, or any number under a telling name."""
    telling = bool(_BOUND_WORDS.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()))
    if isinstance(value, str):
        return telling and any(map(str.isdigit, value))
    try:
        array = torch.as_tensor(value).detach()
    except (TypeError, ValueError, RuntimeError, OverflowError):  # such as a ragged list
        return telling or (isinstance(value, list | tuple) and not all(isinstance(each, str) for each in value))
    if array.numel() == 0 or (array.dim() == 0 and array.dtype is torch.bool and not array):
        return False
    if telling or array.dim() == 0 or _RESULT_NAMES.fullmatch(name):
        return telling
    if array.dtype is torch.bool and array.shape[-1] == scores.shape[1]:
        return True
    is_vector = array.numel() in array.shape  # of any length: it may be padded, or cumulative
    return (is_vector or array.numel() <= 2 * len(scores)) and _is_whole(array)


def _is_whole(array: Tensor) -> bool:
    if array.is_floating_point() and array.is_cpu and array.layout is torch.strided:
        return bool((array.double().frac() == 0).all())
    return not array.is_complex()
