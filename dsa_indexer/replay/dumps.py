"""Reads the folders that FlashInfer's and SGLang's API logging writes, one a call.

Tensors are in `inputs.pt`, keyed `arg_0` or `kwarg_NAME`. The function's name and its other arguments are in a
metadata file. Only the selection is taken: the offsets and page tables that follow it differ by function.
"""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dsa_indexer.capture.layout import Layout
from dsa_indexer.replay.containers import Entries, read_entries
from dsa_indexer.replay.settings import Hints

INPUT_FILES = ("inputs.pt", "inputs.safetensors")
_METADATA_FILES = ("metadata.jsonl", "metadata.json")  # FlashInfer's, SGLang's
_MAX_METADATA_BYTES = 2**24

# Each function's leading parameters. "_" is one that does not affect the selection.
_PARAMETERS = {
    # FlashInfer
    "top_k": "input k",
    "top_k_varlen": "logits seq_lens top_k",
    "top_k_ragged_transform": "input _ lengths k _ _ _ row_starts",
    "top_k_page_table_transform": "input _ lengths k _ _ _ _ row_starts",
    # SGLang
    "fast_topk": "score lengths topk row_starts",
    "fast_topk_v2": "score lengths topk row_starts",
    "fast_topk_transform_fused": "score lengths _ _ topk row_starts",
    "fast_topk_transform_ragged_fused": "score lengths _ topk row_starts",
}
_KEYWORDS = ("row_starts", "next_n", "compress_ratio")


def is_dump(folder: Path) -> bool:
    """A folder of one's own may hold a metadata.json too, so look inside."""
    return _metadata(folder) is not None


def is_top_k(folder: Path) -> bool:
    return _function(_metadata(folder) or {}) in _PARAMETERS


def read_dump(folder: Path, hints: Hints) -> Entries:
    """The call's arguments by name. Positional ones of an unknown function stay `arg_0`, `arg_1` and so on."""
    metadata = _metadata(folder) or {}
    inputs = next((folder / name for name in INPUT_FILES if (folder / name).is_file()), None)
    if inputs is None:
        raise ValueError(f"the dump has no {' or '.join(INPUT_FILES)}")
    tensors = read_entries(inputs, hints)
    try:
        for key, details in metadata.get("tensor_details", {}).items():
            tensors[key] = _with_row_stride(tensors[key], details["stride"][:1], hints)
        entries = {key.removeprefix("kwarg_"): value for key, value in (metadata["input_metadata"] | tensors).items()}
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"the dump's metadata does not match its tensors ({error!r})") from error
    if not (parameters := _PARAMETERS.get(_function(metadata), "").split()):
        return entries
    entries |= {name: entries[f"arg_{place}"] for place, name in enumerate(parameters) if f"arg_{place}" in entries}
    return {name: value for name, value in entries.items() if name != "_" and name in (*parameters, *_KEYWORDS)}


def _metadata(folder: Path) -> dict[str, Any] | None:
    for path in (folder / name for name in _METADATA_FILES):
        if path.is_file():
            with path.open(errors="replace") as file:
                text = file.read(_MAX_METADATA_BYTES)
            try:  # FlashInfer appends a second record once the call returns
                record, _ = json.JSONDecoder().raw_decode(text)
            except (ValueError, RecursionError):
                continue
            if isinstance(record, dict) and "function_name" in record:
                return record
    return None


def _function(metadata: dict[str, Any]) -> str:
    return str(metadata.get("function_name")).rpartition(".")[2]


def _with_row_stride(tensor: Tensor, strides: list[int], hints: Hints) -> Tensor:
    """FlashInfer's copy to the host drops the padding between rows, but its metadata keeps the stride."""
    if tensor.dim() != 2 or strides[0] <= max(tensor.shape[1], tensor.stride(0)):
        return tensor
    layout = Layout(tuple(tensor.shape), (strides[0], 1))
    hints.require_fit("with its row stride, a tensor", layout.extent * tensor.itemsize)
    return torch.zeros(layout.extent, dtype=tensor.dtype).as_strided(layout.shape, layout.strides).copy_(tensor)
