"""Worker processes compile side by side, then take turns on the GPU. One that crashes is replaced."""

import contextlib
import itertools
import sys
import time
from collections.abc import Iterable, Iterator

from tqdm import tqdm

from dsa_indexer.child import Child

from . import measure
from .results import Row, Time
from .suites import Task


def run_tasks(tasks: list[Task], worker_count: int, seconds: float | None = None) -> Iterator[Row]:
    """With `seconds`, only the tasks that begin within that time."""
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(Child()) for _ in range(min(worker_count, len(tasks)))]
        if len(workers) > 1:
            _prepare(workers, tasks)
        for index, task in enumerate(tqdm(_within(seconds, tasks), "timing", unit="case")):
            yield _measure(workers[index % len(workers)], task)


def _within(seconds: float | None, tasks: list[Task]) -> Iterable[Task]:
    began = time.monotonic()
    return tasks if seconds is None else itertools.takewhile(lambda _: time.monotonic() - began < seconds, tasks)


def _prepare(workers: list[Child], tasks: list[Task]) -> None:
    """Each worker takes the tasks that it will time, since some peers keep their kernels in memory alone."""
    for first, worker in enumerate(workers):
        worker.send(measure.prepare, tasks[first :: len(workers)])
    for worker in tqdm(workers, "compiling the peers", unit="worker"):
        with contextlib.suppress(ChildProcessError):  # timing meets the crash again, and reports it
            worker.receive()


def _measure(worker: Child, task: Task) -> Row:
    times = {name: _time(worker, task, name) for name in task.kernels}
    moved, scratch = worker.call(measure.count_bytes, task, isinstance(times.get("ours"), float))
    worker.call(measure.release)
    return Row(task.suite, task.case, times, moved, scratch)


def _time(worker: Child, task: Task, name: str) -> Time:
    try:
        return worker.call(measure.measure, task, name)
    except ChildProcessError as error:
        print(f"{name} on {task.case.name}: {error}", file=sys.stderr)
        return "CRASH"
