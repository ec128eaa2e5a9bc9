"""Megatron's selections, under its own names for their arguments.

A deterministic call lists a row's keys in ascending order with the padding last, and counts them. That is what
Megatron's bounds check, compaction and sort make of cuDNN's output, so none of them is needed.
"""

from typing import Any

import torch
from torch import Tensor

from dsa_indexer.integrations.scorable import why_not_scored
from dsa_indexer.ops.index.api import index
from dsa_indexer.ops.index.launch import MAX_INDEX_COLS
from dsa_indexer.ops.score.api import score
from dsa_indexer.ops.top_k.api import top_k
from dsa_indexer.ops.top_k.launch import MAX_K

Selected = tuple[Tensor, Tensor, Tensor | None]  # [batch, seq, k] indices, [batch, seq] counts, and any scores


class NotCovered(Exception):
    """The call stays on Megatron's path, for the reason given."""


def select_tokens(
    q_bshd: Tensor,
    k_bsd: Tensor,
    w_bsh: Tensor,
    topk: int,
    varlen_starts: Tensor | None,
    varlen_ends: Tensor | None,
    key_positions: Tensor | None,
    return_scores: bool,
    return_topk_scores: bool,
    single_packed_thd_sequence: bool,
    local_packed_cp_query_len: int | None,
    **_layout: Any,
) -> Selected:
    """DeepSeek V3.2's. The windows say all that the further arguments do about packing and context parallelism."""
    seq, device = q_bshd.shape[1], q_bshd.device
    if key_positions is not None:
        raise NotCovered("the keys have positions of their own")
    if single_packed_thd_sequence and k_bsd.shape[1] == (local_packed_cp_query_len or seq):
        raise NotCovered("the keys were not gathered from the other context-parallel ranks")
    if varlen_starts is None:
        starts, ends = None, torch.arange(1, seq + 1, device=device)
    elif varlen_ends is None:
        raise NotCovered("the windows have no ends")
    else:
        starts, ends = varlen_starts.to(device), varlen_ends.to(device)
    if return_scores and not return_topk_scores:  # the dense loss
        return _select_with_all_scores(q_bshd, k_bsd, w_bsh, topk, ends, starts=starts)
    indices, counts, values = _select(q_bshd, k_bsd, w_bsh, topk, ends, return_topk_scores, starts=starts)
    return indices, counts, None if values is None else values.clamp_(min=torch.finfo(torch.float32).min)


def select_compressed(
    q_indexer: Tensor,
    k_indexer: Tensor,
    weights: Tensor,
    topk: int,
    ratio: int,
    indexer_softmax_scale: float,
    deterministic: bool,
) -> tuple[Tensor, Tensor]:
    """DeepSeek V4's, without a loss. The sequence is the first dimension here."""
    inputs = q_indexer, k_indexer, _scaled(weights, indexer_softmax_scale)
    queries, keys, weights = (each.transpose(0, 1) for each in inputs)
    ends = torch.arange(1, len(q_indexer) + 1, device=queries.device)
    return _select(queries, keys, weights, topk, ends, False, compress_ratio=ratio)[:2]


def select_compressed_with_scores(
    q_bshd: Tensor, k_bsd: Tensor, w_bsh: Tensor, topk: int, ratio: int, deterministic: bool
) -> Selected:
    """DeepSeek V4's, for either loss."""
    ends = torch.arange(1, q_bshd.shape[1] + 1, device=q_bshd.device)
    return _select_with_all_scores(q_bshd, k_bsd, w_bsh, topk, ends, compress_ratio=ratio)


