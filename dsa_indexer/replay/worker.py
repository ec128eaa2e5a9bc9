"""The child process in which kernels run, and may die.

Each line of stdin is a job. For each it writes the verdict so far after every step, one JSON line each, so that the
parent knows how far a job got. With a job as its argument it only launches the kernel, for a sanitizer to watch.
"""

import ctypes
import dataclasses
import json
import logging
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from dsa_indexer import reference
from dsa_indexer.call import TopKResult
from dsa_indexer.capture import file
from dsa_indexer.replay import child
from dsa_indexer.replay.guarded import Guard
from dsa_indexer.replay.kernels import ForeignKernel, OwnKernel
from dsa_indexer.replay.supervisor import Job
from dsa_indexer.replay.verdict import Verdict, one_line
from dsa_indexer.validation import INDEX_DTYPES
from dsa_indexer.verify import find_fault

Kernel = OwnKernel | ForeignKernel

_TIMED_CALLS = 3
_PR_SET_PDEATHSIG = 1


def serve() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # a hung kernel must not hold the GPU as an orphan
    replies = child.take_stdout()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("dsa_indexer").setLevel(logging.INFO)
    for line in sys.stdin:
        for verdict in _steps(Job(*json.loads(line))):
            print(json.dumps(dataclasses.asdict(verdict)), file=replies)


def launch_only(job: Job) -> None:
    kernel = _load(job)
    for _ in range(job.repeat):
        kernel.run()
        _wait(kernel)


def _steps(job: Job) -> Iterator[Verdict]:
    """The last verdict is the first that is not exact, or that has the time."""
    verdict = Verdict("exact")
    try:
        kernel = _load(job)
        verdict.ran_on = kernel.describe()
        expected = reference.top_k(kernel.call)
        yield verdict
        while verdict.runs < job.repeat:
            problem, verdict.row = _run_and_check(kernel, expected)
            if problem:
                yield dataclasses.replace(verdict, status="wrong", reason=f"run {verdict.runs + 1}: {problem}")
                return
            verdict.runs += 1
            yield verdict
        yield dataclasses.replace(verdict, microseconds=min(_time(kernel) for _ in range(_TIMED_CALLS)))
    except Exception as error:
        if verdict.ran_on is None:
            yield Verdict("refused", one_line(error))
        else:
            reason = f"run {verdict.runs + 1}: {type(error).__name__}: {one_line(error)}"
            yield dataclasses.replace(verdict, status="crashed", reason=reason)


def _load(job: Job) -> Kernel:
    recording = file.read(Path(job.capture), torch.device(job.device))
    return ForeignKernel(recording, job.kernel) if job.kernel else OwnKernel(recording)


def _run_and_check(kernel: Kernel, expected: TopKResult) -> tuple[str | None, int | None]:
    """What went wrong, and in which row."""
    guard = Guard(kernel.call)
    result = kernel.run_guarded(guard)
    _wait(kernel)
    if problem := guard.find_damage() or _find_malformed(result, expected):
        return problem, None
    fault = find_fault(kernel.call, result, expected)
    return (str(fault), fault.row) if fault else (None, None)


def _find_malformed(result: TopKResult, expected: TopKResult) -> str | None:
    for name, got, want in zip(TopKResult._fields, result, expected, strict=True):
        if want is None or (got is None and name != "indices"):
            continue
        if not isinstance(got, Tensor):
            return f"the {name} are a {type(got).__name__}, not a tensor"
        dtypes = (want.dtype,) if name == "values" else INDEX_DTYPES
        if got.shape != want.shape or got.device != want.device or got.dtype not in dtypes:
            return f"the {name} are {_signature(got)}, not {_signature(want)}"
    return None


def _signature(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"


def _time(kernel: Kernel) -> float:
    began = time.perf_counter()
    kernel.run()
    _wait(kernel)
    return (time.perf_counter() - began) * 1e6


def _wait(kernel: Kernel) -> None:
    if kernel.call.scores.is_cuda:
        torch.cuda.synchronize()


if __name__ == "__main__":
    if len(sys.argv) > 1:
        launch_only(Job(*json.loads(sys.argv[1])))
    else:
        serve()
