"""Worker processes compile side by side, then take turns on the GPU. One that crashes is replaced."""

import multiprocessing
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed

from tqdm import tqdm

from . import measure
from .measure import Task
from .results import Row, Time


def run_tasks(tasks: list[Task], worker_count: int) -> Iterator[Row]:
    workers = [_Worker() for _ in range(min(worker_count, len(tasks)))]
    turns = [(workers[index % len(workers)], task) for index, task in enumerate(tasks)]
    try:
        if len(workers) > 1:
            _prepare(turns)
        for worker, task in tqdm(turns, "timing", unit="case"):
            yield worker.measure(task)
    finally:
        for worker in workers:
            worker.process.shutdown(wait=False, cancel_futures=True)


class _Worker:
    def __init__(self) -> None:
        self.process = self._start()

    def measure(self, task: Task) -> Row:
        times = {name: self._time(task, name) for name in task.kernels}
        moved, scratch = self.process.submit(measure.count_bytes, task, isinstance(times.get("ours"), float)).result()
        self.process.submit(measure.release).result()
        return Row(task.suite, task.case, times, moved, scratch)

    def replace(self) -> None:
        self.process.shutdown(wait=False, cancel_futures=True)
        self.process = self._start()

    def _time(self, task: Task, name: str) -> Time:
        future = self.process.submit(measure.measure, task, name)
        if error := future.exception():
            print(f"{name} on {task.case.name}: {error!r:.300}", file=sys.stderr)
            self.replace()
            return "CRASH"
        return future.result()

    @staticmethod
    def _start() -> ProcessPoolExecutor:
        return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _prepare(turns: list[tuple[_Worker, Task]]) -> None:
    steps = {}
    for worker, task in turns:
        steps[worker.process.submit(measure.prepare, task)] = worker
        steps[worker.process.submit(measure.release)] = worker
    done = tqdm(as_completed(steps), "compiling the peers", total=len(steps), unit="step")
    for worker in {steps[step] for step in done if step.exception()}:
        worker.replace()
