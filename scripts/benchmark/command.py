"""Time dsa_indexer beside its peers on one GPU, in one run, and check every answer.

A time is the median over CUDA graph replays, per launch. A graph walks through up to 16 different inputs, so large
cases run from memory and small ones from L2. The suites whose names start with "score" or "index" measure
those, and the others `top_k`. Exit codes: 0 fine, 1 ours is wrong or has slowed, 2 bad input.
"""

import argparse
import re
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

import torch

from dsa_indexer.jit import key
from dsa_indexer.jit.ahead import job_count, warm_configs
from dsa_indexer.ops.device import target_of
from dsa_indexer.ops.top_k.launch import choose_top_k

from . import search
from .clocks import copy_bandwidth, product_rate
from .compare import find_slowdowns
from .indexing import kernels as indexers
from .indexing import measure as index_measure
from .indexing.suites import SUITES as INDEX_SUITES
from .kernels import all_kernels, describe_peers, find_peers
from .results import OWN_KERNELS, Results, Row
from .scoring import kernels as scorers
from .scoring.suites import SUITES as SCORE_SUITES
from .scoring.worker import run_tasks as run_score_tasks
from .suites import PEERS, SUITES, Suite, Task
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
    what = parser.add_mutually_exclusive_group()
    what.add_argument(
        "--suite",
        nargs="+",
        choices=[*SUITES, search.NAME, *SCORE_SUITES, *INDEX_SUITES],
        default=["main"],
        help="what to measure (main)",
    )
    what.add_argument("--repeat", metavar="CASE", help="measure one case of the search, by its name")
    add("--seed", type=int, default=0, help="which cases the search draws (%(default)d)")
    add("--seconds", type=_positive, default=45, help="how long the search goes on, after compiling (%(default)g)")
    add("--cases", default="", metavar="REGEX", help="only the cases whose name matches")
    add("--kernels", nargs="+", help="instead of the suite's own: ours, ordered, paged, torch, peers, or a peer's name")
    add("--peers-from", type=Path, metavar="FILE", help="a module whose PEERS maps names to adapters like peers.py's")
    add("--load", type=Path, metavar="JSON", help="report a saved run instead of measuring; needs no GPU")
    add("--json", type=Path, metavar="FILE", help="save the run, as it goes")
    add("--markdown", type=Path, metavar="FILE", help="save the tables")
    add("--plot", type=Path, metavar="IMAGE", help="draw the first suite; needs matplotlib")
    add("--compare", type=Path, metavar="JSON", help="fail if one of our times is slower than in this saved run")
    add("--tolerance", type=float, default=0.1, help="the slowdown that --compare allows (%(default)g)")
    return parser


def _positive(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError(f"must be above 0, got {text}")
    return float(text)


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
    suites = [search.NAME] if args.repeat else args.suite
    searched = {search.NAME: search.repeating(args.repeat) if args.repeat else search.at_random(args.seed)}
    tasks = choose_tasks(suites, args.cases, args.kernels, args.peers_from, SUITES | searched)
    score_tasks = choose_score_tasks(suites, args.cases, args.kernels)
    index_tasks = choose_index_tasks(suites, args.cases, args.kernels)
    if not (tasks or score_tasks or index_tasks):
        raise ValueError(f"no case of {', '.join(suites)} matches {args.cases!r}")
    if not torch.cuda.is_available():
        raise ValueError("measuring needs a CUDA GPU; --load reports a saved run without one")
    described = [describe_peers(args.peers_from)] if tasks or index_tasks else []
    peers = " ".join([*described, scorers.describe_peers()] if score_tasks or index_tasks else described)
    print(peers, file=sys.stderr)
    dtypes = dict.fromkeys(task.case.dtype for task in score_tasks + index_tasks if task.clock == "graph")
    bandwidth, rates = copy_bandwidth(), {dtype: product_rate(dtype) for dtype in dtypes}
    torch.cuda.empty_cache()
    software = f"torch {torch.__version__}, {key.toolchain()}"
    results = Results(torch.cuda.get_device_name(), software, peers, bandwidth, [], rates)
    for row in _rows(tasks, score_tasks, index_tasks, args.seconds):
        results.rows.append(row)
        if args.json:  # so that an interrupted run keeps what it has
            results.save(args.json)
    return results


def _rows(tasks: list[Task], score_tasks: list[Task], index_tasks: list[Task], seconds: float) -> Iterator[Row]:
    target = target_of(torch.cuda.current_device())
    cases = [task.case for task in tasks]
    warm_configs({choose_top_k(case.rows, case.cols, case.dtype, case.k, target) for case in cases})
    if fixed := [task for task in tasks if task.suite != search.NAME]:
        yield from run_tasks(fixed, _count_workers(fixed))
    if drawn := [task for task in tasks if task.suite == search.NAME]:
        yield from run_tasks(drawn, 1, seconds)  # more workers would first launch every case
    if score_tasks:
        yield from run_score_tasks(score_tasks, target.arch)
    if index_tasks:
        yield from run_score_tasks(index_tasks, target.arch, index_measure, _count_workers(index_tasks))


def _count_workers(tasks: list[Task]) -> int:
    """The peers' top-k kernels compile anew in every process, so many share that work."""
    peers_compile = any(name not in (*OWN_KERNELS, "torch") for task in tasks for name in task.kernels)
    return min(job_count(None), 12) if peers_compile else 1


def choose_tasks(
    suites: list[str], pattern: str, kernels: list[str] | None, peers_file: Path | None,
    offered: dict[str, Suite] = SUITES,
) -> list[Task]:  # fmt: skip
    """Those of `top_k`."""
    tasks = _choose(offered, suites, pattern, kernels, all_kernels(peers_file), find_peers(peers_file))
    return [task._replace(peers_file=peers_file) for task in tasks]


def choose_score_tasks(suites: list[str], pattern: str, kernels: list[str] | None) -> list[Task]:
    return list(_choose(SCORE_SUITES, suites, pattern, kernels, scorers.all_kernels(), scorers.find_peers()))


def choose_index_tasks(suites: list[str], pattern: str, kernels: list[str] | None) -> list[Task]:
    return list(_choose(INDEX_SUITES, suites, pattern, kernels, indexers.all_kernels(), indexers.find_peers()))


def _choose(
    offered: dict[str, Suite], suites: list[str], pattern: str, kernels: list[str] | None,
    known: Collection[str], peers: Collection[str],
) -> Iterator[Task]:  # fmt: skip
    for suite in filter(offered.__contains__, dict.fromkeys(suites)):
        if unknown := set(kernels or ()) - {*known, PEERS}:
            raise ValueError(f"{suite} has no kernel {', '.join(sorted(unknown))}; at hand are {', '.join(known)}")
        cases, default, clock = offered[suite]
        names = [name for each in kernels or default for name in (peers if each == PEERS else [each])]
        yield from (Task(suite, case, names, clock, "cuda") for case in cases if case.matches(pattern))


def _report(results: Results, args: argparse.Namespace) -> None:
    if args.json:
        results.save(args.json)
    print(markdown := to_markdown(results))
    if args.markdown:
        args.markdown.write_text(markdown)
    if args.plot:
        from .plot import plot  # matplotlib is optional

        plot(results, args.plot)
