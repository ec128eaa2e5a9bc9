"""Sends a validated call to the kernel or the reference: directly, or as a custom op that torch.compile can trace."""

from typing import Any

import torch
from torch.compiler import is_compiling

from dsa_indexer import launch, reference
from dsa_indexer.call import Call, TopKResult
from dsa_indexer.capture import recorder


def run(call: Call, result: TopKResult) -> None:
    """Fill the buffers of `result`."""
    if is_compiling() or type(call.scores) is not torch.Tensor:
        torch.ops.dsa_indexer.top_k(*call, *result)
    else:  # the dispatcher alone would cost more host time than the rest of the call
        _run_now(call, result)


def _run_now(call: Call, result: TopKResult) -> None:
    if recorder.active:
        recorder.record(call, result)
    scores = call.scores
    if scores.is_cuda:
        launch.launch(call, result)
    elif scores.is_cpu:
        for buffer, answer in zip(result, reference.top_k(call._replace(scores=scores.detach())), strict=True):
            if buffer is not None and answer is not None:
                buffer.copy_(answer)
    elif not scores.is_meta:
        raise ValueError(f"scores must be on a CUDA device or the CPU, got {scores.device}")


@torch.library.custom_op(
    "dsa_indexer::top_k",
    mutates_args=("indices", "values", "counts"),
    schema="(Tensor scores, Tensor? seq_lens, SymInt k, Tensor? starts, SymInt next_n, SymInt compress_ratio, "
    "bool deterministic, str ties, Tensor? offsets, Tensor? page_table, SymInt? page_size, "
    "Tensor(a!) indices, Tensor(b!)? values, Tensor(c!)? counts) -> ()",
)
def _top_k_op(*arguments: Any) -> None:
    _run_now(Call(*arguments[:-3]), TopKResult(*arguments[-3:]))


@_top_k_op.register_fake
def _(*arguments: Any) -> None:
    """The op only fills buffers, so there is no shape to infer."""
