"""Reads a capture file of any version, and trusts nothing in it."""

import contextlib
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from dsa_indexer.capture import pages
from dsa_indexer.capture.file import HEADER_KEY, PAGES_KEY, VERSION
from dsa_indexer.capture.layout import ALIGNMENT, Layout, rebuild
from dsa_indexer.capture.pages import Place
from dsa_indexer.capture.recording import OPERATORS, Origin, Recording
from dsa_indexer.ops.arguments import validate_buffer
from dsa_indexer.ops.operator import AnyCall, Output, device_of, map_tensors
from dsa_indexer.ops.score.launch import KEY_ALIGNMENT

_VERSION_1_IMPLIES: dict[str, Any] = {"operator": "top_k", "origin": None, "cache": {}}


def load(
    path: str | os.PathLike[str], device: str | torch.device = "cpu", *, max_gb: float = math.inf
) -> dict[str, Any]:
    """A capture's arguments on `device`, laid out as they were, so that `top_k(**load(path, "cuda"))` repeats it.

    The same goes for `score` and `index`. Their cache is as large as the original, with zeros in the pages that no
    window names. If that is over `max_gb` gigabytes, it holds the named pages alone, and `key_table` is renumbered.

    Raises:
        ValueError: The file is no capture, is damaged or has a later version, or its packed keys exceed `max_gb`.
    """
    return read(Path(path), torch.device(device), max_gb).arguments()


def read(path: Path, device: torch.device, max_gb: float = math.inf) -> Recording:
    try:
        with open_safetensors(path) as file:
            header = _header(file.metadata() or {})
            operator = OPERATORS[header["operator"]]
            tensors = {name: _input(file.get_tensor(name), entry, device) for name, entry in header["inputs"].items()}
            stored = {name: file.get_tensor(name) for name in header["cache"]}
            numbers = file.get_tensor(PAGES_KEY) if stored else None
        buffers = _buffers(header["cache"], stored)
        # The cache gets its memory once the call is known to be sound.
        hollow = {name: _on_meta(place.layout, place.dtype) for buffer in buffers for name, place in buffer.items()}
        absent = dict.fromkeys(set(operator.call_type._fields) & {"seq_lens", "weights"})
        call = operator.call_type(**absent | header["scalars"] | tensors | hollow)
        operator.validate(map_tensors(call, lambda tensor: _on_meta(Layout.of(tensor), tensor.dtype)))
        outputs = _outputs(header["outputs"], operator.outputs(call))
        origin = None if header["origin"] is None else Origin(**header["origin"])
    except (SafetensorError, json.JSONDecodeError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"damaged capture ({type(error).__name__}: {error})") from error
    if numbers is None:
        return Recording(call, outputs, origin=origin)
    _check_pages(call, numbers, stored)
    if (nbytes := sum(map(pages.span, buffers))) <= max_gb * 1e9:
        return Recording(_in_place(call, buffers, numbers, stored), outputs, origin=origin)
    if call.key_table is None:
        raise ValueError(f"the packed keys span {nbytes / 1e9:.3g} GB, over the limit of {max_gb:g} (max_gb, --max-gb)")
    return Recording(_compacted(call, numbers, stored), outputs, origin=origin, compacted=True)


@contextlib.contextmanager
def open_safetensors(path: Path) -> Iterator[Any]:
    """By its descriptor, since safetensors takes no name that is not UTF-8."""
    with path.open("rb") as raw, safe_open(f"/proc/self/fd/{raw.fileno()}", "pt") as file:
        yield file


def _header(metadata: dict[str, str]) -> dict[str, Any]:
    if HEADER_KEY not in metadata:
        raise ValueError(f"not a capture: its metadata has no {HEADER_KEY!r}")
    header = json.loads(metadata[HEADER_KEY])
    if (version := header["version"]) not in range(1, VERSION + 1):
        raise ValueError(f"the capture has version {version}, and this dsa-indexer reads up to {VERSION}: upgrade")
    return header | _VERSION_1_IMPLIES if version == 1 else header


def _input(memory: Tensor, entry: dict[str, Any], device: torch.device) -> Tensor:
    layout, offset = _layout(entry, memory.dtype), entry["offset"]
    if memory.dim() != 1 or type(offset) is not int or not 0 <= offset <= len(memory) - layout.extent:
        raise ValueError(f"damaged capture ({entry} does not fit in memory of shape {list(memory.shape)})")
    return rebuild(memory, offset, layout, device)


def _buffers(entries: dict[str, Any], stored: dict[str, Tensor]) -> list[dict[str, Place]]:
    """The inputs of the cache, grouped by the buffer that they lay in."""
    if entries and ("keys" not in entries or not set(entries) <= set(pages.CACHE_INPUTS)):
        raise ValueError(f"damaged capture (a cache of {', '.join(entries)})")
    places = {name: Place(_layout(entry, stored[name].dtype), stored[name].dtype) for name, entry in entries.items()}
    if places and places["keys"].layout.alignment % KEY_ALIGNMENT:
        raise ValueError(f"damaged capture (the keys do not start on {KEY_ALIGNMENT} bytes)")
    first = entries.get("key_scales", {}).get("bytes_from_keys")
    if first is None:
        return [{name: place} for name, place in places.items()]
    keys, scales = places["keys"], places["key_scales"]._replace(first=first)
    if type(first) is not int or (keys.layout.alignment + first) % ALIGNMENT != scales.layout.alignment:
        raise ValueError(f"damaged capture (the scales cannot lie {first} bytes from the keys)")
    return [{"keys": keys, "key_scales": scales}]


def _on_meta(layout: Layout, dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(layout.shape, layout.strides, dtype=dtype, device="meta")


def _check_pages(call: AnyCall, numbers: Tensor, stored: dict[str, Tensor]) -> None:
    """Or a window would silently be scored against zeros."""
    named = pages.named_pages(call)
    shapes_fit = all(each.shape == (len(named), *getattr(call, name).shape[1:]) for name, each in stored.items())
    if not (shapes_fit and numbers.dtype is named.dtype and torch.equal(numbers, named)):
        raise ValueError("damaged capture (it does not hold the pages that its windows name)")


def _in_place(call: AnyCall, buffers: list[dict[str, Place]], numbers: Tensor, stored: dict[str, Tensor]) -> AnyCall:
    cache = {name: view for buffer in buffers for name, view in pages.allocate(buffer, device_of(call)).items()}
    for name, view in cache.items():
        pages.put_back(view, numbers, stored[name])
    return call._replace(**cache)


def _compacted(call: AnyCall, numbers: Tensor, stored: dict[str, Tensor]) -> AnyCall:
    table = pages.renumber(call.key_table.cpu(), numbers, len(call.keys))
    moved = {
        name: rebuild(tensor.flatten(), 0, Layout.dense(tensor.shape), device_of(call))
        for name, tensor in (stored | {"key_table": table}).items()
    }
    return call._replace(**moved)


def _outputs(entries: dict[str, Any], outputs: dict[str, Output]) -> dict[str, Layout]:
    """Only an operator with a single output may have been given no buffer."""
    layouts = {}
    for name in (name for name in outputs if name in entries or (name == "out" and len(outputs) > 1)):
        shape, dtype = outputs[name]
        layout = layouts[name] = _layout(entries[name], dtype)
        buffer = _on_meta(layout, dtype)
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
