"""The ways to get from queries and keys to the top k: `index`, this project's two calls, and the peers' two.

An adapter takes a case's inputs and `out`, and returns its ways to fill it with columns that count from a window's
start. As for `score` and `top_k`, planning and the matrix of scores are ready beforehand.
"""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import dsa_indexer
from dsa_indexer.jit.config import Config
from dsa_indexer.kernels.index.candidate_blocks.config import blocks_configs
from dsa_indexer.ops.calls import IndexCall
from dsa_indexer.ops.index.launch import IndexVariant, fused_config_for, launch_index
from dsa_indexer.ops.index.variants import fused_variants
from dsa_indexer.ops.score.launch import gathering_variant
from dsa_indexer.ops.top_k.launch import top_k_variants

from ..score.inputs import Answer, ScoreInputs
from ..score.peers import find_score_peers
from ..score.workload import TOLERANCE, ScoreWorkload, key_dtype_of, scorers_of
from ..tasks import Task
from ..top_k.peers import Adapter, find_top_k_peers
from ..workload import Launch, Way

IndexAdapter = Callable[[ScoreInputs, Tensor], list[Launch]]

_FP32_SELECTORS = ("gvr2", "sglang", "deepselect")  # without cuDNN's, whose scratch is a multiple of the scores
_CANDIDATE_BLOCKS = 2048
_FLASHINFER_WORKSPACE_BYTES = 2**29  # its default
_MOST_SCORES = 2**32  # of a pack's matrix, which grows with the square of its documents


def ours(inputs: ScoreInputs, out: Tensor) -> list[Launch]:
    """Call `index` in free order, as the peers run."""
    return [functools.partial(dsa_indexer.index, **_arguments(inputs), deterministic=False, out=out)]


def ordered(inputs: ScoreInputs, out: Tensor) -> list[Launch]:
    """Call `index` in the deterministic order, which is the default."""
    return [functools.partial(dsa_indexer.index, **_arguments(inputs), deterministic=True, out=out)]


def allocating(inputs: ScoreInputs, out: Tensor) -> list[Launch]:
    """Call `index` in free order, into a new tensor."""
    return [functools.partial(dsa_indexer.index, **_arguments(inputs), deterministic=False)]


def fused(inputs: ScoreInputs, out: Tensor) -> list[Launch]:
    """Give the fused kernels every row, and let them prune none. The CPU has only the reference."""
    call = IndexCall(**_arguments(inputs), deterministic=False)
    config = fused_config_for(call) if out.is_cuda else None
    if out.is_cuda and config is None:
        return []
    return [functools.partial(launch_index, call, dsa_indexer.TopKResult(out), variant=IndexVariant(fused=config))]


def writes_blocks(inputs: ScoreInputs, out: Tensor) -> list[Launch]:
    """Call `index` as the layer that also picks candidate blocks."""
    blocks = out.new_empty(len(out), _CANDIDATE_BLOCKS)
    return [functools.partial(dsa_indexer.index, **_arguments(inputs), out=out, candidate_out=blocks)]


def reads_blocks(inputs: ScoreInputs, out: Tensor) -> list[Launch]:
    """Call `index` as a layer that chooses among blocks. They are the best for these inputs, so they hold the top k."""
    blocks = out.new_empty(len(out), _CANDIDATE_BLOCKS)
    dsa_indexer.index(**_arguments(inputs), candidate_out=blocks)
    return [functools.partial(dsa_indexer.index, **_arguments(inputs), out=out, candidate_blocks=blocks)]


def two_calls(inputs: ScoreInputs, out: Tensor) -> list[Launch]:
    """Call `score` and then `top_k`, with the whole matrix of scores between them, if there is room for it."""
    if not _has_room(inputs):
        return []
    scores = inputs.empty_scores()
    score = functools.partial(dsa_indexer.score, **inputs.arguments(), out=scores)
    shared = ("seq_lens", "k", "starts", "next_n", "offsets")
    options = {name: value for name, value in _arguments(inputs).items() if name in shared}
    select = functools.partial(dsa_indexer.top_k, scores, **options, deterministic=False, out=out)
    return [_in_turn(score, select)]


