"""Runs a family's cases in a child process, since an illegal access kills the CUDA context that made it."""

import time
from collections.abc import Iterator
from typing import NamedTuple

import torch

from dsa_indexer.child import Child
from dsa_indexer.gate.outcome import Outcome
from dsa_indexer.gate.suite import Family
from dsa_indexer.gate.suites import SUITES
from dsa_indexer.harness import sanitizer
from dsa_indexer.harness.errors import explain_error, is_out_of_memory


class Job(NamedTuple):
    family: Family
    cases: list[str]
    arch: str
    device: str
    tool: str | None = None  # a sanitizer
    like: str | None = None  # the arch whose code path is built for `arch`
    operator: str = "top_k"

    @property
    def size(self) -> int:
        """The number of its outcomes."""
        return 1 if self.tool else len(self.cases)


def run_job(child: Child, job: Job, timeout: float) -> Iterator[Outcome]:
    """`timeout` is in seconds for each outcome. A sanitizer starts a process of its own."""
    group = str(job.family)
    if job.tool:
        began = time.monotonic()
        report = sanitizer.run(job.tool, _launch_cases, job, timeout=timeout, kernels=SUITES[job.operator].kernel_name)
        problem = report.problem and f"{report.problem}\n{report.log}"
        yield Outcome.of(group, job.tool, problem, time.monotonic() - began)
        return
    remaining = iter(job.cases)
    for name in remaining:
        try:
            yield child.call(_run_case, job, name, timeout=timeout)
        except (TimeoutError, ChildProcessError) as error:
            yield Outcome(group, name, "error" if is_out_of_memory(error) else "failed", explain_error(error))
            break
    yield from (Outcome(group, name, "skipped", "an earlier case did not finish") for name in remaining)


def _run_case(job: Job, name: str) -> Outcome:
    torch.set_num_threads(1)  # the other cores have jobs of their own
    began, suite = time.monotonic(), SUITES[job.operator]
    cases = {case.name: case for case in suite.cases(job.family)}
    faults = suite.run_case(cases[name], job.family.configs(job.arch, job.like), job.device)
    return Outcome.of(str(job.family), name, "\n".join(faults), time.monotonic() - began)


def _launch_cases(job: Job) -> None:
    torch.set_num_threads(1)
    suite, configs = SUITES[job.operator], job.family.configs(job.arch, job.like)
    for case in suite.cases(job.family):
        if case.name in job.cases:
            suite.launch_case(case, configs, job.device, job.tool == "racecheck")
