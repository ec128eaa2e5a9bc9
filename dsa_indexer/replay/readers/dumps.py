"""Reads the folders that FlashInfer's and SGLang's API logging writes, one a call.

Tensors are in `inputs.pt`, keyed `arg_0` or `kwarg_NAME`. The function's name and its other arguments are in a
metadata file. Only the selection is taken: the offsets and page tables that follow it differ by function. A call
that FlashInfer logged inside a CUDA graph has such a folder under `graph_flushes/` for each replay of the graph.
"""

import dataclasses
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dsa_indexer.capture.layout import Layout
from dsa_indexer.capture.recording import Recording
from dsa_indexer.harness.errors import BadInput
from dsa_indexer.replay.readers.arguments import to_recording
from dsa_indexer.replay.readers.containers import Entries, flatten, read_entries
from dsa_indexer.replay.settings import Hints

INPUT_FILES = ("inputs.pt", "inputs.safetensors")
_METADATA_FILES = ("metadata.jsonl", "metadata.json")  # FlashInfer's, SGLang's
_MAX_METADATA_BYTES = 2**24

# Each function's parameters, in order.
_PARAMETERS = {
    # FlashInfer
    "top_k": "input k sorted deterministic tie_break dsa_graph_safe",
    "top_k_varlen": "logits seq_lens top_k row_starts max_window_len absolute_indices page_table page_size "
    "compress_ratio next_n pre_idx return_values out_indices out_values backend load_balance workspace",
    "top_k_ragged_transform": "input offsets lengths k deterministic tie_break dsa_graph_safe row_starts",
    "top_k_page_table_transform": "input src_page_table lengths k row_to_batch deterministic tie_break dsa_graph_safe "
    "row_starts page_table_row_starts page_size out out_raw_indices",
    # SGLang
    "fast_topk": "values topk dim",
    "fast_topk_v2": "score lengths topk row_starts",
    "fast_topk_transform_fused": "score lengths page_table_size_1 cu_seqlens_q topk row_starts",
    "fast_topk_transform_ragged_fused": "score lengths topk_indices_offset topk row_starts",
}
# Those that decide the selection. One that is not listed above is judged like an entry of any other file.
_SELECTING = "input logits score values k top_k topk seq_lens lengths row_starts next_n compress_ratio"


def is_dump(folder: Path) -> bool:
    """Whether a folder holds one logged call. Others may have a metadata.json too, so it looks inside."""
    return _metadata(folder) is not None


def snapshots(folder: Path) -> list[Path]:
    """List the folder for each replay of a call in a graph. The folder's own tensors only repeat the last."""
    return sorted(folder.glob("graph_flushes/flush_*"), key=lambda path: (len(path.name), path.name))


def why_not_replayed(folder: Path) -> str | None:
    """Say why a search leaves this dump out, or return None if it does not."""
    metadata = _metadata(folder) or {}
    if _function(metadata) not in _PARAMETERS:
        return "dump(s) of functions that are no known top-k"
    if metadata.get("graph_capture") and not _inputs_file(folder) and not snapshots(folder):
        return "dump(s) of graphs that were never replayed"
    return None


def read_dump(folder: Path, hints: Hints) -> Recording:
    """Read one logged call. Positional arguments of an unknown function stay `arg_0`, `arg_1` and so on."""
    metadata = _metadata(folder) or {}
    entries = _logged_arguments(folder, metadata, hints)
    if not (parameters := _PARAMETERS.get(_function(metadata), "").split()):
        return to_recording(flatten(entries), hints)
    by_place = {f"arg_{place}": name for place, name in enumerate(parameters)}
    entries = {by_place.get(name, name): value for name, value in entries.items()}
    if "dim" in parameters:
        entries["values"] = _as_rows(entries.get("values"), entries.pop("dim", None))
    # FlashInfer names a tensor inside an argument after it, as in `workspace__value_0`.
    others = [pattern for name in parameters if name not in _SELECTING.split() for pattern in (name, f"{name}__*")]
    return to_recording(entries, dataclasses.replace(hints, lengths_are="counts", ignore=(*hints.ignore, *others)))


def _logged_arguments(folder: Path, metadata: dict[str, Any], hints: Hints) -> Entries:
    if not (inputs := _inputs_file(folder)):
        cause = ": its graph was never replayed" if metadata.get("graph_capture") else ""
        raise BadInput(f"the dump has no {' or '.join(INPUT_FILES)}{cause}")
    tensors = read_entries(inputs, hints)
    try:
        for key, details in metadata.get("tensor_details", {}).items():
            if key in tensors:  # a snapshot describes the outputs too
                tensors[key] = _with_row_stride(tensors[key], details["stride"][:1], hints)
        if lost := set(metadata.get("tensor_info", metadata).get("input_tensor_keys", ())) - set(tensors):
            raise KeyError(*lost)
        return {key.removeprefix("kwarg_"): value for key, value in (metadata["input_metadata"] | tensors).items()}
    except (LookupError, TypeError, AttributeError) as error:
        raise BadInput(f"the dump's metadata does not match its tensors ({error!r})") from error


def _inputs_file(folder: Path) -> Path | None:
    return next((folder / name for name in INPUT_FILES if (folder / name).is_file()), None)


def _as_rows(values: Any, dim: Any) -> Tensor:
    """Make a matrix of the values of SGLang's `fast_topk`, which selects along any dimension."""
    if not isinstance(values, Tensor) or type(dim) is not int or not -values.dim() <= dim < values.dim():
        raise BadInput("the dump's arguments are not fast_topk's (values, topk, dim)")
    return torch.atleast_2d(values.movedim(dim, -1)).flatten(end_dim=-2)


def _metadata(folder: Path) -> dict[str, Any] | None:
    """Read the record of the call. A snapshot takes its call's, since a crash may have cost it its own copy."""
    parent = folder.absolute().parent
    if parent.name == "graph_flushes" and is_dump(parent.parent):
        folder = parent.parent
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
    """Restore the padding between rows, which the copy to the host dropped, from the stride that FlashInfer noted."""
    if tensor.dim() != 2 or strides[0] <= max(tensor.shape[1], tensor.stride(0)):
        return tensor
    layout = Layout(tuple(tensor.shape), (strides[0], 1))
    hints.require_fit("with its row stride, a tensor", layout.extent * tensor.itemsize)
    return torch.zeros(layout.extent, dtype=tensor.dtype).as_strided(layout.shape, layout.strides).copy_(tensor)
