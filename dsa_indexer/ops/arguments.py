"""Checks of single arguments, whose errors name them. They look at metadata only, never at a tensor's contents."""

from typing import Any

import torch
from torch import Tensor

INDEX_DTYPES = (torch.int32, torch.int64)
INT32_MAX = 2**31 - 1


class Refusal(Exception):
    """A call that this library does not take. Nothing was launched, so another kernel may serve it."""


class ArgumentTypeError(Refusal, TypeError):
    """An argument has the wrong type or dtype."""


class ArgumentValueError(Refusal, ValueError):
    """An argument has the wrong shape, layout, device or value."""


def require_tensor(name: str, tensor: Any, dtypes: tuple[torch.dtype, ...], device: torch.device | None) -> None:
    """Raise unless `tensor` is dense, has one of `dtypes`, and lies on `device` if that is given."""
    if not isinstance(tensor, Tensor):
        raise ArgumentTypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        raise ArgumentTypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
    if tensor.layout is not torch.strided:
        raise ArgumentTypeError(f"{name} must be a dense tensor, got layout {tensor.layout}")
    if device is not None and tensor.device != device:
        raise ArgumentValueError(f"{name} must be on {device} like the other tensors, got {tensor.device}")


def require_int(name: str, value: Any, limit: int, minimum: int = 1) -> None:
    """Raise unless `value` is an int from `minimum` to `limit`."""
    if type(value) is not int and not isinstance(value, torch.SymInt):
        raise ArgumentTypeError(f"{name} must be an int, got {type(value).__name__}")
    if not minimum <= value <= limit:
        raise ArgumentValueError(f"{name} must be from {minimum} to {limit}, got {value}")


def require_row_vector(name: str, vector: Tensor, rows: int, device: torch.device) -> None:
    """Raise unless `vector` has an integer for each row."""
    require_tensor(name, vector, INDEX_DTYPES, device)
    if vector.shape != (rows,):
        raise ArgumentValueError(f"{name} must have shape [{rows}], one entry per row, got {list(vector.shape)}")


def validate_buffer(
    name: str, buffer: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> None:
    """Raise unless the kernel can write each element of a caller's output buffer exactly once."""
    require_tensor(name, buffer, (dtype,), device)
    if buffer.shape != shape:
        raise ArgumentValueError(f"{name} must have shape {list(shape)}, got {list(buffer.shape)}")
    if buffer.requires_grad:
        raise ArgumentValueError(f"{name} must not require gradients, since it is overwritten: detach it")
    if not buffer.is_contiguous():
        strides = buffer.stride()
        if len(shape) == 1 or (strides[1] != 1 and shape[1] > 1) or strides[0] < shape[1]:
            raise ArgumentValueError(
                f"{name} must have contiguous rows that do not overlap, got strides {list(strides)}"
            )
