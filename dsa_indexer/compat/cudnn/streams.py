"""Runs torch work on the driver's stream handles, which is how cuDNN's callers name a stream."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import SupportsInt

import torch
from torch import Tensor

Stream = SupportsInt | torch.cuda.Stream | None  # a CUstream converts to int
_NULL, _LEGACY, _PER_THREAD = 0, 1, 2  # the handles that the driver reserves


@contextmanager
def running_on(stream: Stream, first: Tensor, *others: Tensor | None) -> Iterator[None]:
    """Make `stream` current, and keep the tensors' memory from being reused until it is done with them."""
    if stream is None or not first.is_cuda:
        yield
        return
    stream = _as_torch_stream(stream, first.device)
    with torch.cuda.stream(stream):
        yield
    for tensor in (first, *others):
        if tensor is not None:
            tensor.record_stream(stream)


def _as_torch_stream(stream: SupportsInt | torch.cuda.Stream, device: torch.device) -> torch.cuda.Stream:
    if isinstance(stream, torch.cuda.Stream):
        if stream.device != device:
            raise ValueError(f"stream must be on the tensors' device, {device}, got one on {stream.device}")
        return stream
    handle = int(stream)
    if handle == _PER_THREAD:
        raise ValueError("stream must be a stream that torch can use, got cudaStreamPerThread")
    if handle in (_NULL, _LEGACY):  # ExternalStream(0) would be a new stream, ordered with nothing
        return torch.cuda.default_stream(device)
    return torch.cuda.ExternalStream(handle, device)
