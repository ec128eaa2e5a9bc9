"""The operators, in the one form that the command, the workers and the tables know."""

from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from dsa_indexer.jit.config import Config

from .backward.peers import describe_backward_peers, find_backward_peers
from .backward.report import backward_legend, summarize_backward
from .backward.suites import BACKWARD_SUITES
from .backward.workload import BACKWARD_KERNELS, BackwardWorkload, backward_configs
from .index.report import index_legend, summarize_index
from .index.suites import INDEX_SUITES
from .index.workload import INDEX_KERNELS, IndexWorkload, find_index_peers, index_configs
from .results import Measurement, Results
from .score.peers import describe_score_peers, find_score_peers
from .score.report import score_legend, summarize_score
from .score.suites import SCORE_SUITES
from .score.workload import SCORE_KERNELS, ScoreWorkload, score_configs
from .servers.suites import SERVER_SUITES, SERVERS
from .servers.workload import LayerWorkload, servers_legend, summarize_servers
from .summary import Comparison
from .tasks import Task, TimedSuite
from .top_k.peers import describe_top_k_peers, find_top_k_peers
from .top_k.report import summarize_top_k, top_k_legend
from .top_k.suites import TOP_K_SUITES
from .top_k.workload import TOP_K_KERNELS, TopKWorkload, top_k_configs
from .workload import Workload


class Benchmark(NamedTuple):
    """All that is particular to one operator. A path is the file of `--peers-from`, which has peers of `top_k` only."""

    suites: dict[str, TimedSuite]
    kernels: Collection[str]  # those that are always at hand
    find_peers: Callable[[Path | None], Collection[str]]
    describe_peers: Callable[[Path | None], list[str]]
    configs: Callable[[Task, str], Iterable[Config]]  # the binaries to compile ahead for a task, on an arch
    workload: Callable[[Task], Workload]
    legend: Callable[[Results], str]
    summarize: Callable[[Results, list[Measurement]], list[Comparison]]  # the rows are those of one suite


_TOP_K = Benchmark(
    suites=TOP_K_SUITES,
    kernels=TOP_K_KERNELS,
    find_peers=find_top_k_peers,
    describe_peers=lambda file: [describe_top_k_peers(file)],
    configs=top_k_configs,
    workload=TopKWorkload,
    legend=top_k_legend,
    summarize=summarize_top_k,
)
_SCORE = Benchmark(
    suites=SCORE_SUITES,
    kernels=SCORE_KERNELS,
    find_peers=lambda _: find_score_peers(),
    describe_peers=lambda _: [describe_score_peers()],
    configs=score_configs,
    workload=ScoreWorkload,
    legend=score_legend,
    summarize=summarize_score,
)
_INDEX = Benchmark(
    suites=INDEX_SUITES,
    kernels=INDEX_KERNELS,
    find_peers=lambda _: find_index_peers(),
    describe_peers=lambda _: [describe_top_k_peers(None), describe_score_peers()],
    configs=index_configs,
    workload=IndexWorkload,
    legend=index_legend,
    summarize=summarize_index,
)
_BACKWARD = Benchmark(
    suites=BACKWARD_SUITES,
    kernels=BACKWARD_KERNELS,
    find_peers=lambda _: find_backward_peers(),
    describe_peers=lambda _: [describe_backward_peers()],
    configs=backward_configs,
    workload=BackwardWorkload,
    legend=backward_legend,
    summarize=summarize_backward,
)

_SERVERS = Benchmark(
    suites=SERVER_SUITES,
    kernels=("ours", "server"),
    find_peers=lambda _: (),
    describe_peers=lambda _: [],
    configs=lambda task, arch: (),  # the plugin loads them as a layer is built
    workload=LayerWorkload,
    legend=servers_legend,
    summarize=summarize_servers,
)

SUITES = TOP_K_SUITES | SCORE_SUITES | INDEX_SUITES | BACKWARD_SUITES | SERVER_SUITES


def benchmark_of(suite: str) -> Benchmark:
    """Find the operator of a suite, by the first word of its name."""
    by_word = {"score": _SCORE, "index": _INDEX, "backward": _BACKWARD} | dict.fromkeys(SERVERS, _SERVERS)
    return by_word.get(suite.partition("-")[0], _TOP_K)
