"""Run the hard inputs through every kernel variant on this GPU.

Exit codes: 0 all passed, 1 a wrong answer, a crash, a sanitizer error or the wrong GPU, 2 bad input, 3 a failure of the
tool itself, or nothing was checked. With no GPU the cases are skipped, and only --captures gives it work.
"""

import argparse
import re
from collections.abc import Iterator
from pathlib import Path

import torch
from tqdm import tqdm

from dsa_indexer.gate.cases import SUITES
from dsa_indexer.gate.jobs import GateJob, run_jobs
from dsa_indexer.gate.outcome import GateOutcome, count, show, write_junit
from dsa_indexer.gate.suite import Family
from dsa_indexer.harness.errors import TOOL_ERROR_CODE, BadInput, refusing
from dsa_indexer.jit.ahead import job_count, warm_configs
from dsa_indexer.kernels.archs import arch_name, check_can_imitate
from dsa_indexer.ops.device import target_of
from dsa_indexer.replay import Settings, Verdict, replay
from dsa_indexer.warming import checked_k

TOOLS = ("memcheck", "racecheck", "synccheck")
_GPU_BYTES_PER_JOB = 3 * 2**30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--require-arch", metavar="ARCH", help="fail, never skip, unless the GPU is this one, such as sm_100")
    add("--as-arch", metavar="ARCH", help="build an older GPU's code path, such as sm_80's, for this one")
    add("--sanitize", nargs="*", choices=TOOLS, help="also run under these tools of compute-sanitizer, or all three")
    add("--captures", type=Path, metavar="FOLDER", help="also replay the inputs saved here")
    add("--kernel", metavar="MODULE:FUNCTION", help="replay those inputs through another kernel, as replay does")
    add("--junit", type=Path, metavar="FILE", help="write the outcomes as JUnit XML")
    add("--operator", nargs="+", choices=SUITES, default=list(SUITES), help="only these operators")
    add("--cases", default="", metavar="REGEX", help="only the cases whose name matches, such as 'nans|zeros'")
    dtypes = dict.fromkeys(family.dtype for suite in SUITES.values() for family in suite.families)
    add("--dtype", nargs="+", choices=dtypes, default=list(dtypes), help="only these dtypes")
    add("--k", type=int, nargs="+", help="only the variants that serve these values of k")
    add("--quick", action="store_true", help="each dtype and each bucket of k, but not every pair of them")
    add("--jobs", type=int, metavar="N", help="processes at once (one per core, up to 16)")
    add("--timeout", type=float, default=600, metavar="S", help="seconds for a case or a sanitizer run (%(default)g)")


def run(args: argparse.Namespace) -> int:
    _check_arguments(args)
    outcomes = list(_check(args))
    if count(outcomes, "skipped") == len(outcomes):
        outcomes.append(show(GateOutcome("gate", "cases", "error", "nothing was checked")))
    if args.junit:
        write_junit(outcomes, args.junit)
    errors = count(outcomes, "error")
    totals = [f"{count(outcomes, status)} {status}" for status in ("passed", "failed", "skipped")]
    print(", ".join([*totals, f"{errors} error(s)"] if errors else totals))
    if count(outcomes, "failed"):
        return 1
    return TOOL_ERROR_CODE if errors else 0


def _check_arguments(args: argparse.Namespace) -> None:
    """Refuse bad arguments before the run, which takes minutes."""
    if not 0 < args.timeout <= 1e6:
        raise BadInput(f"--timeout must be a positive number of seconds, got {args.timeout}")
    for folder in filter(None, (args.captures, args.junit and args.junit.parent)):
        if not folder.is_dir():
            raise BadInput(f"there is no folder {folder}")
    if args.junit and args.junit.is_dir():
        raise BadInput(f"--junit must name a file, got the folder {args.junit}")
    if args.kernel and not args.captures:
        raise BadInput("--kernel goes with --captures")
    with refusing():
        for arch in filter(None, (args.require_arch, args.as_arch)):
            arch_name(arch)
        for k in args.k or ():
            checked_k(k)
        job_count(args.jobs)
    try:
        re.compile(args.cases)
    except re.error as error:
        raise BadInput(f"--cases must be a regular expression, got {args.cases!r} ({error})") from error
    if not any(_choose(args, operator) for operator in args.operator):
        suites = [SUITES[operator] for operator in args.operator]
        names = {case.name: None for suite in suites for family in suite.families for case in family.cases()}
        raise BadInput(f"no case matches these filters; the cases are {', '.join(names)}")


