"""Catches the stores that checking an answer cannot: slots never written, and writes to anything else."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dsa_indexer.capture.layout import Layout, aligned_bytes, surroundings
from dsa_indexer.capture.recording import OUTPUTS, Recording, output_dtype
from dsa_indexer.ops.results import TopKResult
from dsa_indexer.ops.top_k.call import Call

POISON = 0xA5  # repeated, it is neither a column, nor -1, nor -inf
BAND = 2**16  # bytes on either side of a buffer: four rows of the largest output


class _Buffer(NamedTuple):
    name: str
    memory: Tensor  # bytes: a band, the tensor with its gaps, a band
    tensor: Tensor


class Guard:
    """Hands out poisoned buffers between guard bands, and remembers the call's inputs. Make it before the launch.

    guard = Guard(call)
    result = guard.outputs()
    dispatch.run(call, result)
    problem = guard.find_damage() or find_fault(call, result)
    """

    def __init__(self, call: Call) -> None:
        self.device = call.scores.device
        self._call = call
        self._buffers: list[_Buffer] = []
        inputs = {name: value for name, value in call._asdict().items() if isinstance(value, Tensor)}
        self._inputs = {name: (tensor, _bytes_around(tensor).clone()) for name, tensor in inputs.items()}

    def outputs(self, values: bool = True, counts: bool = True) -> TopKResult:
        """Contiguous buffers for the call's indices, and for its values and counts if wanted."""
        return self.outputs_like(Recording.with_dense_outputs(self._call, values, counts).outputs)

    def outputs_like(self, layouts: dict[str, Layout]) -> TopKResult:
        """Buffers with the given layouts, which are keyed "out", "out_values" and "out_counts"."""
        made = {name: self.allocate(name, layout, output_dtype(name, self._call)) for name, layout in layouts.items()}
        return TopKResult(made["out"], *(made.get(name) for name in OUTPUTS[1:]))

    def allocate(self, name: str, layout: Layout, dtype: torch.dtype) -> Tensor:
        lead = BAND + layout.alignment
        memory = aligned_bytes(lead + layout.extent * dtype.itemsize + BAND, self.device).fill_(POISON)
        tensor = memory.view(dtype).as_strided(layout.shape, layout.strides, lead // dtype.itemsize)
        self._buffers.append(_Buffer(name, memory, tensor))
        return tensor

    def find_damage(self) -> str | None:
        """What was written that should not have been, or None."""
        changed = {name: (_bytes_around(tensor) != before).any() for name, (tensor, before) in self._inputs.items()}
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


def _bytes_around(tensor: Tensor) -> Tensor:
    return surroundings(tensor)[0].view(torch.uint8)


def _stray_bytes(buffer: _Buffer) -> Tensor:
    """Which bytes of the buffer's memory were written, and are not the tensor's."""
    tensor, size = buffer.tensor, buffer.tensor.itemsize
    stray, first = buffer.memory != POISON, int(tensor.storage_offset()) * size
    stray.as_strided((*tensor.shape, size), (*(stride * size for stride in tensor.stride()), 1), first).fill_(False)
    return stray


def _place(stray: Tensor, buffer: _Buffer) -> str:
    tensor, size = buffer.tensor, buffer.tensor.itemsize
    byte = int(stray.view(torch.uint8).argmax()) - int(tensor.storage_offset()) * size
    past_end = byte - Layout.of(tensor).extent * size
    if byte < 0:
        return f"a store landed {-byte} bytes before {buffer.name}"
    if past_end >= 0:
        return f"a store landed {past_end} bytes past the end of {buffer.name}"
    return f"a store landed between the rows of {buffer.name}, at byte {byte}"
