"""Time dsa_indexer beside its peers on one GPU, in one run, and check every answer.

A time is the median over CUDA graph replays, per launch. A graph walks through up to 16 different inputs, so large
cases run from memory and small ones from L2. Exit codes: 0 fine, 1 ours is wrong or has slowed, 2 bad input.
"""

import argparse
import re
import sys
from pathlib import Path

import torch

from dsa_indexer.jit import key
from dsa_indexer.jit.ahead import job_count, warm_configs
from dsa_indexer.ops.top_k import launch, plan

from .clocks import copy_bandwidth
from .compare import find_slowdowns
from .kernels import OURS, all_kernels, describe_peers, find_peers
from .measure import Task
from .results import Results
from .suites import PEERS, SUITES
from .table import to_markdown
from .workers import run_tasks


def main(argv: list[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        return _run(args)
    except (ValueError, OSError, re.error) as error:
        print(f"benchmark: {error}", file=sys.stderr)
        return 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m scripts.benchmark", description=__doc__)
    add = parser.add_argument
    add("--suite", nargs="+", choices=SUITES, default=["main"], help="what to measure (main)")
    add("--cases", default="", metavar="REGEX", help="only the cases whose name matches")
    add("--kernels", nargs="+", help="instead of the suite's own: ours, ordered, paged, torch, peers, or a peer's name")
    add("--peers-from", type=Path, metavar="FILE", help="a module whose PEERS maps names to adapters like peers.py's")
    add("--load", type=Path, metavar="JSON", help="report a saved run instead of measuring; needs no GPU")
    add("--json", type=Path, metavar="FILE", help="save the run")
    add("--markdown", type=Path, metavar="FILE", help="save the tables")
    add("--plot", type=Path, metavar="IMAGE", help="draw the first suite; needs matplotlib")
    add("--compare", type=Path, metavar="JSON", help="fail if one of our times is slower than in this saved run")
    add("--tolerance", type=float, default=0.1, help="the slowdown that --compare allows (%(default)g)")
    return parser


def _run(args: argparse.Namespace) -> int:
    for output in filter(None, (args.json, args.markdown, args.plot)):
        output.parent.mkdir(parents=True, exist_ok=True)
    baseline = args.compare and Results.load(args.compare)
    results = Results.load(args.load) if args.load else _measure(args)
    _report(results, args)
    problems = results.faults() + (find_slowdowns(baseline, results, args.tolerance) if baseline else [])
    for problem in problems:
        print(f"FAILED: {problem}")
    return 1 if problems else 0


def _measure(args: argparse.Namespace) -> Results:
    tasks = choose_tasks(args.suite, args.cases, args.kernels, args.peers_from)
    if not torch.cuda.is_available():
        raise ValueError("measuring needs a CUDA GPU; --load reports a saved run without one")
    peers = describe_peers(args.peers_from)
    print(peers, file=sys.stderr)
    target, cases = launch.target_of(torch.cuda.current_device()), [task.case for task in tasks]
    warm_configs(plan.choose(case.rows, case.cols, case.dtype, case.k, target) for case in cases)
    bandwidth = copy_bandwidth()
    torch.cuda.empty_cache()
    peers_compile = any(name not in (*OURS, "torch") for task in tasks for name in task.kernels)
    rows = list(run_tasks(tasks, min(job_count(None), 12) if peers_compile else 1))
    software = f"torch {torch.__version__}, {key.toolchain()}"
    return Results(torch.cuda.get_device_name(), software, peers, bandwidth, rows)


def choose_tasks(suites: list[str], pattern: str, kernels: list[str] | None, peers_file: Path | None) -> list[Task]:
    known = all_kernels(peers_file)
    if unknown := set(kernels or ()) - {*known, PEERS}:
        raise ValueError(f"there is no kernel {', '.join(sorted(unknown))}; those at hand are {', '.join(known)}")
    tasks = []
    for suite in dict.fromkeys(suites):
        cases, default, clock = SUITES[suite]
        names = [name for each in kernels or default for name in (find_peers(peers_file) if each == PEERS else [each])]
        tasks += [Task(suite, case, names, clock, "cuda", peers_file) for case in cases if case.matches(pattern)]
    if not tasks:
        raise ValueError(f"no case of {', '.join(suites)} matches {pattern!r}")
    return tasks


def _report(results: Results, args: argparse.Namespace) -> None:
    if args.json:
        results.save(args.json)
    print(markdown := to_markdown(results))
    if args.markdown:
        args.markdown.write_text(markdown)
    if args.plot:
        from .plot import plot  # matplotlib is optional

        plot(results, args.plot)
