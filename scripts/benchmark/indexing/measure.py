"""Measures all the kernels on one case, in a worker process. A wrong answer is never given a time."""

import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from dsa_indexer.jit.config import Config
from dsa_indexer.ops.index.launch import fused_variants
from dsa_indexer.ops.score.launch import layout_of, score_variants
from dsa_indexer.ops.top_k.launch import top_k_variants

from .. import clocks
from ..results import NO_KERNEL, Row, Time
from ..scoring.inputs import Answer, Inputs, make_answers, make_inputs
from ..scoring.measure import MAIN_ROUNDS, ROUNDS, TOLERANCE, make_layers, reporting
from ..suites import Task
from .kernels import OURS, all_kernels

_UNWRITTEN = -7


def configs(task: Task, arch: str) -> Iterator[Config]:
    """Every variant, since a chunk may take another than the whole call would."""
    case = task.case
    scorers = score_variants(case.dtype, case.dim, case.heads, layout_of(case.page_size), arch)
    yield from scorers
    yield from top_k_variants("float32", case.k, arch)
    yield from fused_variants(scorers, case.k)


def prepare(tasks: list[Task]) -> None:
    """Launch the peers, which compile for seconds and keep their kernels in memory alone."""
    warnings.simplefilter("ignore")  # their compile warnings would bury the table
    for task in tasks:
        for name in set(task.kernels) - set(OURS):
            with reporting(task, name, {}):
                _launch_once(task, name)
        torch.cuda.empty_cache()


def measure(task: Task) -> Row:
    row = _measure(task)
    torch.cuda.empty_cache()  # for the other workers
    return row


def _launch_once(task: Task, name: str) -> None:
    inputs = make_inputs(task.case, task.device)
    for launch in all_kernels()[name](inputs, inputs.windows.new_empty(task.case.rows, task.case.k)):
        launch()
    clocks.wait()


def _measure(task: Task) -> Row:
    inputs = make_inputs(task.case, task.device)
    out, (flops, read, _) = inputs.windows.new_empty(task.case.rows, task.case.k), inputs.count_work()
    figures: dict[str, Time] = dict.fromkeys(task.kernels, NO_KERNEL)
    if task.clock == "graph":
        _time_graphs(task, *make_layers(inputs), out, figures)
    else:
        figures |= {name: clocks.host_time(all_kernels()[name](inputs, out)[:1]) for name in task.kernels}
    measured = out.is_cuda and isinstance(figures.get("ours"), float)
    scratch = clocks.peak_bytes(*OURS["ours"](inputs, out)) if measured else 0
    return Row(task.suite, task.case, figures, read + out.nbytes, scratch, flops)


def _time_graphs(task: Task, layers: list[Inputs], passes: int, out: Tensor, figures: dict[str, Time]) -> None:
    """A kernel's figure is that of its fastest right way."""
    answers, right = make_answers(layers[0], 13), []
    for name in task.kernels:
        with reporting(task, name, figures):
            for launches in zip(*(all_kernels()[name](layer, out) for layer in layers), strict=True):
                launches[0]()
                graph, _ = clocks.capture(launches * passes)
                out.fill_(_UNWRITTEN)
                graph.replay()
                if _holds_the_best(out, answers):
                    right.append((name, graph, launches))  # a graph does not keep its tensors alive
                else:
                    figures[name] = "WRONG"
    times = clocks.time_in_turn([graph for _, graph, _ in right], MAIN_ROUNDS if task.suite == "index" else ROUNDS)
    for time, name in sorted(zip(times, (name for name, *_ in right), strict=True), reverse=True):
        figures[name] = time / (passes * len(layers))


def _holds_the_best(out: Tensor, answers: list[Answer]) -> bool:
    """Whether no score that is left out beats a chosen one by more than a scorer's rounding."""
    for row, _, scores in answers:
        chosen, padding = out[row, : len(scores)].long().unique(), out[row, len(scores) :]
        if (padding != -1).any() or len(chosen) + len(padding) != out.shape[1]:
            return False
        if chosen[0] < 0 or chosen[-1] >= len(scores):
            return False
        slack = TOLERANCE * scores.nan_to_num(neginf=0).abs().max()
        if scores.index_fill(0, chosen, -torch.inf).max() > scores[chosen].min() + slack:
            return False
    return True
