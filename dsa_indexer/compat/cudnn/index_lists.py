"""cuDNN's two conversions of selected indices, as torch operations that never sync with the host."""

import torch
from torch import Tensor

from dsa_indexer.compat.cudnn.outputs import Outputs
from dsa_indexer.compat.cudnn.streams import Stream, running_on
from dsa_indexer.ops.arguments import INDEX_DTYPES, INT32_MAX, require_tensor


def compactify_wrapper(indices: Tensor, stream: Stream = None) -> Outputs:
    """Move each row's non-negative entries to its front, in order. Returns `indices` and their `topk_length`.

    `[batch, seq, k]` comes back as `[batch * seq, k]`.
    """
    require_tensor("indices", indices, (torch.int32,), None)
    if indices.dim() not in (2, 3):
        raise ValueError(f"indices must have shape [rows, k] or [batch, seq, k], got {list(indices.shape)}")
    with running_on(stream, indices):
        rows = indices.flatten(0, -2)
        valid = rows >= 0
        # A row with any padding ends in padding, so all of it can be sent to the last slot.
        slots = torch.where(valid, valid.cumsum(1), rows.shape[1]) - 1
        packed = rows.new_full(rows.shape, -1).scatter_(1, slots, rows.clamp(min=-1))
        return Outputs(indices=packed, topk_length=valid.sum(1, dtype=torch.int32))


def local_to_global_wrapper(
    local_indices: Tensor,
    seqlen_k: int,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    stream: Stream = None,
) -> Outputs:
    """Add the position of its request's first key to each index. Returns int32 `indices`, with -1 for padding.

    A position that is negative or beyond int32 becomes padding too.
    `local_indices` is `[batch, seq, k]` with `seqlen_k` keys per request, or packed `[rows, k]` with both `cu_seqlens`.
    """
    require_tensor("local_indices", local_indices, INDEX_DTYPES, None)
    with running_on(stream, local_indices, cu_seqlens_q, cu_seqlens_k):
        if cu_seqlens_q is None and cu_seqlens_k is None:
            first_key = _first_keys_batched(local_indices, seqlen_k)
        else:
            first_key = _first_keys_packed(local_indices, cu_seqlens_q, cu_seqlens_k)
        # Each term is bounded first, so that the sum cannot wrap even in 64 bits.
        in_range = (local_indices >= 0) & (local_indices <= INT32_MAX)
        position = local_indices.long() + first_key.long().clamp(-(2**32), 2**32)
        return Outputs(indices=position.where(in_range & (position >= 0) & (position <= INT32_MAX), -1).int())


def _first_keys_batched(indices: Tensor, seqlen_k: int) -> Tensor:
    if indices.dim() != 3:
        raise ValueError(f"local_indices must have shape [batch, seq, k] without cu_seqlens, got {list(indices.shape)}")
    return torch.arange(len(indices), device=indices.device)[:, None, None] * seqlen_k


def _first_keys_packed(indices: Tensor, cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None) -> Tensor:
    if cu_seqlens_q is None or cu_seqlens_k is None:
        raise ValueError("cu_seqlens_q and cu_seqlens_k go together, got only one of them")
    if indices.dim() != 2:
        raise ValueError(f"local_indices must have shape [rows, k] with cu_seqlens, got {list(indices.shape)}")
    require_tensor("cu_seqlens_q", cu_seqlens_q, INDEX_DTYPES, indices.device)
    require_tensor("cu_seqlens_k", cu_seqlens_k, INDEX_DTYPES, indices.device)
    if cu_seqlens_q.dim() != 1 or cu_seqlens_q.shape != cu_seqlens_k.shape or len(cu_seqlens_q) == 0:
        shapes = f"{list(cu_seqlens_q.shape)} and {list(cu_seqlens_k.shape)}"
        raise ValueError(f"cu_seqlens_q and cu_seqlens_k must both have shape [batch + 1], got {shapes}")
    rows = torch.arange(len(indices), dtype=cu_seqlens_q.dtype, device=indices.device)
    request = torch.bucketize(rows, cu_seqlens_q[1:-1].contiguous(), right=True)
    return cu_seqlens_k[request, None]
