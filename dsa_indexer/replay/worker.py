"""What runs in the child process, where kernels may die."""

import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_indexer.capture import file
from dsa_indexer.child import one_line
from dsa_indexer.harness.errors import BadInput, is_out_of_memory
from dsa_indexer.harness.guarded import Guard
from dsa_indexer.ops.checks import INDEX_DTYPES
from dsa_indexer.ops.results import TopKResult
from dsa_indexer.ops.top_k import reference
from dsa_indexer.ops.top_k.verify import find_fault
from dsa_indexer.replay.kernels import ForeignKernel, OwnKernel
from dsa_indexer.replay.verdict import Status, Verdict

Kernel = OwnKernel | ForeignKernel

_TIMED_CALLS = 3


class Job(NamedTuple):
    capture: Path
    device: str
    kernel: str | None
    repeat: int


class Step(NamedTuple):
    """Announced before it is taken, so that the parent knows whom to blame if nothing follows."""

    name: str
    is_the_kernels: bool  # and not the checker's
    so_far: Verdict


def judge(job: Job) -> Iterator[Step | Verdict]:
    """Each step, and at last the verdict."""
    logging.basicConfig(format="%(message)s")
    logging.getLogger("dsa_indexer").setLevel(logging.INFO)
    verdict = Verdict("exact")
    step = Step("set-up", False, verdict)
    try:
        for step in _steps(job, verdict):
            yield step
    except BadInput as error:
        verdict = Verdict("refused", str(error))
    except Exception as error:
        # On the CPU our own kernel is the checker's reference, and on a GPU it may lack its toolchain.
        cannot_run = job.kernel is None and (is_out_of_memory(error) or isinstance(error, ImportError))
        status: Status = "crashed" if step.is_the_kernels and not cannot_run else "error"
        if status == "error":
            logging.exception("dsa-indexer failed in the %s", step.name)
        verdict.status, verdict.reason = status, f"{step.name}: {type(error).__name__}: {one_line(error)}"
    yield verdict


def launch_only(job: Job) -> None:
    """For a sanitizer to watch."""
    kernel = _load(job)
    for _ in range(job.repeat):
        kernel.run()
        _wait(kernel)


def _steps(job: Job, verdict: Verdict) -> Iterator[Step]:
    """Fills in `verdict` on the way."""
    kernel = _load(job)
    verdict.ran_on = kernel.describe()
    expected = reference.top_k(kernel.call)
    for run in (f"run {number + 1}" for number in range(job.repeat)):
        guard = Guard(kernel.call)
        launch = kernel.guarded(guard)
        yield Step(run, True, verdict)
        result = launch()
        _wait(kernel)
        yield Step(f"check of {run}", False, verdict)
        problem = guard.find_damage() or _find_malformed(result, expected)
        if not problem and (fault := find_fault(kernel.call, result, expected)):
            problem, verdict.row = str(fault), fault.row
        if problem:
            verdict.status, verdict.reason = "wrong", f"{run}: {problem}"
            return
        verdict.runs += 1
        del guard, launch, result  # before the next run's are allocated
    del expected
    times = []
    for _ in range(_TIMED_CALLS):
        yield Step("timing", True, verdict)
        times.append(_time(kernel))
    verdict.microseconds = min(times)  # never the first, which allocates


def _load(job: Job) -> Kernel:
    recording = file.read(job.capture, torch.device(job.device))
    return ForeignKernel(recording, job.kernel) if job.kernel else OwnKernel(recording)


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
