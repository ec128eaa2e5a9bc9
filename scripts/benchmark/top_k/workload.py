"""How this project's `top_k` and torch's are called, and how any kernel's indices are checked."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import dsa_indexer
from dsa_indexer.jit.config import Config
from dsa_indexer.ops.calls import TopKCall
from dsa_indexer.ops.top_k.launch import top_k_variants
from dsa_indexer.ops.top_k.reference import find_top_k_fault, top_k_reference

from .. import clocks
from ..tasks import Task
from ..workload import INPUT_BYTES, Launch, Way, Workload, changing_shapes
from .inputs import make_lengths, make_scores
from .peers import Adapter, find_top_k_peers

_PAGE_SIZE = 64


def ours(scores: Tensor, lengths: Tensor, k: int, out: Tensor) -> list[Launch]:
    """Select in free order, as the peers do."""
    return [functools.partial(dsa_indexer.top_k, scores, lengths, k, deterministic=False, out=out)]


def ordered(scores: Tensor, lengths: Tensor, k: int, out: Tensor) -> list[Launch]:
    """Select in the deterministic order, which is the default."""
    return [functools.partial(dsa_indexer.top_k, scores, lengths, k, deterministic=True, out=out)]


def allocating(scores: Tensor, lengths: Tensor, k: int, out: Tensor) -> list[Launch]:
    """Select in free order, into a new tensor."""
    return [functools.partial(dsa_indexer.top_k, scores, lengths, k, deterministic=False)]


def paged(scores: Tensor, lengths: Tensor, k: int, out: Tensor) -> list[Launch]:
    """Select through a table for each row. It maps every page to itself, so the answer is checked like any other."""
    rows, cols = scores.shape
    table = torch.arange(cols // _PAGE_SIZE + 1, dtype=torch.int32, device=scores.device).repeat(rows, 1)
    paging: dict[str, Any] = {"page_table": table, "page_size": _PAGE_SIZE}
    return [functools.partial(dsa_indexer.top_k, scores, lengths, k, deterministic=False, out=out, **paging)]


def torch_topk(scores: Tensor, lengths: Tensor, k: int, out: Tensor) -> list[Launch]:
    """Give a lower bound for `torch.topk`: it ignores the lengths, so its answer goes unchecked."""
    return [lambda: scores.topk(k, sorted=False)]


TOP_K_KERNELS: dict[str, Adapter] = {
    "ours": ours,
    "ordered": ordered,
    "allocating": allocating,
    "paged": paged,
    "torch": torch_topk,
}


class TopKWorkload(Workload):
    """A layer is a matrix of scores. All have the same lengths, and are selected into the same buffer."""

    def __init__(self, task: Task) -> None:
        case = task.case
        self._adapters = TOP_K_KERNELS | find_top_k_peers(task.peers_file)
        self._k = case.k
        self._answers: dict[Tensor, dsa_indexer.TopKResult] = {}

        torch.manual_seed(0)
        self._lengths = make_lengths(case, task.device)
        self._out = self._lengths.new_empty(case.rows, case.k)
        first = make_scores(case, task.device)
        more = min(clocks.GRAPH_LAUNCHES - 1, INPUT_BYTES // first.nbytes)
        self.layers = [first, *(make_scores(case, task.device) for _ in range(more))]
        self.passes = clocks.GRAPH_LAUNCHES // len(self.layers)

        # A row of at most k scores is listed without reading them.
        live_scores = int(self._lengths[self._lengths > case.k].sum())
        self.moved_bytes = live_scores * first.itemsize + self._out.nbytes

    def ways(self, kernel: str, inputs: Tensor) -> list[Way]:
        lengths = self._lengths[: len(inputs)]
        out = self._out[: len(inputs)]

        def output(returned: Any) -> Tensor:
            return returned.indices if kernel in ("allocating", "torch") else out

        def error(indices: Tensor) -> float:
            return 0 if kernel == "torch" or self._is_right(inputs, lengths, indices) else 1

        return [Way(launch, output, error) for launch in self._adapters[kernel](inputs, lengths, self._k, out)]

    def changing_inputs(self) -> Iterator[Tensor]:
        scores = self.layers[0]
        return (scores[:rows, :cols] for rows, cols in changing_shapes(*scores.shape))

    def _is_right(self, scores: Tensor, lengths: Tensor, indices: Tensor) -> bool:
        """Whether they are the top k, in any order and with any choice among ties."""
        call = TopKCall(scores, lengths, self._k, deterministic=False)
        if scores not in self._answers:
            self._answers[scores] = top_k_reference(call)
        return find_top_k_fault(call, dsa_indexer.TopKResult(indices), self._answers[scores]) is None


def top_k_configs(task: Task, arch: str) -> tuple[Config, ...]:
    """List the binaries among which the plan chooses for a task."""
    return top_k_variants(task.case.dtype, task.case.k, arch)
