"""The capture file, as docs/capture-format.md specifies it."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from dsa_indexer.capture.layout import ALIGNMENT, Layout, rebuild, surroundings
from dsa_indexer.capture.recording import Recording
from dsa_indexer.ops.checks import validate_buffer
from dsa_indexer.ops.operator import Output
from dsa_indexer.ops.top_k.operator import TOP_K

HEADER_KEY = "dsa_indexer.capture"
VERSION = 1


class Contents(NamedTuple):
    memory: dict[str, Tensor]
    header: str

    @property
    def nbytes(self) -> int:
        """An upper bound on the file's size: the header is escaped once more, and safetensors adds its own."""
        return sum(flat.nbytes for flat in self.memory.values()) + 2 * len(self.header) + 1024

    def on_host(self) -> "Contents":
        """Waits for the current stream. CPU tensors are copied too, since safetensors refuses shared memory."""
        return self._replace(memory={name: flat.to("cpu", copy=True) for name, flat in self.memory.items()})


def pack(recording: Recording) -> Contents:
    """The file's contents, as views: nothing is copied yet."""
    memory, inputs, scalars = {}, {}, {}
    for name, value in recording.call._asdict().items():
        if isinstance(value, Tensor):
            memory[name], offset = surroundings(value)
            inputs[name] = Layout.of(value)._asdict() | {"offset": offset}
        elif value is not None:
            scalars[name] = value
    outputs = {name: layout._asdict() for name, layout in recording.outputs.items()}
    return Contents(memory, json.dumps({"version": VERSION, "scalars": scalars, "inputs": inputs, "outputs": outputs}))


def publish(path: Path, contents: Contents) -> None:
    """Write host contents, so that `path` is whole or absent whenever the process dies."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.touch()
        mode = partial.stat().st_mode
        save_file(contents.memory, partial, {HEADER_KEY: contents.header})
        partial.chmod(mode)  # safetensors ignores the umask, and would keep a container's captures from their owner
        partial.replace(path)
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from error
    finally:
        partial.unlink(missing_ok=True)


def write(path: Path, recording: Recording) -> None:
    publish(path, pack(recording).on_host())


def load(path: str | os.PathLike[str], device: str | torch.device = "cpu") -> dict[str, Any]:
    """A capture's arguments on `device`, laid out as they were, so that `top_k(**load(path, "cuda"))` repeats it.

    Raises:
        ValueError: The file is no capture, is damaged, or has a later version.
    """
    return read(Path(path), torch.device(device)).arguments()


def read(path: Path, device: torch.device) -> Recording:
    try:
        with open_safetensors(path) as file:
            header = _header(file.metadata() or {})
            tensors = {name: _input(file.get_tensor(name), entry, device) for name, entry in header["inputs"].items()}
        arguments: dict[str, Any] = {"seq_lens": None, **header["scalars"], **tensors}
        call = TOP_K.call_type(**arguments)  # the only operator of version 1
        TOP_K.validate(call)
        return Recording(call, _outputs(header["outputs"], TOP_K.outputs(call)))
    except (SafetensorError, json.JSONDecodeError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"damaged capture ({type(error).__name__}: {error})") from error


@contextlib.contextmanager
def open_safetensors(path: Path) -> Iterator[Any]:
    """By its descriptor, since safetensors takes no name that is not UTF-8."""
    with path.open("rb") as raw, safe_open(f"/proc/self/fd/{raw.fileno()}", "pt") as file:
        yield file


def _header(metadata: dict[str, str]) -> dict[str, Any]:
    if HEADER_KEY not in metadata:
        raise ValueError(f"not a capture: its metadata has no {HEADER_KEY!r}")
    header = json.loads(metadata[HEADER_KEY])
    if header["version"] != VERSION:
        raise ValueError(f"the capture has version {header['version']}, and this dsa-indexer reads {VERSION}: upgrade")
    return header


def _input(memory: Tensor, entry: dict[str, Any], device: torch.device) -> Tensor:
    layout, offset = _layout(entry, memory.dtype), entry["offset"]
    if memory.dim() != 1 or type(offset) is not int or not 0 <= offset <= len(memory) - layout.extent:
        raise ValueError(f"damaged capture ({entry} does not fit in memory of shape {list(memory.shape)})")
    return rebuild(memory, offset, layout, device)


def _outputs(entries: dict[str, Any], outputs: dict[str, Output]) -> dict[str, Layout]:
    layouts = {}
    for name in (name for name in outputs if name == "out" or name in entries):
        shape, dtype = outputs[name]
        layout = layouts[name] = _layout(entries[name], dtype)
        buffer = torch.empty_strided(layout.shape, layout.strides, dtype=dtype, device="meta")
        validate_buffer(name, buffer, shape, dtype, buffer)
    return layouts


def _layout(entry: dict[str, Any], dtype: torch.dtype) -> Layout:
    layout = Layout(tuple(entry["shape"]), tuple(entry["strides"]), entry["alignment"])
    numbers = (*layout.shape, *layout.strides, layout.alignment)
    if (
        not all(type(number) is int and number >= 0 for number in numbers)
        or len(layout.shape) != len(layout.strides)
        or layout.alignment not in range(0, ALIGNMENT, dtype.itemsize)
        or max(layout.extent, *numbers) >= 2**56
    ):
        raise ValueError(f"damaged capture (no tensor has the layout {entry})")
    return layout
