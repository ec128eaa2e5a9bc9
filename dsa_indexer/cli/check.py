"""Run the hard inputs through every kernel variant on this GPU.

Exit codes: 0 all passed, 1 a wrong answer, a crash, a sanitizer error or the wrong GPU, 2 bad input. With no GPU the
cases are skipped, unless --require-arch or --sanitize is given.
"""

import argparse
import re
from collections.abc import Iterator
from multiprocessing.pool import ThreadPool
from pathlib import Path

import torch
from tqdm import tqdm

from dsa_indexer import launch, plan
from dsa_indexer.gate.cases import CASES, DTYPES
from dsa_indexer.gate.jobs import Job, run_job
from dsa_indexer.gate.outcome import Outcome, count, write_junit
from dsa_indexer.gate.runner import SAMPLE, Family, families
from dsa_indexer.jit.warm import arch_name, checked_k, job_count, warm_configs
from dsa_indexer.replay import Settings, replay

TOOLS = ("memcheck", "racecheck", "synccheck")
_GPU_BYTES_PER_JOB = 3 * 2**30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--require-arch", metavar="ARCH", help="fail, never skip, unless the GPU is this one, such as sm_100")
    add("--sanitize", nargs="*", choices=TOOLS, help="also run under these tools of compute-sanitizer, or all three")
    add("--captures", type=Path, metavar="FOLDER", help="also replay the inputs saved here")
    add("--junit", type=Path, metavar="FILE", help="write the outcomes as JUnit XML")
    add("--cases", default="", metavar="REGEX", help="only the cases whose name matches, such as founding")
    add("--dtype", nargs="+", choices=DTYPES, help="only these dtypes")
    add("--k", type=int, nargs="+", help="only the variants that serve these values of k")
    add("--quick", action="store_true", help="each dtype and each bucket of k, but not every pair of them")
    add("--jobs", type=int, metavar="N", help="processes at once (one a core, up to 16)")
    add("--timeout", type=float, default=600, metavar="S", help="seconds for a case or a sanitizer run (%(default)g)")


def run(args: argparse.Namespace) -> int:
    _check_arguments(args)
    outcomes = list(_check(args))
    if args.junit:
        write_junit(outcomes, args.junit)
    print(", ".join(f"{count(outcomes, status)} {status}" for status in ("passed", "failed", "skipped")))
    return 1 if count(outcomes, "failed") else 0


def _check_arguments(args: argparse.Namespace) -> None:
    """Before the run, which takes minutes."""
    if not 0 < args.timeout <= 1e6:
        raise ValueError(f"--timeout must be a positive number of seconds, got {args.timeout}")
    for folder in filter(None, (args.captures, args.junit and args.junit.parent)):
        if not folder.is_dir():
            raise ValueError(f"there is no folder {folder}")
    if not any(_case_names(args, family) for family in _families(args)):
        raise ValueError(f"no case matches these filters; the cases are {', '.join(case.name for case in CASES)}")


def _check(args: argparse.Namespace) -> Iterator[Outcome]:
    arch, found = _find_gpu()
    if args.require_arch and arch != arch_name(args.require_arch):
        yield _shown(Outcome.of("gpu", "arch", f"{args.require_arch} is required, and there is {found}"))
        return
    tools = () if args.sanitize is None else tuple(args.sanitize or TOOLS)
    settings = Settings(sanitizers=tools)  # refuses sanitizers without a GPU or without the toolkit
    if arch is None:
        yield _shown(Outcome("gpu", "cases", "skipped", f"there is {found}"))
    else:
        print(f"checking on {found}", flush=True)
        jobs = [Job(family, names, arch, "cuda") for family in _families(args) if (names := _case_names(args, family))]
        warm_configs((config for job in jobs for config in job.family.configs(arch)), args.jobs)
        processes = min(job_count(args.jobs), max(1, torch.cuda.mem_get_info()[0] // _GPU_BYTES_PER_JOB))
        yield from run_jobs(jobs, processes, args.timeout)
        if tools:  # afterwards: a sanitizer's long kernels would make every other process wait for its turn on the GPU
            sampled = [job for job in jobs if job.family in SAMPLE] or jobs
            yield from run_jobs([job._replace(tool=tool) for tool in tools for job in sampled], processes, args.timeout)
    if args.captures:
        for verdict in tqdm(replay([args.captures], settings), "captures", unit="input"):
            yield _shown(Outcome.of("captures", str(verdict.path), None if verdict.status == "exact" else str(verdict)))


def run_jobs(jobs: list[Job], processes: int, timeout: float) -> list[Outcome]:
    with tqdm(desc="checking", total=sum(job.size for job in jobs), unit="case") as bar, ThreadPool(processes) as pool:

        def follow(job: Job) -> list[Outcome]:
            outcomes = []
            for outcome in run_job(job, timeout):
                outcomes.append(_shown(outcome) if outcome.status == "failed" else outcome)
                bar.set_postfix_str(f"{outcome.group} {outcome.name}", refresh=False)
                bar.update()
            return outcomes

        return [outcome for outcomes in pool.imap(follow, jobs) for outcome in outcomes]


def _find_gpu() -> tuple[str | None, str]:
    """The arch of the current GPU if the kernel supports it, and a description."""
    if not torch.cuda.is_available():
        return None, "no CUDA GPU"
    try:
        arch = launch.target_of(torch.cuda.current_device()).arch
    except RuntimeError as error:
        return None, f"no supported GPU: {error}"
    return arch, f"{torch.cuda.get_device_name()} ({arch})"


def _families(args: argparse.Namespace) -> list[Family]:
    chosen = families(args.dtype or DTYPES, map(checked_k, args.k or range(1, plan.MAX_K + 1)))
    return [family for family in chosen if family in SAMPLE or not args.quick]


def _case_names(args: argparse.Namespace, family: Family) -> list[str]:
    try:
        return [case.name for case in CASES if family.dtype in case.dtypes and re.search(args.cases, case.name)]
    except re.error as error:
        raise ValueError(f"--cases must be a regular expression, got {args.cases!r} ({error})") from error


def _shown(outcome: Outcome) -> Outcome:
    if outcome.status != "passed":
        tqdm.write(str(outcome))
    return outcome
