"""Runs saved inputs again, in a child process, and says what happened."""

import dataclasses
from collections.abc import Iterable, Iterator
from pathlib import Path

from dsa_indexer.capture.recording import Recording
from dsa_indexer.replay.explain import explain, summarize
from dsa_indexer.replay.inputs import find_inputs, read_input
from dsa_indexer.replay.settings import Hints, Settings
from dsa_indexer.replay.supervisor import Supervisor
from dsa_indexer.replay.verdict import Verdict, one_line

__all__ = ["Hints", "Settings", "Verdict", "replay"]

_BAD_INPUT = (ValueError, TypeError, OSError, RuntimeError)  # the last is torch's, for a tensor of an odd kind


def replay(paths: Iterable[Path], settings: Settings | None = None, hints: Hints | None = None) -> Iterator[Verdict]:
    """A verdict for each input in the given files and folders. A bad or crashing one does not stop the others."""
    with Supervisor(settings or Settings()) as supervisor:
        for given in paths:
            try:
                found = find_inputs(given)
            except _BAD_INPUT as error:
                yield Verdict("refused", one_line(error), path=str(given))
                continue
            for path in found:
                yield _replay_input(supervisor, path, hints or Hints())


def examine(supervisor: Supervisor, recording: Recording, name: str) -> Verdict:
    """The kernel's verdict, with an account of the input."""
    verdict = supervisor.judge(recording)
    return dataclasses.replace(verdict, path=name, input=summarize(recording.call), findings=explain(recording.call))


def _replay_input(supervisor: Supervisor, path: Path, hints: Hints) -> Verdict:
    try:
        recording = read_input(path, hints)
    except _BAD_INPUT as error:
        return Verdict("refused", one_line(error), path=str(path))
    return examine(supervisor, recording, str(path))
