"""Runs saved inputs again, in a child process, and says what happened."""

import dataclasses
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

from dsa_indexer.capture.recording import Recording
from dsa_indexer.child import one_line
from dsa_indexer.harness.errors import BadInput
from dsa_indexer.replay.operators import REPLAYERS
from dsa_indexer.replay.readers import find_inputs, read_input
from dsa_indexer.replay.settings import Hints, Settings
from dsa_indexer.replay.supervisor import Supervisor
from dsa_indexer.replay.verdict import Verdict

__all__ = ["Hints", "Settings", "Verdict", "replay"]

_log = logging.getLogger("dsa_indexer")


def replay(paths: Iterable[Path], settings: Settings | None = None, hints: Hints | None = None) -> Iterator[Verdict]:
    """Give a verdict for each input in these files and folders. A bad or crashing one does not stop the others."""
    with Supervisor(settings or Settings()) as supervisor:
        for given in paths:
            try:
                found = find_inputs(given)
            except (BadInput, OSError) as error:
                yield Verdict("refused", one_line(error), path=str(given))
                continue
            for path in found:
                yield _replay_input(supervisor, path, hints or Hints())


def examine(supervisor: Supervisor, recording: Recording, name: str) -> Verdict:
    """Run one input, and return the kernel's verdict with an account of the input."""
    supervisor.require_runnable(recording)
    replayer = REPLAYERS[recording.name]
    summary = replayer.summarize(recording.call)
    findings = replayer.explain(recording.call)
    if recording.compacted:
        summary += "; its pages were moved together, since the cache is over --max-gb"
    return dataclasses.replace(
        supervisor.judge(recording),
        path=name,
        operator=recording.name,
        captured=recording.origin,
        input=summary,
        findings=findings,
        ignored=list(recording.ignored),
    )


def _replay_input(supervisor: Supervisor, path: Path, hints: Hints) -> Verdict:
    try:
        return examine(supervisor, read_input(path, hints), str(path))
    except BadInput as error:
        return Verdict("refused", one_line(error), path=str(path))
    except Exception as error:
        _log.exception("dsa-indexer failed on an input")
        return Verdict("error", f"{type(error).__name__}: {one_line(error)}", path=str(path))
