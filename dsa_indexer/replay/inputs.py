"""Finds the inputs under a path, and reads any of them as a recording on the CPU."""

import dataclasses
import logging
from pathlib import Path

import torch

from dsa_indexer.capture import file
from dsa_indexer.capture.recording import Recording
from dsa_indexer.replay import dumps
from dsa_indexer.replay.arguments import to_call
from dsa_indexer.replay.containers import READERS, read_entries
from dsa_indexer.replay.settings import Hints

_log = logging.getLogger("dsa_indexer")


def find_inputs(path: Path) -> list[Path]:
    """The files and dump folders at or under `path`, sorted. Dumps of other functions are left out."""
    if not path.exists():
        raise ValueError("no such file or folder")
    if not path.is_dir() or dumps.is_dump(path):
        return [path]
    found = _search(path)
    inputs = [each for each in found if not each.is_dir() or dumps.is_top_k(each)]
    if len(inputs) < len(found):
        _log.info("%s: left out %d dump(s) of functions that are no known top-k", path, len(found) - len(inputs))
    if not inputs:
        raise ValueError(f"the folder holds no top-k dump and no {', '.join(READERS)} file")
    return inputs


def read_input(path: Path, hints: Hints) -> Recording:
    if path.name in dumps.INPUT_FILES and dumps.is_dump(path.parent):
        path = path.parent
    if path.is_dir():
        entries = dumps.read_dump(path, hints)
        hints = dataclasses.replace(hints, lengths_are="counts") if dumps.is_top_k(path) else hints
    else:
        entries = read_entries(path, hints)
    if path.suffix == ".safetensors" and file.HEADER_KEY in entries:
        if hints != Hints(max_gb=hints.max_gb):
            _log.warning("%s is a capture, which has every argument: the flags that supply them are not used", path)
        recording = file.read(path, torch.device("cpu"))
    else:
        recording = Recording.with_dense_outputs(to_call(entries, hints), hints.return_values)
    # A small file can describe a huge call, through a stride of 0 or a wide output.
    elements = recording.call.scores.numel() + sum(layout.extent for layout in recording.outputs.values())
    hints.require_fit("the call", elements * recording.call.scores.itemsize)
    return recording


def example() -> Recording:
    """A causal prefill in a padded buffer. Its early rows have fewer than k finite scores."""
    rows, cols, k = 633, 768, 512
    scores = torch.randn(rows, cols, generator=torch.Generator().manual_seed(0))
    scores.masked_fill_(torch.arange(cols) > torch.arange(rows)[:, None], -torch.inf)
    lengths = torch.full((rows,), rows, dtype=torch.int32)
    return Recording.with_dense_outputs(to_call({"scores": scores, "seq_lens": lengths, "k": k}, Hints()))


def _search(folder: Path) -> list[Path]:
    found = []
    for path in sorted(folder.glob("[!.]*")):
        if not path.is_dir():
            found += [path] if path.suffix in READERS else []
        elif dumps.is_dump(path):
            found.append(path)
        elif not path.is_symlink():
            found += _search(path)
    return found
