"""Loads SGLang with the plugin, on any device, with torch in place of DeepGEMM."""

import os
import sys
from types import ModuleType, SimpleNamespace
from unittest import mock

import pytest
import torch
from loading import use
from serving import turned_off

use("sglang")
os.environ.update(DSA_INDEXER_PLUGIN="1", SGLANG_FP8_PAGED_MQA_LOGITS_TORCH="1")


def score_packed(q, kv, weights, starts, ends, clean_logits, max_seqlen_k=0):
    scores = (weights[:, None] @ (q.float() @ kv[0].float().T).relu())[:, 0] * kv[1]
    columns = starts[:, None] + torch.arange(max_seqlen_k, device=q.device)
    return scores.gather(1, columns.clamp(max=len(kv[0]) - 1)) if max_seqlen_k else scores


def score_paged(q, cache, weights, lengths, table, schedule, width, clean_logits):
    return fp8_paged_mqa_logits_torch(q, cache, weights, lengths.flatten(), table, schedule, width, clean_logits)


DEEP_GEMM = sys.modules["deep_gemm"] = ModuleType("deep_gemm")
vars(DEEP_GEMM).update(
    fp8_mqa_logits=score_packed, fp8_paged_mqa_logits=score_paged, get_num_sms=lambda: 132,
    get_paged_mqa_logits_metadata=lambda lengths, *_: lengths.new_zeros(133, 2),
)  # fmt: skip

# Where it sees a GPU, SGLang imports its compiled kernels.
with mock.patch("torch.cuda.is_available", return_value=False):
    from sglang.kernels.ops.attention import dsv4  # noqa: F401 - before the plugin, as in the scheduler
    from sglang.srt.plugins import load_plugins

    load_plugins()

    from sglang.kernels.ops.attention.dsv4 import topk as kernels
    from sglang.srt.layers.attention import dsa_backend  # noqa: F401
    from sglang.srt.layers.attention.dsa import dsa_fp4_indexer  # noqa: F401
    from sglang.srt.layers.attention.dsa.dsa_topk_backend import DSATopKBackend
    from sglang.srt.layers.attention.dsv4.indexer import fp8_paged_mqa_logits_torch, topk_transform_pytorch_vectorized
    from sglang.srt.runtime_context import get_context

    get_context().override_server_args(device="cpu").install()

    from scripts.benchmark.servers import sglang_layers  # noqa: F401

from dsa_indexer.integrations.servers.sglang import PLUGIN

PLUGIN.tested_version = sys.modules["sglang"].__version__.partition("+")[0]  # the trial has tests of its own


@pytest.fixture
def plugin():
    return PLUGIN


@pytest.fixture
def torch_top_k(monkeypatch):
    """The server's compiled top-k v2 module, made of its torch selection."""

    def columns(scores, lengths, starts, out):
        with turned_off(PLUGIN):
            return DSATopKBackend.TORCH.topk_func(scores, lengths, out.shape[1], starts)

    def ragged(scores, lengths, starts, offsets, out):
        chosen = columns(scores, lengths, starts, out)
        out.copy_((chosen + offsets[:, None]).where(chosen >= 0, -1))

    def packed(scores, lengths, starts, table, out, page_size, requests):
        chosen = columns(scores, lengths, starts, out)
        pages = table.gather(1, chosen.long().clamp(min=0) // page_size)
        out.copy_((pages * page_size + chosen % page_size).where(chosen >= 0, -1))

    def paged(scores, lengths, table, out, page_size, plan, raw):
        if table is None:
            out.copy_(columns(scores, lengths, None, out))
        else:
            topk_transform_pytorch_vectorized(scores, lengths, table, out, page_size, raw)

    module = SimpleNamespace(topk_transform_ragged=ragged, topk_transform_packed=packed, topk_transform_paged=paged)
    monkeypatch.setattr(kernels, "_jit_topk_v2_module", lambda *args, **kwargs: module)