def each_request(inputs: ScoreInputs, out: Tensor) -> list[Launch]:
    """Call `index` once for each request, with no more keys or pages than it has. The host must know the lengths."""
    case = inputs.case
    if case.requests == 1 or case.changing:
        return []
    whole = inputs.arguments()
    calls = []
    first_row = 0
    first_key = 0
    lengths = inputs.lengths.tolist()
    for request, tokens in enumerate(inputs.requests.bincount().tolist()):
        length = lengths[request]
        rows = slice(first_row, first_row + tokens)
        own: dict[str, Any] = {"queries": inputs.queries[rows], "weights": inputs.weights[rows], "next_n": tokens}
        own["seq_lens"] = inputs.lengths[request : request + 1]
        stored = {name: whole[name] for name in ("keys", "key_scales") if name in whole}
        if case.page_size and inputs.table is not None:
            own |= stored | {"key_table": inputs.table[request : request + 1, : -(-length // case.page_size)]}
        else:
            own |= {name: tensor[first_key : first_key + length] for name, tensor in stored.items()}
        calls.append(functools.partial(dsa_indexer.index, **own, k=out.shape[1], deterministic=False, out=out[rows]))
        first_row += tokens
        first_key += length
    return [lambda: [call() for call in calls]]


def today(inputs: ScoreInputs, out: Tensor) -> list[Launch]:
    """Score with DeepGEMM, or with cuDNN for training, and then select in each way of each peer's top-k."""
    scoring = next(filter(None, (adapter(inputs) for adapter in find_score_peers().values())), None)
    if scoring is None:
        return []
    scores = scoring.launch()[: len(out)]
    selections = [way for adapter in _selectors() for way in adapter(scores, inputs.windows, out.shape[1], out)]
    return [_in_turn(scoring.launch, select) for select in selections]


def flashinfer(inputs: ScoreInputs, out: Tensor) -> list[Launch]:
    """Call FlashInfer's indexer for Hopper, which takes Qwen's sizes alone, and gives the deterministic order."""
    case = inputs.case
    if not case.unweighted:
        return []
    from flashinfer.dsa_indexer import dsa_indexer_det_topk

    select = functools.partial(dsa_indexer_det_topk, top_k=case.k, indices=out, return_scores=False, backend="sm90")
    if inputs.is_paged:
        by_request = (inputs.queries.unflatten(0, (-1, case.tokens)), inputs.arguments()["keys"].contiguous())
        pages = {"block_table": inputs.table, "context_lens": inputs.windows.view(-1, case.tokens)}
        return [functools.partial(select, *by_request, None, None, None, **pages)]
    counts = (inputs.requests.bincount(), inputs.lengths)
    bounds = [torch.nn.functional.pad(each.cumsum(0, dtype=torch.int32), (1, 0)) for each in counts]
    sizes = {"max_seqlen_k": case.cols, "workspace_buffer": out.new_empty(_FLASHINFER_WORKSPACE_BYTES // 4)}
    return [functools.partial(select, inputs.queries, inputs.keys, None, *bounds, **sizes)]


INDEX_KERNELS: dict[str, IndexAdapter] = {
    "ours": ours,
    "ordered": ordered,
    "allocating": allocating,
    "two_calls": two_calls,
    "each_request": each_request,
    "fused": fused,
    "writes_blocks": writes_blocks,
    "reads_blocks": reads_blocks,
}


def find_index_peers() -> dict[str, IndexAdapter]:
    """Return `today`, if a scorer and a top-k of the peers are on the path, and FlashInfer if it is installed."""
    found: dict[str, IndexAdapter] = {"today": today} if find_score_peers() and _selectors() else {}
    return found | {"flashinfer": flashinfer} if importlib.util.find_spec("flashinfer") else found


def _has_room(inputs: ScoreInputs) -> bool:
    return inputs.is_paged or inputs.case.rows * len(inputs.keys) <= _MOST_SCORES


def _selectors() -> list[Adapter]:
    return [adapter for name, adapter in find_top_k_peers(None).items() if name in _FP32_SELECTORS]


def _arguments(inputs: ScoreInputs) -> dict[str, Any]:
    """Return the inputs as `index` takes them. Offsets make a packed row's columns count from its window's start."""
    arguments = inputs.arguments() | {"k": inputs.case.k}
    if not inputs.is_paged:
        arguments["offsets"] = -inputs.starts
    return arguments


def _in_turn(first: Launch, second: Launch) -> Launch:
    return lambda: (first(), second())


class IndexWorkload(ScoreWorkload):
    """The layers of `score`, which all use the same buffers for their scores and their indices."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._out = torch.empty(task.case.rows, task.case.k, dtype=torch.int32, device=task.device)
        self.moved_bytes = self.read_bytes + self._out.nbytes
        if "two_calls" in task.kernels and _has_room(self.layers[0]):
            room = self.layers[0].empty_scores().flatten()
            self.layers = [layer._replace(room=room) for layer in self.layers]

    def ways(self, kernel: str, inputs: ScoreInputs) -> list[Way]:
        adapter = INDEX_KERNELS.get(kernel) or find_index_peers()[kernel]
        out = self._out[: inputs.case.rows]

        def output(returned: Any) -> Tensor:
            return returned.indices if kernel == "allocating" else out

        def error(indices: Tensor) -> float:
            return 0 if _holds_the_best(indices, self.answers(inputs)) else 1

        return [Way(launch, output, error) for launch in adapter(inputs, out)]


def _holds_the_best(indices: Tensor, answers: list[Answer]) -> bool:
    """Whether no score that is left out beats a chosen one by more than a scorer's rounding."""
    for row, _, scores in answers:
        chosen = indices[row, : len(scores)].long().unique()
        padding = indices[row, len(scores) :]
        if (padding != -1).any() or len(chosen) + len(padding) != indices.shape[1]:
            return False
        if chosen[0] < 0 or chosen[-1] >= len(scores):
            return False
        slack = TOLERANCE * scores.nan_to_num(neginf=0).abs().max()
        if scores.index_fill(0, chosen, -torch.inf).max() > scores[chosen].min() + slack:
            return False
    return True


def index_configs(task: Task, arch: str) -> list[Config]:
    """List every binary that `index` can need for a task's model."""
    scorers = scorers_of(task.case, arch)
    configs: list[Config] = [
        *scorers,
        *top_k_variants("float32", task.case.k, arch),
        *fused_variants(scorers, task.case.k),
    ]
    if "reads_blocks" not in task.kernels and "writes_blocks" not in task.kernels:
        return configs
    gathering = gathering_variant(key_dtype_of(task.case), task.case.dim, task.case.heads, scorers[0].layout, arch)
    return [*configs, gathering, *top_k_variants("float32", _CANDIDATE_BLOCKS, arch), *blocks_configs(arch, scorers)]
