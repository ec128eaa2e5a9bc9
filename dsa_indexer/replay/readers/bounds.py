"""Spots the entries of a file that could bound its rows. A replay without them would pass, and prove nothing.

An entry is judged by its contents alone, since its name may be anything.
"""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from dsa_indexer.capture.layout import Layout
from dsa_indexer.ops.calls import TopKCall
from dsa_indexer.ops.top_k.reference import top_k_windows

_LIST_OF_INTEGERS = re.compile(r"[\s\[(]*-?\d{1,18}([\s,;\[\]()]+-?\d{1,18})*[\s,;\])]*")


def could_bound(value: Any, call: TopKCall) -> bool:
    """Whether an entry that `call` leaves out could cut its windows short, as lengths, starts, a mask or a switch."""
    if isinstance(value, str):  # safetensors metadata holds nothing else
        is_list = _LIST_OF_INTEGERS.fullmatch(value)
        return bool(is_list) and could_bound([int(each) for each in re.findall(r"-?\d+", value)], call)
    try:
        array = torch.as_tensor(value).detach()
    except (TypeError, ValueError, RuntimeError, OverflowError):  # such as a ragged list
        parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
        return any(could_bound(part, call) for part in parts)
    if array.numel() == 0 or array.is_complex() or array.is_quantized:
        return False
    if not array.is_cpu or array.layout is not torch.strided or array.is_nested:  # its numbers cannot be read
        return not array.is_floating_point()
    if array.dtype is torch.bool:
        return array.dim() > 0 or bool(array)

    rows, cols = call.scores.shape
    numbers = _stored_numbers(array)
    if array.dim() > 0 and array.shape[-1] == cols and _is_mask(numbers):
        return True
    is_vector = array.dim() == 0 or array.numel() in array.shape  # of any length: it may be padded, or cumulative
    if not is_vector and array.numel() > 2 * rows:
        # More than a start and an end for each row: activations, a kernel's answer, or else a table of some kind.
        return not array.is_floating_point() and array.shape != (rows, call.k) and _cuts_short(numbers, call)
    return bool((numbers.double().frac() == 0).all()) and _cuts_short(numbers, call)


def _stored_numbers(array: Tensor) -> Tensor:
    """Flatten an array. Of one that repeats its memory, and so may be huge, take that memory once."""
    extent = Layout.of(array).extent
    return array.as_strided((extent,), (1,)) if extent < array.numel() else array.flatten()


def _is_mask(numbers: Tensor) -> bool:
    """Whether there are zeros and just one other value, as in a mask that is multiplied or added."""
    values = numbers.float()
    others = values[values != 0]
    return 0 < len(others) < len(values) and bool((others == others[0]).all())


def _cuts_short(numbers: Tensor, call: TopKCall) -> bool:
    """Whether one of the numbers, or a step between cumulative ones, is too few tokens to reach a window's end."""
    _, end = top_k_windows(call)
    longest = int(end.max()) if len(end) else 0
    tokens = float(longest * call.compress_ratio + call.next_n - 1)
    values = numbers.double()
    steps = values.diff()
    is_cumulative = bool((steps >= 0).all())
    return bool((values < tokens).any()) or (is_cumulative and bool(((steps > 0) & (steps < tokens)).any()))
