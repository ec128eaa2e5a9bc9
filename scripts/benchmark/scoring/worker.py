"""One worker process measures every case, since the kernels of a case take turns. If it crashes, it is replaced."""

import collections
import contextlib
import sys
from collections.abc import Iterator

from tqdm import tqdm

from dsa_indexer.child import Child
from dsa_indexer.jit.ahead import warm_configs

from ..results import Row
from ..suites import Task
from . import measure
from .kernels import OURS, config_of

_TIMEOUT_S = 30
_MAX_CRASHES = 2  # of one suite, whose other cases are then skipped: each new worker takes seconds to start


def run_tasks(tasks: list[Task], arch: str | None) -> Iterator[Row]:
    """Our binaries for `arch` are built while the worker compiles the peers."""
    crashes: collections.Counter[str] = collections.Counter()
    with Child() as worker:
        worker.send(measure.prepare, tasks)
        if arch:
            with _printing_failure("compiling"):
                warm_configs(
                    config_of(task.case, name, arch) for task in tasks for name in task.kernels if name in OURS
                )
        with _printing_failure("compiling the peers"):
            worker.receive(4 * _TIMEOUT_S)
        for task in tqdm(tasks, "timing", unit="case"):
            if crashes[task.suite] >= _MAX_CRASHES:
                yield _without_figures(task, "SKIPPED")
                continue
            row, own = _measure(worker, task), [name for name in task.kernels if name in OURS]
            if row is None:
                crashes[task.suite] += 1
                row = _without_figures(task, "CRASH")
                # The crash may be a peer's.
                if own and own != task.kernels and (alone := _measure(worker, task._replace(kernels=own))):
                    row = alone._replace(times=row.times | alone.times)
            yield row


def _measure(worker: Child, task: Task) -> Row | None:
    with _printing_failure(task.case.name):
        return worker.call(measure.measure, task, timeout=_TIMEOUT_S)
    return None


def _without_figures(task: Task, word: str) -> Row:
    return Row(task.suite, task.case, dict.fromkeys(task.kernels, word), 0, 0)


@contextlib.contextmanager
def _printing_failure(what: str) -> Iterator[None]:
    try:
        yield
    except (ChildProcessError, TimeoutError) as error:
        print(f"{what}: {error}", file=sys.stderr)
