"""Adapters for the public scoring kernels, as build_peers.py lays them out.

An adapter takes a case's inputs and returns its kernel's way to score them, or None. Planning and allocations are done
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

from ..peers import library_path
from .inputs import Inputs, round_up
from .suites import FP8

_DEEPGEMM_SMS = 132  # these two as deepgemm.cu builds it
_DEEPGEMM_MAX_BATCH = 256


class Way(NamedTuple):
    launch: Callable[[], Tensor]  # returns the scores
    from_start: bool = True  # whether a window begins at column 0, rather than at its first key among all requests'


Adapter = Callable[[Inputs], Way | None]


def deepgemm(inputs: Inputs, out: Tensor | None = None) -> Way | None:
    """DeepGEMM's Hopper kernels, which write whole tiles of rows and columns. `out` may be an earlier way's scores."""
    case = inputs.case
    if (case.dtype, case.dim) != (FP8, 128) or case.heads not in (32, 64) or case.page_size not in (None, 64):
        return None
    if out is None:
        out = inputs.weights.new_empty(round_up(case.rows, 4), round_up(case.cols, 256))
    if inputs.cache is None or inputs.table is None:
        ends, sizes = inputs.starts + inputs.windows, (case.rows, case.heads, len(inputs.keys), out.stride(0))
        packed = inputs.queries, inputs.keys, inputs.scales, inputs.weights, inputs.starts, ends, out, *sizes
        return Way(_returning(out, lambda: _call_deepgemm("packed", *packed)))
    next_n = 2 - case.tokens % 2  # it takes one or two tokens per request, so servers split longer drafts
    lengths = inputs.windows[next_n - 1 :: next_n].contiguous()
    if len(lengths) > _DEEPGEMM_MAX_BATCH:
        return None
    table = torch.nn.functional.pad(inputs.table, (0, -inputs.table.shape[1] % 4))
    table, schedule = table.repeat_interleave(case.tokens // next_n, 0), lengths.new_zeros(_DEEPGEMM_SMS + 1, 2)
    _call_deepgemm("plan", lengths, schedule, len(lengths), next_n)
    tensors = inputs.queries, inputs.cache, inputs.weights, lengths, table, schedule, out
    paged = *tensors, len(lengths), next_n, case.heads, len(inputs.cache), table.stride(0), out.stride(0)
    return Way(_returning(out, lambda: _call_deepgemm("paged", *paged)))


def cudnn(inputs: Inputs) -> Way | None:
    """cuDNN's Hopper kernel, spared its fill of the matrix. It is taken for training alone: DeepGEMM leads in FP8."""
    case = inputs.case
    if case.group != "train":
        return None
    # Of cuDNN's graph library, which is not fetched, it wants one function.
    sys.modules["cudnn.frost.capture"] = types.SimpleNamespace(is_capturing=lambda stream: False)  # type: ignore[assignment]
    from cudnn.deepseek_sparse_attention.indexer_forward._interface_sm90 import indexer_fwd

    out = inputs.weights.new_empty(case.rows, case.cols)
    unfilled = out[None]
    unfilled.fill_ = lambda value: None  # type: ignore[assignment, method-assign]
    tensors = inputs.queries[None], inputs.keys[None, : case.cols, None], inputs.weights[None]
    offsets = inputs.lengths - case.rows
    return Way(_returning(out, lambda: indexer_fwd(*tensors, ratio=1, out=unfilled, q_causal_offsets=offsets)))


def find_peers() -> dict[str, Adapter]:
    """Those that are on the path."""
    found: dict[str, Adapter] = {}
    if importlib.util.find_spec("peer_libs") and library_path("deepgemm").is_file():
        found["deepgemm"] = deepgemm
    if importlib.util.find_spec("cudnn"):
        found["cudnn"] = cudnn
    return found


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
