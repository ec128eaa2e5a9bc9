"""A worker process measures all of a case, since its kernels take turns. One that crashes is replaced."""

import collections
import contextlib
import itertools
import sys
from collections.abc import Iterator
from types import ModuleType

from tqdm import tqdm

from dsa_indexer.child import Child
from dsa_indexer.jit.ahead import warm_configs

from ..results import OWN_KERNELS, Row
from ..suites import Task
from . import measure

_TIMEOUT_S = 30
_MAX_CRASHES = 2  # of one suite, whose other cases are then skipped: each new worker takes seconds to start


def run_tasks(
    tasks: list[Task], arch: str | None, measuring: ModuleType = measure, worker_count: int = 1
) -> Iterator[Row]:
    """Our binaries for `arch` are built while the workers compile the peers, each for the tasks that it will time.

    `measuring` has the functions `configs`, `prepare` and `measure`.
    """
    crashes: collections.Counter[str] = collections.Counter()
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(Child()) for _ in range(min(worker_count, len(tasks)))]
        for first, worker in enumerate(workers):
            worker.send(measuring.prepare, tasks[first :: len(workers)])
        if arch:
            with _printing_failure("compiling"):
                warm_configs(config for task in tasks for config in measuring.configs(task, arch))
        for worker in workers:
            with _printing_failure("compiling the peers"):
                worker.receive(4 * _TIMEOUT_S)
        for task, worker in zip(tqdm(tasks, "timing", unit="case"), itertools.cycle(workers)):
            if crashes[task.suite] >= _MAX_CRASHES:
                yield _without_figures(task, "SKIPPED")
                continue
            row, own = _measure(worker, measuring, task), [name for name in task.kernels if name in OWN_KERNELS]
            if row is None:
                crashes[task.suite] += 1
                row = _without_figures(task, "CRASH")
                # The crash may be a peer's.
                if own and own != task.kernels and (alone := _measure(worker, measuring, task._replace(kernels=own))):
                    row = alone._replace(times=row.times | alone.times)
            yield row


def _measure(worker: Child, measuring: ModuleType, task: Task) -> Row | None:
    with _printing_failure(task.case.name):
        return worker.call(measuring.measure, task, timeout=_TIMEOUT_S)
    return None


def _without_figures(task: Task, word: str) -> Row:
    return Row(task.suite, task.case, dict.fromkeys(task.kernels, word), 0, 0)


@contextlib.contextmanager
def _printing_failure(what: str) -> Iterator[None]:
    try:
        yield
    except (ChildProcessError, TimeoutError) as error:
        print(f"{what}: {error}", file=sys.stderr)
