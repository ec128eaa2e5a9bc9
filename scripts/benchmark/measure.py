"""Times one kernel on one case, in a worker process. A wrong answer is never given a time."""

import functools
import sys
import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_indexer import TopKResult, top_k
from dsa_indexer.ops.calls import TopKCall
from dsa_indexer.ops.top_k.reference import find_top_k_fault, top_k_reference

from . import clocks
from .inputs import make_lengths, make_scores
from .kernels import all_kernels
from .results import NO_KERNEL, Time
from .suites import Case, Task

_INPUT_BYTES = 2**28  # a graph's inputs exceed L2 when they are large, as they do behind a scoring kernel


class _Inputs(NamedTuple):
    scores: list[Tensor]
    lengths: Tensor
    first_answer: TopKResult
    last_answer: TopKResult


def prepare(tasks: list[Task]) -> None:
    """Launch each kernel once, so that the workers compile side by side before anything is timed."""
    warnings.simplefilter("ignore")  # the peers' compile warnings would bury the table
    for task in tasks:
        _launch_once(task)
        release()


def _launch_once(task: Task) -> None:
    scores, lengths = make_scores(task.case, task.device), make_lengths(task.case, task.device)
    out = lengths.new_empty(task.case.rows, task.case.k)
    for name in task.kernels:
        try:
            for launch in all_kernels(task.peers_file)[name](scores, lengths, task.case.k, out):
                launch()
        except Exception:  # `measure` meets it again, and reports it
            continue
    clocks.wait()


def measure(task: Task, name: str) -> Time:
    """The best of the kernel's ways to run the case, or a word for why there is none."""
    inputs = _inputs(task.case, task.device)
    try:
        return _best_time(task, name, inputs)
    except Exception as error:
        clocks.wait()  # raises if the CUDA context has died, and the worker is then replaced
        print(f"{name} on {task.case.name}: {error!r:.300}", file=sys.stderr)
        return "ERROR"


def count_bytes(task: Task, with_scratch: bool) -> tuple[int, int]:
    """The bytes that any kernel must move, and the scratch bytes that ours takes."""
    (scores, *_), lengths, *_ = _inputs(task.case, task.device)
    k = task.case.k
    moved = int(lengths[lengths > k].sum()) * scores.itemsize + 4 * len(scores) * k
    scratch = _scratch_bytes(scores, lengths, k) if scores.is_cuda and with_scratch else 0
    return moved, scratch


def release() -> None:
    """Leave the GPU's memory to the other workers."""
    _inputs.cache_clear()
    torch.cuda.empty_cache()


def _best_time(task: Task, name: str, inputs: _Inputs) -> Time:
    adapter, lengths, k = all_kernels(task.peers_file)[name], inputs.lengths, task.case.k
    out = torch.empty_like(inputs.first_answer.indices)

    def is_right(scores: Tensor, answer: TopKResult) -> bool:
        return name == "torch" or find_top_k_fault(TopKCall(scores, lengths, k), TopKResult(out), answer) is None

    times, verdict = [], NO_KERNEL
    for launches in zip(*(adapter(scores, lengths, k, out) for scores in inputs.scores), strict=True):
        out.fill_(-7)
        launches[0]()
        if is_right(inputs.scores[0], inputs.first_answer):
            out.fill_(-7)
            time = clocks.CLOCKS[task.clock](list(launches))
            if is_right(inputs.scores[-1], inputs.last_answer):
                times.append(time)
                continue
        verdict = "WRONG"
    return min(times, default=verdict)


@functools.lru_cache(maxsize=1)
def _inputs(case: Case, device: str) -> _Inputs:
    torch.manual_seed(0)
    lengths, scores = make_lengths(case, device), [make_scores(case, device)]
    scores += [make_scores(case, device) for _ in range(min(15, _INPUT_BYTES // scores[0].nbytes))]
    first, last = (top_k_reference(TopKCall(each, lengths, case.k)) for each in (scores[0], scores[-1]))
    return _Inputs(scores, lengths, first, last)


def _scratch_bytes(scores: Tensor, lengths: Tensor, k: int) -> int:
    out = lengths.new_empty(len(scores), k)
    return clocks.peak_bytes(lambda: top_k(scores, lengths, k, out=out))
