"""Writes the capture file, as docs/capture-format.md specifies it."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from dsa_indexer.capture import pages
from dsa_indexer.capture.layout import Layout, surroundings
from dsa_indexer.capture.recording import Recording

HEADER_KEY = "dsa_indexer.capture"
PAGES_KEY = "pages"
VERSION = 2


class Contents(NamedTuple):
    memory: dict[str, Tensor]
    selections: dict[str, pages.Selection]
    header: str

    @property
    def nbytes(self) -> int:
        """An upper bound on the file's size: the header is escaped once more, and safetensors adds its own."""
        stored = sum(each.nbytes for each in (self.memory | self.selections).values())
        return stored + 2 * len(self.header) + 1024

    def on_host(self) -> "Contents":
        """Waits for the current stream. CPU tensors are copied too, since safetensors refuses shared memory."""
        memory = {name: flat.to("cpu", copy=True) for name, flat in self.memory.items()}
        return Contents(memory | {name: each.on_host() for name, each in self.selections.items()}, {}, self.header)


def pack(recording: Recording) -> Contents:
    """The file's contents, as views: nothing large is copied yet."""
    call, origin = recording.call, recording.origin
    memory, inputs, scalars = {}, {}, {}
    cache: dict[str, dict[str, Any]] = {}
    for name, value in call._asdict().items():
        if isinstance(value, Tensor) and name in pages.CACHE_INPUTS:
            cache[name] = Layout.of(value)._asdict()
        elif isinstance(value, Tensor):
            memory[name], offset = surroundings(value)
            inputs[name] = Layout.of(value)._asdict() | {"offset": offset}
        elif value is not None:
            scalars[name] = value
    if cache:
        memory[PAGES_KEY] = pages.named_pages(call)
    if "key_scales" in cache:
        cache["key_scales"]["bytes_from_keys"] = pages.distance(call.keys, call.key_scales)
    header = {"version": VERSION, "operator": recording.name, "origin": origin and origin._asdict(), "scalars": scalars}
    outputs = {name: layout._asdict() for name, layout in recording.outputs.items()}
    selections = {name: pages.Selection(getattr(call, name), memory[PAGES_KEY]) for name in cache}
    return Contents(memory, selections, json.dumps(header | {"inputs": inputs, "cache": cache, "outputs": outputs}))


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
