"""Checks and times all the kernels on one case, in a worker process. A wrong answer is never given a time."""

import contextlib
import itertools
import sys
import warnings
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

import torch

from . import clocks
from .operators import benchmark_of
from .results import NO_KERNEL, Figure, Measurement
from .tasks import OWN_KERNELS, Task
from .workload import Way, Workload

_UNWRITTEN = -7  # no kernel writes this index


class _Contender(NamedTuple):
    """One way of one kernel, ready to be timed."""

    kernel: str
    ways: list[Way]  # one for each set of inputs. A graph does not keep their tensors alive, so this does.
    graph: torch.cuda.CUDAGraph | None = None
    returned: Any = None  # by the graph's last launch


def prepare(tasks: list[Task]) -> None:
    """Launch each peer once, since some compile for seconds and keep their kernels in memory alone."""
    warnings.simplefilter("ignore")  # their compile warnings would bury the table
    for task in tasks:
        if not task.case.changing:
            _launch_peers(task)
            torch.cuda.empty_cache()


def _launch_peers(task: Task) -> None:
    workload = benchmark_of(task.suite).workload(task)
    for kernel in task.peers:
        with _reporting_errors(task, kernel, {}):
            for way in workload.ways(kernel, workload.layers[0]):
                way.launch()
    clocks.wait()


def measure(task: Task) -> Iterator[str | Measurement | None]:
    """Yield each kernel's name before it first runs, None before they all take turns, and at last the measurement.

    So the parent knows whom to blame if the process dies.
    """
    row = yield from _measure(task)
    torch.cuda.empty_cache()  # for the other workers
    yield row


def _measure(task: Task) -> Generator[str | None, None, Measurement]:
    workload = benchmark_of(task.suite).workload(task)
    figures: dict[str, Figure] = dict.fromkeys(task.kernels, NO_KERNEL)
    changing = workload.changing_inputs()
    contenders = []
    for kernel in task.kernels:
        yield kernel
        if not task.case.changing:
            contenders += _admit(task, workload, kernel, workload.layers, figures)
        elif kernel in OWN_KERNELS:  # a peer plans, and some compile, for each shape before the clock starts
            # Every timed call gets a shape that no kernel has had, so that no cache of plans can serve it.
            inputs = list(itertools.islice(changing, task.rounds * clocks.HOST_CALLS))
            contenders += _admit(task, workload, kernel, inputs, figures)
    yield None

    for contender, time in zip(contenders, _time(task, workload, contenders), strict=True):
        best = figures[contender.kernel]
        if _is_still_right(contender):
            figures[contender.kernel] = min(best, time) if isinstance(best, float) else time
        elif not isinstance(best, float):
            figures[contender.kernel] = "WRONG"

    scratch_bytes = 0
    if task.device == "cuda" and isinstance(figures.get("ours"), float):
        (way,) = workload.ways("ours", workload.layers[0])
        scratch_bytes = clocks.peak_bytes(way.launch)
    return Measurement(task.suite, task.case, figures, workload.moved_bytes, scratch_bytes, workload.flops)


def _admit(
    task: Task, workload: Workload, kernel: str, inputs: list[Any], figures: dict[str, Figure]
) -> list[_Contender]:
    """Return those ways of a kernel that answer the first inputs right. `figures` gets the reason for any other."""
    alternatives: list[tuple[Way, ...]] = []
    with _reporting_errors(task, kernel, figures):
        alternatives = list(zip(*(workload.ways(kernel, each) for each in inputs), strict=True))
    contenders = []
    for ways in alternatives:
        with _reporting_errors(task, kernel, figures):
            first = ways[0]
            error = _error(first, first.launch(), first.launch)
            if not error <= first.tolerance:  # also if it is NaN
                figures[kernel] = f"WRONG by {error:.1e}" if task.clock == "error" else "WRONG"
            elif task.clock == "error":
                figures[kernel] = error
            elif task.clock in ("host", "eager"):
                contenders.append(_Contender(kernel, list(ways)))
            else:
                graph, returned = clocks.capture([way.launch for way in ways] * workload.passes)
                contenders.append(_Contender(kernel, list(ways), graph, returned[-1]))
    return contenders


def _time(task: Task, workload: Workload, contenders: list[_Contender]) -> list[float]:
    """Return each contender's microseconds for one launch."""
    if task.clock == "host":
        return clocks.time_host_in_turn([[way.launch for way in each.ways] for each in contenders], task.rounds)
    if task.clock == "eager":
        launches = [[way.launch for way in each.ways] * workload.passes for each in contenders]
        times = clocks.time_eager_in_turn(launches, task.rounds)
    else:
        graphs = [each.graph for each in contenders if each.graph]
        with _surroundings(task, graphs):
            times = clocks.time_in_turn(graphs, task.rounds)
    return [time / (workload.passes * len(workload.layers)) for time in times]


def _surroundings(task: Task, graphs: list[torch.cuda.CUDAGraph]) -> contextlib.AbstractContextManager[None]:
    """Return what holds an SM, if the case asks for that."""
    if not getattr(task.case, "held", False) or task.device != "cuda":
        return contextlib.nullcontext()
    from .holding import one_sm_held  # which needs the DSL

    for graph in graphs:
        graph.replay()  # the first replay may wait for the whole GPU
    return one_sm_held()


def _is_still_right(contender: _Contender) -> bool:
    """Whether the last inputs are answered right, launched as they were timed. A kernel may carry state over."""
    last, graph = contender.ways[-1], contender.graph
    if graph is None:
        return _error(last, last.launch(), last.launch) <= last.tolerance

    def replay() -> Any:
        graph.replay()
        return contender.returned

    return _error(last, contender.returned, replay) <= last.tolerance


def _error(way: Way, returned: Any, run: Callable[[], Any]) -> float:
    """Spoil the output of an earlier run, so that a kernel which writes nothing fails, and judge another run."""
    output = way.output(returned)
    output.fill_(torch.nan if output.is_floating_point() else _UNWRITTEN)
    return way.error(way.output(run()))


@contextlib.contextmanager
def _reporting_errors(task: Task, kernel: str, figures: dict[str, Figure]) -> Iterator[None]:
    """Print a kernel's exception and note it in `figures`, so that the other kernels still run."""
    try:
        yield
    except Exception as error:
        print(f"{kernel} on {task.case.name}: {error!r:.300}", file=sys.stderr)
        clocks.wait()  # raises if the CUDA context has died, and the worker is then replaced
        figures[kernel] = "ERROR"
