"""Sends a validated call to the kernel or the reference: directly, or through the custom op `dsa_indexer::score`."""

from typing import Any

import torch
from torch import Tensor

from dsa_indexer.ops.checks import validate_buffer
from dsa_indexer.ops.dispatch import recorders, vmap_by_looping
from dsa_indexer.ops.indexer import launch, reference
from dsa_indexer.ops.indexer.call import Call, shape_of
from dsa_indexer.ops.indexer.validation import require_aligned, validate


def run_now(call: Call, out: Tensor, masks: bool = False) -> Tensor:
    """Write the windows of `out` behind torch's back, and if it `masks`, -inf around them."""
    require_aligned(call.keys)
    for recorder in recorders[-1:]:  # a copy, since another thread may just be leaving its block
        recorder.record(call, (None if masks else out,))
    if out.is_cuda:
        launch.launch(call, out, masks)
    elif out.is_cpu:
        reference.write_windows(call, out.fill_(-torch.inf) if masks else out)
    elif not out.is_meta:
        raise ValueError(f"queries must be on a CUDA device or the CPU, got {out.device}")
    return out


_INPUTS = (
    "Tensor queries, Tensor keys, Tensor? weights, Tensor? seq_lens, Tensor? key_scales, Tensor? key_table, "
    "Tensor? starts, SymInt next_n, SymInt compress_ratio, Tensor? requests, str? relative"
)


@torch.library.custom_op("dsa_indexer::score", mutates_args=(), schema=f"({_INPUTS}) -> Tensor")
def _functional(*arguments: Any) -> Tensor:
    """Both ops validate again: an exported program checks its inputs' shapes, but not their strides."""
    call = Call(*arguments)
    return run_now(call, _unwritten(call, validate(call)), masks=True)


@torch.library.custom_op("dsa_indexer::score.into", mutates_args=("out",), schema=f"({_INPUTS}, Tensor(a!) out) -> ()")
def _into(*arguments: Any) -> None:
    call, out = Call(*arguments[:-1]), arguments[-1]
    validate_buffer("out", out, validate(call), torch.float32, call.queries)
    run_now(call, out)


def _unwritten(call: Call, shape: tuple[int, int]) -> Tensor:
    return call.queries.new_empty(shape, dtype=torch.float32)


@_functional.register_fake
def _(*arguments: Any) -> Tensor:
    call = Call(*arguments)
    return _unwritten(call, shape_of(call))


@_functional.register_vmap
def _(*arguments: Any) -> tuple[Tensor, int]:
    (scores,), (dim,) = vmap_by_looping(lambda *member: [_functional(*member)])(*arguments)
    return scores, dim


_into.register_fake(lambda *arguments: None)  # an op that only fills a buffer has no shape to infer
