"""Shares the cases out among child processes, since an illegal access kills the CUDA context that made it."""

import math
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from tqdm import tqdm

from dsa_indexer.child import Child, share
from dsa_indexer.gate.cases import SUITES
from dsa_indexer.gate.outcome import GateOutcome, show
from dsa_indexer.gate.runner import run_case, sanitize_case
from dsa_indexer.gate.suite import Family
from dsa_indexer.harness import sanitizer
from dsa_indexer.harness.errors import explain_error, is_out_of_memory

# Short jobs keep every process busy to the end. Not one case each, since a process must load each family's binaries.
_CASES_PER_JOB = 12


class GateJob(NamedTuple):
    """Some cases of one family, which one process runs in turn."""

    family: Family
    cases: list[str]
    arch: str
    device: str
    tool: str | None = None  # a sanitizer
    like: str | None = None  # the arch whose code path is built for `arch`
    operator: str = "top_k"

    def parts(self) -> list["GateJob"]:
        """Deal the cases out to shorter jobs in turn, since neighbours in the list are alike in cost."""
        count = math.ceil(len(self.cases) / _CASES_PER_JOB)
        return [self._replace(cases=self.cases[first::count]) for first in range(count)]

    def under(self, tool: str) -> "GateJob":
        """Make the job in which a sanitizer's `tool` watches those of the cases that have trials for it."""
        watched = {case.name for case in self.family.cases() if case.trials_under(tool)}
        return self._replace(tool=tool, cases=[name for name in self.cases if name in watched])


def run_jobs(jobs: Sequence[GateJob], processes: int, timeout: float) -> list[GateOutcome]:
    """Run the jobs in their order, and show each failure as it comes. `timeout` is in seconds for each outcome."""
    total = sum(1 if job.tool else len(job.cases) for job in jobs)
    with tqdm(desc="checking", total=total, unit="case") as bar:

        def follow(child: Child, job: GateJob) -> list[GateOutcome]:
            outcomes = []
            for outcome in run_job(child, job, timeout):
                if outcome.status != "skipped":
                    show(outcome)
                outcomes.append(outcome)
                bar.set_postfix_str(f"{outcome.group} {outcome.name}", refresh=False)
                bar.update()
            return outcomes

        return [outcome for outcomes in share(follow, jobs, processes) for outcome in outcomes]


def run_job(child: Child, job: GateJob, timeout: float) -> Iterator[GateOutcome]:
    """Yield an outcome for each case, or one for all under a sanitizer, which starts a process of its own."""
    group = str(job.family)
    if job.tool:
        began = time.monotonic()
        kernels = SUITES[job.operator].kernel_name
        report = sanitizer.run(job.tool, _sanitize_cases, job, timeout=timeout, kernels=kernels)
        problem = report.problem and f"{report.problem}\n{report.log}"
        yield GateOutcome.of(group, job.tool, problem, time.monotonic() - began)
        return
    remaining = iter(job.cases)
    for name in remaining:
        try:
            yield child.call(_run_case, job, name, timeout=timeout)
        except (TimeoutError, ChildProcessError) as error:
            yield GateOutcome(group, name, "error" if is_out_of_memory(error) else "failed", explain_error(error))
            break
    yield from (GateOutcome(group, name, "skipped", "an earlier case did not finish") for name in remaining)


def _run_case(job: GateJob, name: str) -> GateOutcome:
    torch.set_num_threads(1)  # the other cores have jobs of their own
    began = time.monotonic()
    cases = {case.name: case for case in job.family.cases()}
    faults = run_case(job.family, cases[name], job.family.configs(job.arch, job.like), job.device)
    return GateOutcome.of(str(job.family), name, "\n".join(faults), time.monotonic() - began)


def _sanitize_cases(job: GateJob) -> None:
    assert job.tool is not None
    torch.set_num_threads(1)
    configs = job.family.configs(job.arch, job.like)
    cases = {case.name: case for case in job.family.cases()}
    for name in job.cases:
        sanitize_case(job.family, cases[name], configs, job.device, job.tool)
