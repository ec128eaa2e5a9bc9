"""Finds the inputs under a path, and reads any of them as a recording on the CPU."""

import logging
from collections.abc import Iterator
from pathlib import Path

import torch

from dsa_indexer.capture import file, reading
from dsa_indexer.capture.recording import Recording
from dsa_indexer.harness.errors import BadInput, printable, refusing
from dsa_indexer.replay.operators import replay_bytes
from dsa_indexer.replay.readers import dumps
from dsa_indexer.replay.readers.arguments import to_recording
from dsa_indexer.replay.readers.containers import READERS, kind_of, read_entries
from dsa_indexer.replay.settings import Hints

_log = logging.getLogger("dsa_indexer")


def find_inputs(path: Path) -> list[Path]:
    """List the files and dump folders at or under `path`, sorted. What is left out is logged."""
    if not path.exists():
        raise BadInput("no such file or folder")
    if not path.is_dir() or dumps.is_dump(path):
        return dumps.snapshots(path) or [path]
    found: dict[str | None, list[Path]] = {}
    for each, why_not in _search(path, set()):
        found.setdefault(why_not, []).append(each)
    inputs = found.pop(None, [])
    for why_not, paths in found.items():
        _log.info("%s", printable(f"{path}: left out {len(paths)} {why_not}, such as {paths[0].relative_to(path)}"))
    if not inputs:
        raise BadInput(f"the folder holds no top-k dump and no {', '.join(READERS)} file")
    return inputs


def read_input(path: Path, hints: Hints) -> Recording:
    """Read a capture, a dump or a file of scores. One that is too large to replay is refused before it takes memory."""
    if path.name in dumps.INPUT_FILES and dumps.is_dump(path.parent):
        path = path.parent
    if path.is_dir():
        return dumps.read_dump(path, hints)
    entries = read_entries(path, hints)
    if file.HEADER_KEY not in entries:
        return to_recording(entries, hints)
    del entries
    if hints != Hints(max_gb=hints.max_gb):
        _log.warning("%s is a capture, which has every argument: the flags that supply them are not used", path)
    with refusing():
        needed = replay_bytes(reading.read_outline(path))
        hints.require_fit("replaying the call", needed)
        return reading.read(path, torch.device("cpu"), max_gb=hints.max_gb - needed / 1e9)


def _search(folder: Path, seen: set[Path]) -> Iterator[tuple[Path, str | None]]:
    """Give each path under `folder` with why it is no input, or None. A broken link is one, so that it is refused."""
    seen.add(folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            yield path, "hidden file(s) or folder(s)"
        elif not path.is_dir():
            yield path, None if kind_of(path) in READERS or not path.exists() else "file(s) of another kind"
        elif path.resolve() in seen:
            yield path, "link(s) to a folder that was searched"
        elif not dumps.is_dump(path):
            yield from _search(path, seen)
        elif why_not := dumps.why_not_replayed(path):
            yield path, why_not
        else:
            yield from ((each, None) for each in dumps.snapshots(path) or [path])
