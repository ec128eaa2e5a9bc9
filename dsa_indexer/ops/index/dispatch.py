"""Sends a validated call to the work: directly, or through the custom op `dsa_indexer::index`."""

import torch
from torch import Tensor

from dsa_indexer.ops.dispatch import recorders
from dsa_indexer.ops.index import chunks
from dsa_indexer.ops.index.call import Call
from dsa_indexer.ops.index.validation import validate
from dsa_indexer.ops.indexer import validation as scoring
from dsa_indexer.ops.results import AnyResult, TopKOutputs, require_aligned
from dsa_indexer.ops.selection_ops import OPTIONS, define_ops


def run_now(call: Call, result: AnyResult, workspace: Tensor | None = None) -> None:
    """Fill the buffers of `result` behind torch's back. `call.deterministic` is taken as it is."""
    scoring.require_aligned(call.keys)
    if workspace is not None:
        require_aligned(workspace)
    for recorder in recorders[-1:]:  # a copy, since another thread may just be leaving its block
        recorder.record(call, TopKOutputs(*result))
    queries = call.queries
    if queries.is_cuda or queries.is_cpu:
        chunks.run(call, result, workspace)
    elif not queries.is_meta:
        raise ValueError(f"queries must be on a CUDA device or the CPU, got {queries.device}")


def _validated_slots(call: Call) -> tuple[tuple[int, int], torch.dtype]:
    return (validate(call)[0], call.k), torch.float32


_INPUTS = (
    "Tensor queries, Tensor keys, Tensor? weights, Tensor? seq_lens, SymInt k, Tensor? key_scales, Tensor? key_table, "
    "Tensor? starts, SymInt next_n, SymInt compress_ratio, bool? deterministic, str ties, Tensor? offsets, "
    f"Tensor? page_table, SymInt? page_size, {OPTIONS}"
)
define_ops("dsa_indexer::index", "dsa_indexer::index.into", _INPUTS, Call, _validated_slots, run_now)
