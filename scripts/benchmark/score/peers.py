"""Adapters for the public scoring kernels, as build_peers.py lays them out.

An adapter takes a case's inputs and returns its kernel's call on them, or None. Planning and allocations are done
beforehand, so that a peer is timed at its best.
"""

import ctypes
import functools
import importlib.util
import sys
import types
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..top_k.peers import library_path
from ..workload import list_peers
from .inputs import ScoreInputs, round_up
from .suites import FP8

_DEEPGEMM_SMS = 132  # these two as deepgemm.cu builds it
_DEEPGEMM_MAX_BATCH = 256


class Scoring(NamedTuple):
    """A scoring kernel's call, ready to be launched."""

    launch: Callable[[], Tensor]  # returns the scores
    from_start: bool = True  # whether a window begins at column 0, rather than at its first key among all requests'


Adapter = Callable[[ScoreInputs], Scoring | None]


def deepgemm(inputs: ScoreInputs, out: Tensor | None = None) -> Scoring | None:
    """Run DeepGEMM's Hopper kernels, which write whole tiles of scores. `out` may be those of an earlier call."""
    case = inputs.case
    if (case.dtype, case.dim) != (FP8, 128) or case.heads not in (32, 64) or case.page_size not in (None, 64):
        return None
    if case.by_row:
        return None
    if out is None:
        out = inputs.weights.new_empty(round_up(case.rows, 4), round_up(case.cols, 256))
    if inputs.cache is None or inputs.table is None:
        ends = inputs.starts + inputs.windows
        sizes = case.rows, case.heads, len(inputs.keys), out.stride(0)
        packed = inputs.queries, inputs.keys, inputs.scales, inputs.weights, inputs.starts, ends, out, *sizes
        return Scoring(_returning(out, lambda: _call_deepgemm("packed", *packed)))
    next_n = 1 if case.tokens % 2 else 2  # it takes one or two tokens per request, so servers split longer drafts
    lengths = inputs.windows[next_n - 1 :: next_n].contiguous()
    if len(lengths) > _DEEPGEMM_MAX_BATCH:
        return None
    table = torch.nn.functional.pad(inputs.table, (0, (-inputs.table.shape[1]) % 4))
    table = table.repeat_interleave(case.tokens // next_n, 0)
    schedule = lengths.new_zeros(_DEEPGEMM_SMS + 1, 2)
    _call_deepgemm("plan", lengths, schedule, len(lengths), next_n)
    tensors = inputs.queries, inputs.cache, inputs.weights, lengths, table, schedule, out
    paged = *tensors, len(lengths), next_n, case.heads, len(inputs.cache), table.stride(0), out.stride(0)
    return Scoring(_returning(out, lambda: _call_deepgemm("paged", *paged)))


def cudnn(inputs: ScoreInputs) -> Scoring | None:
    """Run cuDNN's Hopper kernel, spared its fill of the matrix, once for each document of a training case.

    In FP8 DeepGEMM leads.
    """
    case = inputs.case
    if case.group != "train":
        return None
    # Of cuDNN's graph library, which is not fetched, it wants one function.
    sys.modules["cudnn.frost.capture"] = types.SimpleNamespace(is_capturing=lambda stream: False)  # type: ignore[assignment]
    from cudnn.deepseek_sparse_attention.indexer_forward._interface_sm90 import indexer_fwd

    out = inputs.weights.new_empty(case.rows, case.cols)
    offsets = inputs.lengths[:1] - case.tokens
    calls = []
    for document in range(case.requests):
        rows = slice(document * case.tokens, (document + 1) * case.tokens)
        cols = slice(document * case.cols, (document + 1) * case.cols)
        unfilled = out[None, rows]
        unfilled.fill_ = lambda value: None  # type: ignore[assignment, method-assign]
        tensors = inputs.queries[None, rows], inputs.keys[None, cols, None], inputs.weights[None, rows]
        calls.append(functools.partial(indexer_fwd, *tensors, ratio=1, out=unfilled, q_causal_offsets=offsets))
    return Scoring(_returning(out, lambda: [call() for call in calls]))


def find_score_peers() -> dict[str, Adapter]:
    """Return the adapters whose kernels are on the path."""
    found: dict[str, Adapter] = {}
    if importlib.util.find_spec("peer_libs") and library_path("deepgemm").is_file():
        found["deepgemm"] = deepgemm
    if importlib.util.find_spec("cudnn"):
        found["cudnn"] = cudnn
    return found


def describe_score_peers() -> str:
    return list_peers("Scoring peers", ["deepgemm", "cudnn"], find_score_peers())


def _returning(out: Tensor, launch: Callable[[], object]) -> Callable[[], Tensor]:
    return lambda: (launch(), out)[1]


def _call_deepgemm(name: str, *arguments: Tensor | int) -> None:
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    values = [ctypes.c_void_p(each.data_ptr()) if isinstance(each, Tensor) else each for each in arguments]
    if error := getattr(_deepgemm_library(), name)(stream, *values):
        raise RuntimeError(f"DeepGEMM's {name} failed with CUDA error {error}")


@functools.cache
def _deepgemm_library() -> ctypes.CDLL:
    return ctypes.CDLL(str(library_path("deepgemm")))
