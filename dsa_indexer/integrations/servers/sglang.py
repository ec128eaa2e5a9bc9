"""The plugin for SGLang: scoring in its DSA `Indexer`, and selection wherever a model calls its top-k v2 kernels.

No kernel of ours needs a plan or a schedule, or writes to the scores.
"""

import importlib
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from sglang.srt.environ import envs
from torch import Tensor

from dsa_indexer.integrations.servers import binaries
from dsa_indexer.integrations.servers.calls import Scores, score_packed, score_paged, select
from dsa_indexer.integrations.servers.plugin import Plugin

PLUGIN = Plugin("sglang", "1.0.1")

_INDEXER = "sglang.srt.layers.attention.dsa.dsa_indexer"
_BACKEND = "sglang.srt.layers.attention.dsa.dsa_topk_backend"
_KERNELS = "sglang.kernels.ops.attention.dsv4.topk"

# The indexer whose decode step is running, and its rows for each request.
_decoding: ContextVar[tuple[Any, int]] = ContextVar("decoding")

PLUGIN.leaves(f"{_KERNELS}:topk_transform_kpool_v2", "pooled keys are not covered")
PLUGIN.leaves(f"{_KERNELS}:topk_transform_kpool_ragged_v2", "pooled keys are not covered")
PLUGIN.leaves(f"{_KERNELS}:topk_transform_candidates_v2", "context-parallel candidates are not covered")
PLUGIN.leaves(f"{_KERNELS}:topk_transform_paged_candidates_v2", "context-parallel candidates are not covered")
PLUGIN.leaves(f"{_INDEXER}:Indexer._run_sampled_prefill_topk", "it is the server's own fused kernel")


