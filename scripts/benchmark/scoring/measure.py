"""Measures all the kernels on one case, in a worker process. A wrong answer is never given a time."""

import contextlib
import sys
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from dsa_indexer.jit.config import Config

from .. import clocks
from ..results import NO_KERNEL, Row, Time
from ..suites import Task
from .inputs import Answer, Inputs, make_answers, make_inputs
from .kernels import OURS, all_kernels, config_of
from .peers import Way
from .suites import FP8

TOLERANCE = 2e-3  # of a row's largest score: Hopper sums FP8 products in a short accumulator
_INPUT_BYTES = 2**28  # a graph walks through several layers' keys, so that they come from memory as in a model
_GRAPH_FLOPS = 2e12  # some 2 ms, counting a byte as 400
ROUNDS, MAIN_ROUNDS = 7, 21


def configs(task: Task, arch: str) -> Iterator[Config]:
    return (config_of(task.case, name, arch) for name in task.kernels if name in OURS)


def prepare(tasks: list[Task]) -> None:
    """Launch cuDNN, which compiles for seconds and keeps its kernels in memory alone."""
    warnings.simplefilter("ignore")  # its compile warnings would bury the table
    for task in tasks:
        if "cudnn" in task.kernels and task.case.group == "train":
            with reporting(task, "cudnn", {}):
                if way := all_kernels()["cudnn"](make_inputs(task.case, task.device)):
                    way.launch()
    clocks.wait()


def measure(task: Task) -> Row:
    inputs = make_inputs(task.case, task.device)
    flops, read, written = inputs.count_work()
    figures: dict[str, Time] = dict.fromkeys(task.kernels, NO_KERNEL)
    if task.clock == "graph":
        _time_graphs(task, *make_layers(inputs), figures)
    else:
        _measure_eagerly(task, inputs, figures)
    return Row(task.suite, task.case, figures, read + written, 0, flops)


def make_layers(inputs: Inputs) -> tuple[list[Inputs], int]:
    """What a graph walks through, and how many times."""
    flops, read, _ = inputs.count_work()
    launches = max(1, min(16, int(_GRAPH_FLOPS // (flops + 400 * read))))
    layers = [inputs, *(inputs.next_layer() for _ in range(min(launches - 1, _INPUT_BYTES // read)))]
    return layers, launches // len(layers)


def _time_graphs(task: Task, layers: list[Inputs], passes: int, figures: dict[str, Time]) -> None:
    answers, graphs, buffers = make_answers(layers[0], 13), {}, []
    for name in task.kernels:
        with reporting(task, name, figures):
            if ways := [way for layer in layers if (way := all_kernels()[name](layer))]:
                buffers.append(ways)  # a graph does not keep its tensors alive
                ways[-1].launch()
                graph, outs = clocks.capture([way.launch for way in ways] * passes)
                buffers.append(outs)
                outs[-1].fill_(torch.nan)
                graph.replay()
                if _error(outs[-1], ways[-1], answers) <= TOLERANCE:
                    graphs[name] = graph
                else:
                    figures[name] = "WRONG"
    times = clocks.time_in_turn(list(graphs.values()), MAIN_ROUNDS if task.suite == "score" else ROUNDS)
    figures |= {name: time / (passes * len(layers)) for name, time in zip(graphs, times, strict=True)}


def _measure_eagerly(task: Task, inputs: Inputs, figures: dict[str, Time]) -> None:
    """The host's time or the error, of every row. Ours is held to what docs/score.md promises."""
    answers = make_answers(inputs, task.case.rows)
    for name in task.kernels:
        with reporting(task, name, figures):
            if way := all_kernels()[name](inputs):
                way.launch().fill_(torch.nan)
                error = _error(way.launch(), way, answers)
                promised = 1e-3 if task.case.dtype == FP8 else 1e-4
                if error <= (promised if name in OURS else TOLERANCE):
                    figures[name] = error if task.clock == "error" else clocks.host_time([way.launch])
                else:
                    figures[name] = f"WRONG by {error:.1e}"


def _error(out: Tensor, way: Way, answers: list[Answer]) -> float:
    """The largest, as a share of its row's largest score. NaN if a score is."""
    errors = []
    for row, start, expected in answers:
        found = out[row, 0 if way.from_start else start :][: len(expected)]
        errors.append((found - expected).abs().max() / expected.abs().max())
    return float(torch.stack(errors).max())


@contextlib.contextmanager
def reporting(task: Task, name: str, figures: dict[str, Time]) -> Iterator[None]:
    """One kernel's error leaves the others to run."""
    try:
        yield
    except Exception as error:
        print(f"{name} on {task.case.name}: {error!r:.300}", file=sys.stderr)
        clocks.wait()  # raises if the CUDA context has died, and the worker is then replaced
        figures[name] = "ERROR"
