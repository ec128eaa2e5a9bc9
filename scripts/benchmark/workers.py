"""The pool of worker processes. They compile the peers side by side, and then take turns on the GPU."""

import collections
import contextlib
import itertools
import sys
import time
from collections.abc import Iterable, Iterator

from tqdm import tqdm

from dsa_indexer.child import Child
from dsa_indexer.jit.ahead import job_count, warm_configs
from dsa_indexer.jit.config import Config

from .measure import measure, prepare
from .results import Figure, Measurement
from .tasks import OWN_KERNELS, SEARCHES, Task

_MAX_WORKERS = 12
_TIMEOUT_S = 60  # for one step of a task, which may have to compile a peer
_MAX_CRASHES = 2  # of a kernel in a suite, which then skips it: each new worker takes seconds to start


def run_tasks(tasks: list[Task], configs: Iterable[Config], search_seconds: float) -> Iterator[Measurement]:
    """Compile `configs` and the peers, and then measure the tasks in order. Those of a search end after that time."""
    # A worker times the tasks whose peers it has compiled, and the first worker all the others as well.
    with_peers = [task for task in tasks if task.peers and task.suite not in SEARCHES]
    count = max(1, min(len(with_peers), job_count(None), _MAX_WORKERS))
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(Child()) for _ in range(count)]
        shares = [(worker, with_peers[first::count]) for first, worker in enumerate(workers)]
        _compile(shares, configs)
        worker_of = {(task.suite, task.case): worker for worker, share in shares for task in share}
        for suite in dict.fromkeys(task.suite for task in tasks):
            crashes: collections.Counter[str] = collections.Counter()
            own = [task for task in tasks if task.suite == suite]
            for task in tqdm(_until(search_seconds, own) if suite in SEARCHES else own, suite, unit="case"):
                yield _run_task(worker_of.get((suite, task.case), workers[0]), task, crashes)


def _compile(shares: list[tuple[Child, list[Task]]], configs: Iterable[Config]) -> None:
    """Build our binaries while the workers compile the peers. Timing meets any failure again, and records it."""
    for worker, share in shares:
        worker.send(prepare, share)
    try:
        warm_configs(configs)
    except ChildProcessError as error:
        print(f"compiling: {error}", file=sys.stderr)
    for worker, share in tqdm(shares, "preparing", unit="worker"):
        try:
            worker.receive(_TIMEOUT_S * (1 + len(share)))
        except (ChildProcessError, TimeoutError) as error:
            print(f"compiling the peers: {error}", file=sys.stderr)


def _until(seconds: float, tasks: Iterable[Task]) -> Iterable[Task]:
    """Take tasks for as long as they begin within that time from now."""
    end = time.monotonic() + seconds
    return itertools.takewhile(lambda _: time.monotonic() < end, tasks)


def _run_task(worker: Child, task: Task, crashes: collections.Counter[str]) -> Measurement:
    """Measure a task. If a kernel crashes or hangs, a new process measures it again without that kernel."""
    failed: dict[str, Figure] = {kernel: "SKIPPED" for kernel in task.kernels if crashes[kernel] >= _MAX_CRASHES}
    row = Measurement(task.suite, task.case, {}, 0, 0)
    while left := [kernel for kernel in task.kernels if kernel not in failed]:
        running = None
        try:
            worker.send(measure, task._replace(kernels=left))
            while not isinstance(answer := worker.receive(_TIMEOUT_S), Measurement):
                running = answer
        except (ChildProcessError, TimeoutError) as error:
            # While all take turns it may be any of them. If it is ours, it crashes again without the others.
            others = [kernel for kernel in left if kernel not in OWN_KERNELS]
            blamed = [running] if running else (others or left)
            print(f"{', '.join(blamed)} on {task.case.name}: {error}", file=sys.stderr)
            failed |= dict.fromkeys(blamed, "CRASH")
            crashes.update(blamed)
        else:
            row = answer
            break
    figures = row.times | failed
    return row._replace(times={kernel: figures[kernel] for kernel in task.kernels})