@PLUGIN.around(f"{_INDEXER}:Indexer.__init__")
def _build_indexer(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    importlib.import_module(_KERNELS)  # the server would in its first call, which is late to find a changed signature
    binaries.load_model(self.index_topk, self.n_heads, self.head_dim, has_fp8_keys=_scores_plain_fp8(self))


@PLUGIN.instead_of(f"{_INDEXER}:Indexer._mqa_logits")
def _score_prefill(
    self: Any, q_fp8: Tensor, kv_fp8: tuple[Tensor, Tensor], weights: Tensor, ks: Tensor, ke: Tensor
) -> Scores:
    if envs.SGLANG_DSA_INDEXER_BF16_LOGITS.get():
        raise NotImplementedError("bf16 scores are not covered")
    return score_packed(q_fp8, kv_fp8, weights, ks, ke)


@PLUGIN.around(f"{_INDEXER}:Indexer._get_topk_paged")
def _decode(
    original: Callable[..., Tensor],
    self: Any,
    forward_batch: Any,
    layer_id: int,
    q_fp8: Tensor,
    weights: Tensor,
    metadata: Any,
) -> Tensor:
    """On Hopper the server makes each draft token a request. Only in a verify step do all requests have as many."""
    next_n, requests = 1, metadata.get_seqlens_int32().shape[0]
    if forward_batch.forward_mode.is_target_verify() and requests:
        next_n = sum(metadata.get_dsa_extend_len_cpu()) // requests
    token = _decoding.set((self, max(next_n, 1)))
    try:
        return original(self, forward_batch, layer_id, q_fp8, weights, metadata)
    finally:
        _decoding.reset(token)


@PLUGIN.instead_of(f"{_INDEXER}:deepgemm_paged_mqa_logits_split")
def _score_decode(
    fp8_paged_mqa_logits_fn: Callable[..., Tensor],
    q_fp8: Tensor,
    kv_cache_fp8: Tensor,
    weights: Tensor,
    ctx_lens_2d: Tensor,
    block_tables: Tensor,
    schedule_metadata: Tensor,
    max_seq_len: int,
    *,
    q_offset: int,
) -> Scores:
    """Above the method that calls DeepGEMM, so that a batch of more rows than SMs is not cut up and copied together."""
    indexer, next_n = _decoding.get()
    if not _scores_plain_fp8(indexer):
        raise NotImplementedError(f"{type(indexer).__name__} scores in its own way")
    if ctx_lens_2d.shape != (q_offset, 1) or block_tables.shape[0] != q_offset or q_offset % next_n:
        raise NotImplementedError("the lengths and the table do not have a row for each token")
    batch = q_offset // next_n
    return score_paged(
        q_fp8[:q_offset].unflatten(0, (batch, next_n)), kv_cache_fp8, weights[:q_offset],
        ctx_lens_2d.view(batch, next_n), block_tables[::next_n], max_seq_len, deterministic=_is_deterministic(),
    )  # fmt: skip


@PLUGIN.instead_of(f"{_BACKEND}:DSATopKBackend.topk_func")
def _select_unfused(self: Any, score: Scores, lengths: Tensor, topk: int, row_starts: Tensor | None = None) -> Tensor:
    if not self.is_sgl_kernel():
        raise NotImplementedError(f"the backend {self.value!r} was asked for by name")
    return select(score, lengths, topk, starts=row_starts, deterministic=_is_deterministic())


@PLUGIN.instead_of(f"{_KERNELS}:topk_transform_paged_v2")
def _select_paged(
    scores: Scores,
    seq_lens: Tensor,
    page_tables: Tensor | None,
    out_page_indices: Tensor,
    page_size: int,
    metadata: Tensor,
    out_raw_indices: Tensor | None = None,
    *,
    deterministic: bool = False,
    trigger_at_entry: bool = False,
) -> None:
    if trigger_at_entry:
        raise NotImplementedError("the next kernel is meant to run beside it")
    select(
        scores, seq_lens, out_page_indices.shape[1], deterministic=deterministic or _is_deterministic(),
        page_table=page_tables, page_size=None if page_tables is None else page_size,
        out=out_page_indices, out_columns=out_raw_indices,
    )  # fmt: skip


@PLUGIN.instead_of(f"{_KERNELS}:topk_transform_ragged_v2")
def _select_ragged(
    scores: Scores,
    seq_lens: Tensor,
    *,
    out_offsets: Tensor,
    out_indices: Tensor,
    row_starts: Tensor | None = None,
    deterministic: bool = False,
) -> None:
    select(
        scores, seq_lens, out_indices.shape[1], starts=row_starts, deterministic=deterministic or _is_deterministic(),
        offsets=out_offsets, out=out_indices,
    )  # fmt: skip


@PLUGIN.instead_of(f"{_KERNELS}:topk_transform_packed_v2")
def _select_packed(
    scores: Scores,
    seq_lens: Tensor,
    page_tables: Tensor,
    out_page_indices: Tensor,
    page_size: int,
    *,
    row_starts: Tensor,
    row_to_batch: Tensor | None = None,
    deterministic: bool = False,
) -> None:
    select(
        scores, seq_lens, out_page_indices.shape[1], starts=row_starts,
        deterministic=deterministic or _is_deterministic(),
        page_table=page_tables, page_size=page_size, requests=row_to_batch, out=out_page_indices,
    )  # fmt: skip


@PLUGIN.instead_of(f"{_KERNELS}:topk_transform_bf16_small")
def _select_bf16(
    scores: Tensor, seq_lens: Tensor, page_table: Tensor, out_page_indices: Tensor, page_size: int
) -> None:
    select(
        scores, seq_lens, out_page_indices.shape[1], deterministic=_is_deterministic(),
        page_table=page_table, page_size=page_size, out=out_page_indices,
    )  # fmt: skip


def _scores_plain_fp8(indexer: Any) -> bool:
    """A subclass, such as the one for FP4 keys, may bring its own scoring."""
    plain = importlib.import_module(_INDEXER).Indexer
    return type(indexer)._paged_mqa_logits is plain._paged_mqa_logits


def _is_deterministic() -> bool:
    return envs.SGLANG_ENABLE_DETERMINISTIC_INFERENCE.get() or envs.SGLANG_TOPK_V2_MODE.get() == 2
