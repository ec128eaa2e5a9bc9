"""The plugin for vLLM: scoring in its `sparse_attn_indexer` op, and selection wherever a model asks its dispatcher.

The op is opaque to `torch.compile`, and it looks these functions up each time it runs or is captured.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from vllm import envs

from dsa_indexer.integrations.servers import binaries
from dsa_indexer.integrations.servers.calls import Scores, score_packed, score_paged, select
from dsa_indexer.integrations.servers.plugin import Plugin

PLUGIN = Plugin("vllm", "0.35.0")

_OP = "vllm.model_executor.layers.sparse_attn_indexer"
_SELECTOR = "vllm.model_executor.layers.indexer_topk:SparseIndexerTopk"

# Whether the top-k is the only reader of the running op's scores. Overlapped batches run it on two threads.
_only_selected = ContextVar("only_selected", default=False)

PLUGIN.leaves(f"{_OP}:deep_select_topk", "it takes Blackwell's bf16 scores in a prefill")
PLUGIN.leaves(f"{_OP}:fused_mqa_topk_prefill", "it is fused for Blackwell")


@PLUGIN.around(f"{_OP}:use_fused_mqa_topk")
def _begin_op(
    original: Callable[..., bool],
    *,
    query_shape: tuple[int, int],
    topk: int,
    fp4_cache: bool,
    full_context: bool,
    candidate_selection: bool = False,
) -> bool:
    """The op asks this first, also in the run that profiles memory at start-up."""
    from vllm.distributed.parallel_state import get_dcp_world_size_and_rank

    binaries.load_model(topk, *query_shape, has_fp8_keys=not fp4_cache)
    # Candidate blocks are taken from the scores or mask them, and the context-parallel merge reads the chosen ones.
    _only_selected.set(not candidate_selection and get_dcp_world_size_and_rank()[0] == 1)
    return original(
        query_shape=query_shape, topk=topk, fp4_cache=fp4_cache, full_context=full_context,
        candidate_selection=candidate_selection,
    )  # fmt: skip


@PLUGIN.instead_of(f"{_OP}:fp8_fp4_mqa_logits")
def _score_prefill(
    q: tuple[Tensor, Tensor | None],
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seqlen_ks: Tensor,
    cu_seqlen_ke: Tensor,
    max_seqlen_k: int,
    logits_dtype: torch.dtype = torch.float32,
) -> Scores:
    return score_packed(
        _plain_fp8(q, logits_dtype), kv, weights, cu_seqlen_ks, cu_seqlen_ke,
        compressed_width=max_seqlen_k, may_wait=_only_selected.get(),
    )  # fmt: skip


@PLUGIN.instead_of(f"{_OP}:fp8_fp4_paged_mqa_logits")
def _score_decode(
    q: tuple[Tensor, Tensor | None],
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_tables: Tensor,
    schedule_metadata: Tensor,
    max_model_len: int,
    logits_dtype: torch.dtype = torch.float32,
    indices: Tensor | None = None,
) -> Scores:
    return score_paged(
        _plain_fp8(q, logits_dtype), kv_cache, weights, context_lens, block_tables, max_model_len,
        deterministic=envs.VLLM_BATCH_INVARIANT, may_wait=_only_selected.get(),
    )  # fmt: skip


@PLUGIN.instead_of(f"{_SELECTOR}.forward_prefill")
def _select_prefill(
    self: Any, logits: Scores, row_starts: Tensor | None, row_ends: Tensor, topk_indices: Tensor, topk_tokens: int
) -> None:
    _require_default_backend(self)
    if row_starts is not None:
        raise NotImplementedError("it has starts, which only Intel's GPUs give")
    select(logits, row_ends, topk_tokens, deterministic=envs.VLLM_BATCH_INVARIANT, out=topk_indices)


@PLUGIN.instead_of(f"{_SELECTOR}.forward")
def _select_decode(
    self: Any, logits: Scores, seq_lens: Tensor, next_n: int, topk_indices: Tensor, topk_tokens: int, max_seq_len: int
) -> None:
    _require_default_backend(self)
    select(logits, seq_lens, topk_tokens, next_n=next_n, deterministic=envs.VLLM_BATCH_INVARIANT, out=topk_indices)


def _plain_fp8(q: tuple[Tensor, Tensor | None], logits_dtype: torch.dtype) -> Tensor:
    queries, block_scales = q
    if block_scales is not None or logits_dtype != torch.float32:
        raise NotImplementedError("FP4, MXFP8 and bf16 scores are not covered")
    return queries


def _require_default_backend(selector: Any) -> None:
    """A model that names a backend may count on its order of slots."""
    if selector._backend != "auto":
        raise NotImplementedError(f"the backend {selector._backend!r} was asked for by name")
