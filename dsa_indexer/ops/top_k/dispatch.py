"""Sends a validated call to the kernel or the reference: directly, or through the custom op `dsa_indexer::top_k`."""

from typing import Any

import torch
from torch import Tensor

from dsa_indexer.ops.dispatch import is_watched, recorders
from dsa_indexer.ops.results import AnyResult, TopKOutputs, TopKResult, require_aligned
from dsa_indexer.ops.selection_ops import BUFFERS, OPTIONS, as_result, define_ops, resolved
from dsa_indexer.ops.top_k import launch, reference
from dsa_indexer.ops.top_k.call import Call
from dsa_indexer.ops.top_k.validation import validate


def run(call: Call, result: AnyResult, workspace: Tensor | None = None) -> None:
    """Fill the buffers of `result`, in sight of whatever watches torch's operations."""
    inputs = call.scores, call.seq_lens, call.starts, call.offsets, call.page_table, call.requests
    if is_watched(*inputs, *result, workspace):
        torch.ops.dsa_indexer.top_k.into(*call, *TopKOutputs(*result), workspace)
    else:
        run_now(call, result, workspace)


def run_functional(call: Call, values: bool, counts: bool) -> TopKResult:
    """Return new tensors from the op."""
    scores = call.scores if values else call.scores.detach()
    return as_result(torch.ops.dsa_indexer.top_k.functional(scores, *call[1:], values, counts), values, counts)


def run_now(call: Call, result: AnyResult, workspace: Tensor | None = None) -> None:
    """Fill the buffers of `result` behind torch's back. `call.deterministic` is taken as it is."""
    if workspace is not None:
        require_aligned(workspace)
    for recorder in recorders[-1:]:  # a copy, since another thread may just be leaving its block
        recorder.record(call, TopKOutputs(*result))
    scores = call.scores
    if scores.is_cuda:
        launch.launch(call, result, workspace=workspace)
    elif scores.is_cpu:
        reference.fill(call._replace(scores=scores.detach()), result)
    elif not scores.is_meta:
        raise ValueError(f"scores must be on a CUDA device or the CPU, got {scores.device}")


_RELEASED_INPUTS = (
    "Tensor scores, Tensor? seq_lens, SymInt k, Tensor? starts, SymInt next_n, SymInt compress_ratio, "
    "bool? deterministic, str ties, Tensor? offsets, Tensor? page_table, SymInt? page_size"
)
_INPUTS = f"{_RELEASED_INPUTS}, {OPTIONS}"


def _validated_slots(call: Call) -> tuple[tuple[int, int], torch.dtype]:
    return (validate(call), call.k), call.scores.dtype


@torch.library.custom_op(
    "dsa_indexer::top_k",
    mutates_args=TopKResult._fields,
    schema=f"({_RELEASED_INPUTS.replace('bool?', 'bool')}, {BUFFERS}) -> ()",
)
def _default(*arguments: Any) -> None:
    """The schema of version 0.1.0, which programs exported with it call."""
    run_now(resolved(Call(*arguments[:-3])), TopKResult(*arguments[-3:]))


_default.register_fake(lambda *arguments: None)
define_ops("dsa_indexer::top_k.functional", "dsa_indexer::top_k.into", _INPUTS, Call, _validated_slots, run_now)
