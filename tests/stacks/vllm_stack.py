"""Loads vLLM with the plugin, on any device. Its compiled kernels are replaced by its torch statements of them."""

import inspect
import os

import pytest
import torch
from loading import use
from serving import DEVICE, MAX_LENGTH, SmSetting, drop_asserts, gather

use("vllm", stubs=["xgrammar", "compressed_tensors"])
os.environ["DSA_INDEXER_PLUGIN"] = "1"

import vllm.platforms
from vllm.platforms.interface import UnspecifiedPlatform


class AnyDevice(UnspecifiedPlatform):
    """vLLM's platform for CUDA needs its compiled kernels."""

    dispatch_key = "CompositeExplicitAutograd"

    @classmethod
    def num_compute_units(cls, device_id=0):
        return 132

    @classmethod
    def get_device_name(cls, device_id=0):
        return "any device"


vllm.platforms.current_platform = AnyDevice()

from vllm.plugins import load_general_plugins

load_general_plugins()

from vllm import _custom_ops
from vllm.model_executor.kernels.attention.dsa import candidate_blocks
from vllm.model_executor.layers import indexer_topk
from vllm.utils import deep_gemm
from vllm.v1.attention.ops import rocm_aiter_mla_sparse as torch_scoring
from vllm.v1.worker.workspace import init_workspace_manager

from dsa_indexer.integrations.servers.vllm import PLUGIN

init_workspace_manager(DEVICE)
PLUGIN.tested_version = vllm.__version__.partition("+")[0]  # the trial has tests of its own


@pytest.fixture
def plugin():
    return PLUGIN


@pytest.fixture(autouse=True)
def torch_kernels(monkeypatch):
    def packed(q, kv, weights, starts, ends, width, logits_dtype):
        scores = torch_scoring.fp8_mqa_logits_torch(q[0], kv, weights, starts, ends)
        columns = starts[:, None] + torch.arange(width, device=DEVICE)
        return scores.gather(1, columns.clamp(max=scores.shape[1] - 1)).to(logits_dtype)

    def paged(q, cache, weights, lengths, table, schedule, width, logits_dtype):
        return torch_scoring.fp8_paged_mqa_logits_torch(q[0], cache, weights, lengths, table, width)

    def gather_into(cache, keys, scales, table, bounds):
        for buffer, packed in zip((keys, scales), gather(cache, table, bounds.diff(), cache.shape[1]), strict=True):
            buffer.view(torch.uint8)[: len(packed)] = packed

    def top_k_prefill(scores, starts, ends, out, rows, row_stride, column_stride, k):
        top_k_decode(scores, 1, ends, out, rows, row_stride, column_stride, k)

    def top_k_decode(scores, next_n, lengths, out, rows, row_stride, column_stride, k):
        unhooked = inspect.unwrap(indexer_topk.SparseIndexerTopk.forward)
        padded = torch.nn.functional.pad(scores, (0, k))
        unhooked(indexer_topk.get_indexer_topk("torch"), padded, lengths, next_n, out, k, MAX_LENGTH)

    library = SmSetting()
    monkeypatch.setattr(deep_gemm, "_lazy_init", lambda: None)
    monkeypatch.setattr(deep_gemm, "_import_deep_gemm", lambda: library)
    monkeypatch.setattr(deep_gemm, "_get_paged_mqa_logits_metadata_impl", lambda *args: None)
    monkeypatch.setattr(deep_gemm, "_fp8_fp4_mqa_logits_impl", packed)
    monkeypatch.setattr(deep_gemm, "_fp8_fp4_paged_mqa_logits_impl", paged)
    monkeypatch.setattr(_custom_ops, "cp_gather_indexer_k_quant_cache", gather_into)
    monkeypatch.setattr(_custom_ops, "top_k_per_row_prefill", top_k_prefill)
    monkeypatch.setattr(_custom_ops, "top_k_per_row_decode", top_k_decode)
    drop_asserts(monkeypatch, candidate_blocks.select_candidate_blocks, candidate_blocks.apply_candidate_mask)
