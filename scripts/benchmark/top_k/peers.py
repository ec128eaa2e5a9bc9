"""Adapters for the public top-k kernels, as build_peers.py lays them out.

An adapter takes (scores, lengths, k, out) and returns the ways in which its kernel can run that call, or none. Each way
writes indices into `out`, with its planning and allocations done beforehand, so that a peer is timed at its best.
"""

import functools
import importlib.resources
import importlib.util
import runpy
from collections.abc import Callable
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..workload import Launch, list_peers

Adapter = Callable[[Tensor, Tensor, int, Tensor], list[Launch]]


def cudnn(scores: Tensor, lengths: Tensor, k: int, out: Tensor) -> list[Launch]:
    """Run cuDNN's top-k, which compiles for each shape."""
    from cudnn.deepseek_sparse_attention.indexer_top_k.indexer_top_k_decode_varlen import (
        buffer_numbers,
        compile_topk_kernel,
        launch_topk_kernel,
    )

    rows, cols = scores.shape
    scratch = _scratch((rows, buffer_numbers(scores.dtype), cols), torch.int32)
    compiled = compile_topk_kernel(scores.dtype, rows, cols, k, 1, return_val=False)
    return [lambda: launch_topk_kernel(compiled, scores, lengths, out, None, scratch, 1)]


def gvr2(scores: Tensor, lengths: Tensor, k: int, out: Tensor) -> list[Launch]:
    """Run GVR V2. Its makers tune and support it on Blackwell only."""
    import gvr2_topk_host

    if scores.dtype != torch.float32 or not _aligned(scores, 16):
        return []
    options = {
        "top_k": k,
        "max_seq_len": scores.shape[1],
        "workspace": _scratch((gvr2_topk_host.workspace_bytes(),), torch.uint8),
    }
    decode = functools.partial(gvr2_topk_host.run_varlen, scores, None, lengths, out, **options)
    prefill = functools.partial(decode, row_starts=torch.zeros_like(lengths))
    return [decode] if len(scores) < 512 else [decode, prefill]


def sglang(scores: Tensor, lengths: Tensor, k: int, out: Tensor) -> list[Launch]:
    """Run SGLang's top-k v2, or its bf16 kernel for short rows."""
    rows, cols = scores.shape
    if scores.dtype == torch.bfloat16 and cols <= 16384:
        one_page = lengths.new_zeros(rows, 1)
        return [lambda: load_library("sglang_bf16_small").transform(scores, lengths, one_page, out, 16384)]
    if scores.dtype != torch.float32 or not _aligned(scores, 16):
        return []
    v2 = load_library("sglang_v2")
    plan = lengths.new_zeros(rows + 1, 2)
    zeros = torch.zeros_like(lengths)
    v2.plan(lengths, plan, -1)
    return [
        lambda: v2.transform_paged(scores, lengths, None, out, 64, plan, None),
        lambda: v2.transform_ragged(scores, lengths, None, zeros, out),
    ]


def deepselect(scores: Tensor, lengths: Tensor, k: int, out: Tensor) -> list[Launch]:
    """Run TokenSpeed's port of DeepSeek's DeepSelect."""
    import tokenspeed_select

    if scores.dtype != torch.float32 or not _aligned(scores, 256):
        return []
    capacity = tokenspeed_select.capacity_for(k)
    sms = torch.cuda.get_device_properties(scores.device).multi_processor_count
    options = {
        "capacity": capacity,
        "cluster_size": tokenspeed_select.choose_cluster_size(*scores.shape, capacity, sms),
    }
    values = scores.new_empty(out.shape)
    return [lambda: tokenspeed_select.deepselect_topk(scores, lengths, k, indices=out, values=values, **options)]


def deepselect16(scores: Tensor, lengths: Tensor, k: int, out: Tensor) -> list[Launch]:
    """Run SGLang's build of DeepSelect, for bf16."""
    if scores.dtype != torch.bfloat16 or not _aligned(scores, 128):
        return []
    rows, cols = scores.shape
    builds = ["k512" if k <= 512 else "k4096"]
    if k <= 1024 and cols > 16384 and rows <= 66:  # where every row gets a cluster on an H100
        builds.append("cluster8" if rows <= 15 else "cluster2")
    arguments = scores, None, out, None, lengths, None, None, 0, k, scores.nbytes, -1, 0.0, False
    return [functools.partial(load_library(f"deep_select_{build}").topk, *arguments) for build in builds]


def library_path(name: str) -> Traversable:
    return importlib.resources.files("peer_libs") / f"{name}.so"


@functools.cache
def load_library(name: str) -> Any:
    import tvm_ffi

    return tvm_ffi.load_module(str(library_path(name)))


def _aligned(scores: Tensor, size: int) -> bool:
    """Whether every row starts on a multiple of so many bytes."""
    row_bytes = scores.stride(0) * scores.itemsize
    return scores.data_ptr() % size == 0 and row_bytes % size == 0


@functools.lru_cache(maxsize=1)
def _scratch(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Return one buffer for all the inputs of a case, as a real caller would have."""
    return torch.zeros(shape, dtype=dtype, device="cuda")


# Each adapter, and the module that it needs.
_MODULES: dict[Adapter, str] = {
    cudnn: "cudnn",
    gvr2: "gvr2_topk_host",
    sglang: "peer_libs",
    deepselect: "tokenspeed_select",
    deepselect16: "peer_libs",
}


@functools.cache
def find_top_k_peers(peers_file: Path | None) -> dict[str, Adapter]:
    """Return the `PEERS` of the file, or else those above that are on the path."""
    if peers_file is None:
        return {adapter.__name__: adapter for adapter, module in _MODULES.items() if importlib.util.find_spec(module)}
    peers = runpy.run_path(str(peers_file)).get("PEERS")
    if not isinstance(peers, dict):
        raise ValueError(f"{peers_file} must define PEERS, a dict from names to adapters")
    return peers


def describe_top_k_peers(peers_file: Path | None) -> str:
    found = find_top_k_peers(peers_file)
    if peers_file is not None:
        return f"Peers: {', '.join(found)}, through adapters from a file."
    return list_peers("Peers", [adapter.__name__ for adapter in _MODULES], found)
