"""Catches the stores that checking an answer cannot: slots never written, and writes to anything else."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dsa_indexer.capture.layout import Layout, aligned_bytes, surroundings
from dsa_indexer.capture.recording import operator_of
from dsa_indexer.ops.operator import AnyCall, Operator, device_of, tensors_of

POISON = 0xA5  # repeated, it is neither a column, nor -1, nor -inf, nor a likely score
BAND = 2**16  # bytes on either side of a buffer: four rows of the largest output
_MAX_COPIED_BYTES = 2**28


def poison_value(dtype: torch.dtype) -> float:
    """Return the number that an unwritten element of a guard's buffer holds."""
    return torch.full((dtype.itemsize,), POISON, dtype=torch.uint8).view(dtype).item()


class _Buffer(NamedTuple):
    name: str
    memory: Tensor  # bytes: a band, the tensor with its gaps, a band
    tensor: Tensor


class Guard:
    """Hands out poisoned buffers between guard bands, and remembers the call's inputs. Make it before the launch.

    guard = Guard(call, operator)
    result = guard.outputs()
    operator.run(call, result, None)
    problem = guard.find_damage() or operator.find_fault(call, result, expected)
    """

    def __init__(self, call: AnyCall, operator: Operator | None = None, watches_inputs: bool = True) -> None:
        self.device = device_of(call)
        self._call = call
        self._operator = operator or operator_of(call)
        self._outputs = self._operator.outputs(call)
        self._buffers: list[_Buffer] = []
        watched = tensors_of(call) if watches_inputs else {}
        self._inputs = {name: (tensor, _fingerprint(tensor).clone()) for name, tensor in watched.items()}

    def outputs(self, **wanted: bool) -> Any:
        """Allocate a result of contiguous buffers, but for the fields that are switched off, as in `values=False`."""
        fields = zip(self._outputs, self._operator.result_type._fields, strict=True)
        names = [name for name, field in fields if wanted.get(field, True)]
        return self.outputs_like({name: Layout.dense(self._outputs[name].shape) for name in names})

    def outputs_like(self, layouts: dict[str, Layout]) -> Any:
        """Allocate a result of buffers with the given layouts, which are under the outputs' keywords."""
        made = {name: self.allocate(name, layout, self._outputs[name].dtype) for name, layout in layouts.items()}
        return self._operator.result(self._call, made)

    def allocate(self, name: str, layout: Layout, dtype: torch.dtype) -> Tensor:
        """Allocate a poisoned tensor between two guard bands. A report calls it `name`."""
        lead = BAND + layout.alignment
        memory = aligned_bytes(lead + layout.extent * dtype.itemsize + BAND, self.device).fill_(POISON)
        tensor = memory.view(dtype).as_strided(layout.shape, layout.strides, lead // dtype.itemsize)
        self._buffers.append(_Buffer(name, memory, tensor))
        return tensor

    def find_damage(self) -> str | None:
        """Say what was written that should not have been, or return None."""
        changed = {name: (_fingerprint(tensor) != before).any() for name, (tensor, before) in self._inputs.items()}
        strays = [_stray_bytes(buffer) for buffer in self._buffers]
        if not torch.stack([*changed.values(), *(stray.any() for stray in strays)]).any():  # one wait for the GPU
            return None
        damage = [f"the input {name} was written to" for name, written in changed.items() if written]
        damage += [_place(stray, buffer) for stray, buffer in zip(strays, self._buffers, strict=True) if stray.any()]
        return damage[0]


class GuardedAllocations(TorchFunctionMode):
    """Serves `torch.empty` and its kin from a guard, for kernels that allocate their own outputs and scratch."""

    def __init__(self, guard: Guard) -> None:
        super().__init__()
        self._guard = guard

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        made = func(*args, **(kwargs or {}))
        if func in (torch.empty, torch.empty_like, Tensor.new_empty) and self._can_replace(made):
            name = f"the kernel's {str(made.dtype).removeprefix('torch.')} {list(made.shape)} buffer"
            return self._guard.allocate(name, Layout.of(made)._replace(alignment=0), made.dtype)
        return made

    def _can_replace(self, made: Tensor) -> bool:
        return type(made) is Tensor and made.device == self._guard.device and made.numel() > 0


def _fingerprint(tensor: Tensor) -> Tensor:
    """View the bytes under and around a tensor, or sum them if a copy may not fit, as of a server's cache."""
    memory = surroundings(tensor)[0].view(torch.uint8)
    if len(memory) <= _MAX_COPIED_BYTES:
        return memory
    first = (-int(memory.storage_offset())) % 8  # the checksum takes whole, aligned words
    end = len(memory) - (len(memory) - first) % 8
    return torch.cat([memory[:first], memory[first:end].view(torch.int64).sum()[None].view(torch.uint8), memory[end:]])


def _stray_bytes(buffer: _Buffer) -> Tensor:
    """Mark the bytes of the buffer's memory that were written, and are not the tensor's."""
    tensor = buffer.tensor
    size = buffer.tensor.itemsize
    stray = buffer.memory != POISON
    first = int(tensor.storage_offset()) * size
    stray.as_strided((*tensor.shape, size), (*(stride * size for stride in tensor.stride()), 1), first).fill_(False)
    return stray


def _place(stray: Tensor, buffer: _Buffer) -> str:
    """Say where the first stray byte lies, as seen from the tensor."""
    tensor = buffer.tensor
    size = buffer.tensor.itemsize
    byte = int(stray.view(torch.uint8).argmax()) - int(tensor.storage_offset()) * size
    past_end = byte - Layout.of(tensor).extent * size
    if byte < 0:
        return f"a store landed {-byte} bytes before {buffer.name}"
    if past_end >= 0:
        return f"a store landed {past_end} bytes past the end of {buffer.name}"
    return f"a store landed between the rows of {buffer.name}, at byte {byte}"