def select_compressed_packed(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    topk: int,
    ratio: int,
    indexer_softmax_scale: float,
    cu_seqlens_q: Tensor,
    cu_seqlens_kv: Tensor,
    max_seqlen_kv: int,
    q_causal_offsets: Tensor | None,
    **_unused: Any,
) -> tuple[Tensor, Tensor]:
    """DeepSeek V4's, for packed sequences. The indices count from each sequence's first key."""
    from megatron.core.transformer.experimental_attention_variant.csa_utils.packed_layout import build_seq_lens

    lengths = build_seq_lens(cu_seqlens_q, cu_seqlens_kv, len(q), ratio, q_causal_offsets).clamp(max=max_seqlen_kv)
    rows = torch.arange(len(q), dtype=cu_seqlens_q.dtype, device=q.device)
    starts = cu_seqlens_kv[torch.bucketize(rows, cu_seqlens_q[1:-1].contiguous(), right=True)]
    inputs = q[None], k[None], _scaled(weights, indexer_softmax_scale)[None]
    indices, counts, _ = _select(*inputs, topk, starts + lengths, False, starts=starts, offsets=-starts)
    return indices[0], counts[0]


def check_config(config: Any) -> None:
    """Serves nothing, but says so if a model will never reach the functions above."""
    if config.dsa_kernel_backend != "cudnn":
        raise NotCovered(f"dsa_kernel_backend is {config.dsa_kernel_backend!r}, and only 'cudnn' is served")
    if getattr(config.attention_backend, "name", config.attention_backend) == "unfused":
        raise NotCovered("attention_backend is unfused")
    if config.dsa_indexer_kpool > 1:
        raise NotCovered("dsa_indexer_kpool pools the keys")


def check_mask(mask: Tensor | None, key_positions: Tensor | None, **_windows: Any) -> None:
    """The same for one call."""
    if mask is not None or key_positions is not None:
        raise NotCovered("the attention mask is not given as windows")


def _select(
    queries: Tensor, keys: Tensor, weights: Tensor, k: int, ends: Tensor, with_values: bool, **options: Any
) -> Selected:
    """One call for each sequence, since a packed batch would make every row as wide as all sequences' keys."""
    sequences = _sequences(queries, keys, weights, k)
    indices, counts = _new_selection(queries, k)
    values = torch.empty_like(indices, dtype=torch.float32) if with_values else None
    for i, inputs in enumerate(sequences):
        options.update(out=indices[i], out_counts=counts[i], out_values=None if values is None else values[i])
        index(*inputs, ends, k, deterministic=True, **options)
    return indices, counts, values


def _select_with_all_scores(
    queries: Tensor, keys: Tensor, weights: Tensor, k: int, ends: Tensor, **windows: Any
) -> Selected:
    sequences = _sequences(queries, keys, weights, k)
    indices, counts = _new_selection(queries, k)
    scores = queries.new_full((*counts.shape, keys.shape[1]), -torch.inf, dtype=torch.float32)
    for i, inputs in enumerate(sequences):
        score(*inputs, ends, out=scores[i], **windows)
        top_k(scores[i], ends, k, deterministic=True, out=indices[i], out_counts=counts[i], **windows)
    return indices, counts, scores


def _sequences(queries: Tensor, keys: Tensor, weights: Tensor, k: int) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Each sequence's inputs, if the kernels take them. Megatron computes the indexer's gradients by itself."""
    if reason := why_not_scored(queries, keys):
        raise NotCovered(reason)
    if not 1 <= k <= MAX_K:
        raise NotCovered(f"top_k selects 1 to {MAX_K} keys, not {k}")
    if not 1 <= keys.shape[1] <= MAX_INDEX_COLS:
        raise NotCovered(f"index takes 1 to {MAX_INDEX_COLS} keys, not {keys.shape[1]}")
    return list(zip(queries.detach(), keys.detach().contiguous(), weights.detach(), strict=True))


def _new_selection(queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    rows = queries.shape[:2]
    return queries.new_empty((*rows, k), dtype=torch.int32), queries.new_empty(rows, dtype=torch.int32)


def _scaled(weights: Tensor, scale: float) -> Tensor:
    """Rounded to the weights' dtype as in Megatron's training path, which must select the same keys."""
    return (weights.detach().float() * scale).to(weights.dtype)
