"""Runs a family's cases in a child process, since an illegal access kills the CUDA context that made it."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

from dsa_indexer.gate.cases import CASES
from dsa_indexer.gate.outcome import Outcome
from dsa_indexer.gate.runner import Family, launch_case, run_case
from dsa_indexer.replay import child, sanitizer

KERNEL_NAME = "cutlass_top_k"  # a sanitizer would spend most of its time on torch's kernels


class Job(NamedTuple):
    family: Family
    cases: list[str]
    arch: str
    device: str
    tool: str | None = None  # a sanitizer

    @property
    def size(self) -> int:
        """The number of its outcomes."""
        return 1 if self.tool else len(self.cases)


def run_job(job: Job, timeout: float) -> Iterator[Outcome]:
    """`timeout` is in seconds for each outcome."""
    arguments = ["-X", "faulthandler", "-m", "dsa_indexer.gate.jobs", json.dumps(job)]
    if job.tool is None:
        yield from _follow(job, arguments, timeout)
    else:
        began = time.monotonic()
        report = sanitizer.run(job.tool, arguments, timeout, kernels=KERNEL_NAME)
        problem = report.problem and f"{report.problem}\n{report.log}"
        yield Outcome.of(str(job.family), job.tool, problem, time.monotonic() - began)


def _follow(job: Job, arguments: list[str], timeout: float) -> Iterator[Outcome]:
    group, remaining = str(job.family), iter(job.cases)
    with child.spawn([sys.executable, *arguments], {}, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as worker:
        for name in remaining:
            try:
                yield Outcome(*child.read_reply(worker, timeout))
            except TimeoutError as error:
                yield Outcome.of(group, name, str(error))
                break
            except ChildProcessError as error:
                yield Outcome.of(group, name, f"{error}: see the error above")
                break
    yield from (Outcome(group, name, "skipped", "an earlier case crashed or hung") for name in remaining)


def _work(job: Job) -> None:
    replies = child.take_stdout()
    configs, by_name = job.family.configs(job.arch), {case.name: case for case in CASES}
    for name in job.cases:
        if job.tool:
            launch_case(by_name[name], configs, job.device, sparingly=job.tool == "racecheck")
        else:
            began = time.monotonic()
            faults = "\n".join(run_case(by_name[name], configs, job.device))
            print(json.dumps(Outcome.of(str(job.family), name, faults, time.monotonic() - began)), file=replies)


if __name__ == "__main__":
    family, *rest = json.loads(sys.argv[1])
    _work(Job(Family(*family), *rest))
