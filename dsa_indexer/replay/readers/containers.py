"""Reads the named entries of .pt, .safetensors, .npy and .npz files. Nothing here unpickles code."""

import contextlib
import json
import pickle
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dsa_indexer.capture.file import HEADER_KEY
from dsa_indexer.capture.reading import open_safetensors
from dsa_indexer.child import one_line
from dsa_indexer.harness.errors import BadInput
from dsa_indexer.replay.settings import Hints

Entries = dict[str, Any]


def kind_of(path: Path) -> str:
    return path.suffix.lower()


def read_entries(path: Path, hints: Hints) -> Entries:
    """Read a file's entries by name. A bare array is named "scores", and safetensors metadata counts too."""
    kind = kind_of(path)
    if not path.is_file():
        raise BadInput("it is a broken link" if path.is_symlink() and not path.exists() else "it is no regular file")
    if kind not in READERS:
        raise BadInput(f"unknown kind of file: replay reads {', '.join(READERS)}")
    hints.require_fit("the file", path.stat().st_size)
    try:
        if READERS[kind] in (_read_torch, _read_npz) and zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                hints.require_fit("unpacked, it", sum(member.file_size for member in archive.infolist()))
        return flatten(READERS[kind](path))
    except pickle.UnpicklingError as error:
        raise BadInput("it is no torch.save of plain tensors and numbers, and nothing else is unpickled") from error
    except Exception as error:  # each of the parsers has many ways to fail on a damaged file
        raise BadInput(f"cannot read it as {kind}: {one_line(error) or type(error).__name__}") from error


def flatten(entries: Mapping[Any, Any], prefix: str = "") -> Entries:
    """Give what lies in an inner dict, or in a list of arrays, a name such as `meta.lengths` or `bounds.0`."""
    flat: Entries = {}
    for key, value in entries.items():
        if isinstance(value, list | tuple) and any(map(_is_container, value)):
            value = dict(enumerate(value))
        if isinstance(value, Mapping) and key != HEADER_KEY:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def _is_container(value: Any) -> bool:
    return isinstance(value, Mapping) or (isinstance(value, torch.Tensor) and value.numel() > 1)


def _read_torch(path: Path) -> Entries:
    loaded = torch.load(path, map_location="cpu", weights_only=True)
    if isinstance(loaded, torch.Tensor):
        return {"scores": loaded}
    if not isinstance(loaded, Mapping):
        raise BadInput(f"it holds a {type(loaded).__name__}, not a tensor or a dict")
    return dict(loaded)


def _read_safetensors(path: Path) -> Entries:
    with open_safetensors(path) as file:
        entries: Entries = dict(file.metadata() or {})
        for name, text in entries.items():
            with contextlib.suppress(ValueError):
                entries[name] = json.loads(text)
        return entries | {name: file.get_tensor(name) for name in file.offset_keys()}


def _read_npy(path: Path) -> Entries:
    # Mapping it checks the header's shape against the file's size before anything is allocated.
    return {"scores": _from_numpy(np.lib.format.open_memmap(path, mode="r"))}


def _read_npz(path: Path) -> Entries:
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        return {name: _from_numpy(array) for name, array in archive.items()}


def _from_numpy(array: np.ndarray) -> Any:
    if array.dtype.kind not in "biuf":
        return array.tolist()
    return torch.from_numpy(np.array(array, dtype=array.dtype.newbyteorder("=")))


READERS: dict[str, Callable[[Path], Entries]] = {
    ".safetensors": _read_safetensors,
    ".pt": _read_torch,
    ".pth": _read_torch,
    ".npy": _read_npy,
    ".npz": _read_npz,
}
