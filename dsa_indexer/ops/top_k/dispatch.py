"""Sends a validated call to the kernel or the reference: directly, or through the custom op `dsa_indexer::top_k`."""

from typing import Any

import torch
from torch import Tensor

from dsa_indexer.ops.dispatch import fixes_order, is_watched, recorders, vmap_by_looping
from dsa_indexer.ops.results import TopKResult, new_result, require_aligned
from dsa_indexer.ops.top_k import launch, reference
from dsa_indexer.ops.top_k.call import Call


def run(call: Call, result: TopKResult, workspace: Tensor | None = None) -> None:
    """Fill the buffers of `result`, in sight of whatever watches torch's operations."""
    if is_watched(call.scores, call.seq_lens, call.starts, call.offsets, call.page_table, *result, workspace):
        torch.ops.dsa_indexer.top_k.into(*call, *result, workspace)
    else:
        run_now(call, result, workspace)


def run_functional(call: Call, values: bool, counts: bool) -> TopKResult:
    """Return new tensors from the op, since not every watcher can follow one that fills buffers.

    A selective checkpoint that saved such an op would skip it in the second run, and leave the buffers unwritten.
    """
    scores = call.scores if values else call.scores.detach()
    indices, *others = torch.ops.dsa_indexer.top_k.functional(scores, *call[1:], values, counts)
    return TopKResult(indices, others[0] if values else None, others[-1] if counts else None)


def run_now(call: Call, result: TopKResult, workspace: Tensor | None = None) -> None:
    """Fill the buffers of `result` behind torch's back. `call.deterministic` is taken as it is."""
    if workspace is not None:
        require_aligned(workspace)
    for recorder in recorders[-1:]:  # a copy, since another thread may just be leaving its block
        recorder.record(call, result)
    scores = call.scores
    if scores.is_cuda:
        launch.launch(call, result, workspace=workspace)
    elif scores.is_cpu:
        for buffer, answer in zip(result, reference.top_k(call._replace(scores=scores.detach())), strict=True):
            if buffer is not None and answer is not None:
                buffer.copy_(answer)
    elif not scores.is_meta:
        raise ValueError(f"scores must be on a CUDA device or the CPU, got {scores.device}")


_INPUTS = (
    "Tensor scores, Tensor? seq_lens, SymInt k, Tensor? starts, SymInt next_n, SymInt compress_ratio, "
    "bool? deterministic, str ties, Tensor? offsets, Tensor? page_table, SymInt? page_size"
)
_BUFFERS = "Tensor(a!) indices, Tensor(b!)? values, Tensor(c!)? counts"


def _unwritten(call: Call, values: bool, counts: bool) -> TopKResult:
    return new_result(call.scores, (call.scores.shape[0], call.k), call.scores.dtype, values, counts)


def _resolved(inputs: tuple[Any, ...]) -> Call:
    call = Call(*inputs)
    return call._replace(deterministic=fixes_order(call.deterministic))


@torch.library.custom_op(
    "dsa_indexer::top_k",
    mutates_args=TopKResult._fields,
    schema=f"({_INPUTS.replace('bool?', 'bool')}, {_BUFFERS}) -> ()",
)
def _default(*arguments: Any) -> None:
    """The schema of version 0.1.0, which programs exported with it call."""
    run_now(_resolved(arguments[:-3]), TopKResult(*arguments[-3:]))


@torch.library.custom_op(
    "dsa_indexer::top_k.into",
    mutates_args=(*TopKResult._fields, "workspace"),
    schema=f"({_INPUTS}, {_BUFFERS}, Tensor(d!)? workspace) -> ()",
)
def _into(*arguments: Any) -> None:
    run_now(_resolved(arguments[:-4]), TopKResult(*arguments[-4:-1]), arguments[-1])


@torch.library.custom_op(
    "dsa_indexer::top_k.functional", mutates_args=(), schema=f"({_INPUTS}, bool values, bool counts) -> Tensor[]"
)
def _functional(*arguments: Any) -> list[Tensor]:
    call = _resolved(arguments[:-2])
    result = _unwritten(call, *arguments[-2:])
    run_now(call, result)
    return [output for output in result if output is not None]


@_functional.register_fake
def _(*arguments: Any) -> list[Tensor]:
    return [output for output in _unwritten(Call(*arguments[:-2]), *arguments[-2:]) if output is not None]


_functional.register_vmap(vmap_by_looping(_functional))
_default.register_fake(lambda *arguments: None)  # an op that only fills buffers has no shape to infer
_into.register_fake(lambda *arguments: None)