def _check(args: argparse.Namespace) -> Iterator[GateOutcome]:
    """Yield the outcomes of the cases, if there is a GPU for them, and then those of the captures."""
    arch, found = _find_gpu()
    if args.require_arch and arch != arch_name(args.require_arch):
        yield show(GateOutcome.of("gpu", "arch", f"{args.require_arch} is required, and there is {found}"))
        return
    tools = () if args.sanitize is None else tuple(args.sanitize or TOOLS)
    settings = Settings(kernel=args.kernel, sanitizers=tools)  # refuses sanitizers without a GPU or the toolkit
    if arch is None:
        yield show(GateOutcome("gpu", "cases", "skipped", f"there is {found}"))
    else:
        like = args.as_arch and arch_name(args.as_arch)
        with refusing():
            check_can_imitate(arch, like or arch)
        print(f"checking on {found}" + (f", with the code of {like}" if like else ""), flush=True)
        yield from _check_cases(args, arch, like, tools)
    if args.captures:
        for verdict in tqdm(replay([args.captures], settings), "captures", unit="input"):
            yield show(_outcome_of(verdict))


def _check_cases(
    args: argparse.Namespace, arch: str, like: str | None, tools: tuple[str, ...]
) -> Iterator[GateOutcome]:
    """Compile the chosen families' binaries, run their cases, and then run the sanitizers on a sample of them."""
    jobs = []
    sampled = []
    for operator in (name for name in SUITES if name in args.operator):
        own = [GateJob(family, names, arch, "cuda", None, like, operator) for family, names in _choose(args, operator)]
        jobs += own
        sampled += [job for job in own if job.family in SUITES[operator].sample] or own
    warm_configs((config for job in jobs for config in job.family.configs(arch, like)), args.jobs)
    free_bytes, _ = torch.cuda.mem_get_info()
    processes = min(job_count(args.jobs), max(1, free_bytes // _GPU_BYTES_PER_JOB))
    yield from run_jobs([part for job in jobs for part in job.parts()], processes, args.timeout)

    # The sanitizers come afterwards: their long kernels would make every other process wait for its turn on the GPU.
    sanitized = []
    for tool in sorted(dict.fromkeys(tools), key=lambda tool: tool != "racecheck"):  # the slowest first
        own = [watched for job in sampled if (watched := job.under(tool)).cases]
        if not own:
            yield show(
                GateOutcome("gate", tool, "error", "it watches none of the chosen cases, so nothing was checked")
            )
        sanitized += own
    if sanitized:
        yield from run_jobs(sanitized, processes, args.timeout)


def _find_gpu() -> tuple[str | None, str]:
    """Return the current GPU's arch, or None if the kernels do not support it, and a description of the GPU."""
    if not torch.cuda.is_available():
        return None, "no CUDA GPU"
    try:
        arch = target_of(torch.cuda.current_device()).arch
    except RuntimeError as error:
        return None, f"no supported GPU: {error}"
    return arch, f"{torch.cuda.get_device_name()} ({arch})"


def _choose(args: argparse.Namespace, operator: str) -> list[tuple[Family, list[str]]]:
    """List the families that the filters leave, each with the names of its cases."""
    suite = SUITES[operator]
    chosen = []
    for family in suite.sample if args.quick else suite.families:
        names = [case.name for case in family.cases() if re.search(args.cases, case.name)]
        serves_k = not args.k or any(map(family.serves, args.k))
        if names and serves_k and family.dtype in args.dtype:
            chosen.append((family, names))
    return chosen


def _outcome_of(verdict: Verdict) -> GateOutcome:
    if verdict.status == "error":
        return GateOutcome("captures", str(verdict.path), "error", str(verdict))
    return GateOutcome.of("captures", str(verdict.path), None if verdict.status == "exact" else str(verdict))
