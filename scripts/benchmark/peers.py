"""Adapters for the public top-k kernels, from their PyPI packages.

An adapter takes (scores, lengths, k, out) and returns the ways in which its kernel can run that call, or none. Each way
writes indices into `out`, with its planning and allocations done beforehand, so that a peer is timed at its best.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

Launchers = list[Callable[[], object]]
Adapter = Callable[[Tensor, Tensor, int, Tensor], Launchers]


def cudnn(scores: Tensor, lengths: Tensor, k: int, out: Tensor) -> Launchers:
    from cudnn.deepseek_sparse_attention.indexer_top_k import indexer_top_k_decode_varlen as kernel

    rows, cols = scores.shape
    scratch = _scratch((rows, kernel.buffer_numbers(scores.dtype), cols), torch.int32)
    compiled = kernel.compile_topk_kernel(scores.dtype, rows, cols, k, 1, return_val=False)
    return [lambda: kernel.launch_topk_kernel(compiled, scores, lengths, out, None, scratch, 1)]


def gvr2(scores: Tensor, lengths: Tensor, k: int, out: Tensor) -> Launchers:
    """GVR V2. Its makers tune and support it on Blackwell only."""
    from flashinfer.topk_varlen.kernels import gvr2_topk_host as host

    if scores.dtype != torch.float32 or not _aligned(scores, 16):
        return []
    options = {
        "top_k": k,
        "max_seq_len": scores.shape[1],
        "workspace": _scratch((host.workspace_bytes(),), torch.uint8),
    }
    decode = functools.partial(host.run_varlen, scores, None, lengths, out, **options)
    prefill = functools.partial(decode, row_starts=torch.zeros_like(lengths))
    return [decode] if len(scores) < 512 else [decode, prefill]


def sglang(scores: Tensor, lengths: Tensor, k: int, out: Tensor) -> Launchers:
    """Top-k v2, or the bf16 kernel for short rows."""
    from sglang.kernels.ops.attention.dsv4 import topk

    rows, cols = scores.shape
    if scores.dtype == torch.bfloat16 and cols <= 16384:
        one_page = lengths.new_zeros(rows, 1)
        return [lambda: topk.topk_transform_bf16_small(scores, lengths, one_page, out, 16384)]
    if scores.dtype != torch.float32 or not _aligned(scores, 16):
        return []
    plan, zeros = topk.plan_topk_v2(lengths), torch.zeros_like(lengths)
    return [
        lambda: topk.topk_transform_paged_v2(scores, lengths, None, out, 64, plan),
        lambda: topk.topk_transform_ragged_v2(scores, lengths, out_offsets=zeros, out_indices=out),
    ]


def deepselect(scores: Tensor, lengths: Tensor, k: int, out: Tensor) -> Launchers:
    """TokenSpeed's port of DeepSeek's DeepSelect."""
    from tokenspeed_kernel.ops.attention.dsa._cute_dsl import deep_select as port

    if scores.dtype != torch.float32 or not _aligned(scores, 256):
        return []
    capacity, sms = port.capacity_for(k), torch.cuda.get_device_properties(scores.device).multi_processor_count
    options = {"capacity": capacity, "cluster_size": port.choose_cluster_size(*scores.shape, capacity, sms)}
    values = scores.new_empty(out.shape)
    return [lambda: port.deepselect_topk(scores, lengths, k, indices=out, values=values, **options)]


def deepselect16(scores: Tensor, lengths: Tensor, k: int, out: Tensor) -> Launchers:
    """SGLang's build of DeepSelect, for bf16."""
    from sglang.kernels.ops.attention import deep_select

    if scores.dtype != torch.bfloat16 or not _aligned(scores, deep_select.get_input_stride_alignment_bytes()):
        return []
    return [lambda: deep_select.topk(scores, k, end=lengths, output_idx=out, idx_oob_fill_value=-1)]


def _aligned(scores: Tensor, size: int) -> bool:
    return scores.data_ptr() % size == scores.stride(0) * scores.itemsize % size == 0


@functools.lru_cache(maxsize=1)
def _scratch(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """One for all the inputs of a case, as a real caller would have."""
    return torch.zeros(shape, dtype=dtype, device="cuda")


PACKAGES: dict[Adapter, str] = {
    cudnn: "nvidia-cudnn-frontend",
    gvr2: "flashinfer-python",
    sglang: "sglang",
    deepselect: "tokenspeed-kernel",
    deepselect16: "sglang",
}
