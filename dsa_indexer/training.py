"""The windows of a pack and an indexer's loss, in plain torch and with no host sync."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from dsa_indexer.ops.arguments import INDEX_DTYPES, INT32_MAX, ArgumentValueError, require_int, require_tensor

__all__ = ["kl_loss", "windows"]

_FLOAT_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


def windows(cu_seqlens: Tensor, tokens: int, compress_ratio: int = 1) -> tuple[Tensor, Tensor]:
    """Return the `starts` and the ends, in columns, of a pack's tokens: causal, and each within its document.

    A document of n tokens has `n // compress_ratio` keys, which follow those of the document before. Its token at
    position p sees the first `(p + 1) // compress_ratio`, so no key that it sees holds a later token. The ends count
    columns already, so pass them as `seq_lens` without a `compress_ratio`.

    Args:
        cu_seqlens: int32 or int64 `[documents + 1]`, where each document begins, and then where the last one ends. The
            leading 0 may be left out. An entry that does not exceed those before it, such as padding, adds no document.
        tokens: How many the pack has. Those after the last document get empty windows.
        compress_ratio: Tokens per key.

    Returns:
        Two tensors of `[tokens]`, with the dtype and the device of `cu_seqlens`.
    """
    require_tensor("cu_seqlens", cu_seqlens, INDEX_DTYPES, None)
    if cu_seqlens.dim() != 1:
        raise ArgumentValueError(f"cu_seqlens must have shape [documents + 1], got {list(cu_seqlens.shape)}")
    require_int("tokens", tokens, INT32_MAX, minimum=0)
    require_int("compress_ratio", compress_ratio, INT32_MAX)

    first_tokens = pad(cu_seqlens.long(), (1, 0)).cummax(0).values
    first_keys = pad((first_tokens.diff() // compress_ratio).cumsum(0), (1, 0))
    token = torch.arange(tokens, device=cu_seqlens.device)
    document = torch.searchsorted(first_tokens, token, right=True) - 1
    seen_keys = (token - first_tokens[document] + 1) // compress_ratio
    starts = first_keys[document]
    ends = starts + seen_keys.where(token < first_tokens[-1], 0)
    return starts.to(cu_seqlens.dtype), ends.to(cu_seqlens.dtype)


def kl_loss(scores: Tensor, target: Tensor) -> Tensor:
    """Return each row's KL(target, softmax(scores)), over the last dimension and in at least fp32.

    Args:
        scores: An indexer's. A slot with -inf is padding, and a row that has nothing else gives 0.
        target: Of the same shape, such as the attention's probabilities summed over its heads. It is ignored on the
            padding, even if it is NaN, and normalised over the other slots. A row in which they sum to 0 gives 0.
    """
    require_tensor("scores", scores, _FLOAT_DTYPES, None)
    require_tensor("target", target, _FLOAT_DTYPES, scores.device)
    if not scores.dim() or target.shape != scores.shape:
        raise ArgumentValueError(
            f"scores and target must have one shape, of [..., slots], got {list(scores.shape)} and {list(target.shape)}"
        )
    dtype = torch.float64 if torch.float64 in (scores.dtype, target.dtype) else torch.float32

    # Each `where` comes before the step that could make a NaN. After it, the NaN would still reach the gradients.
    is_live = ~scores.isneginf()
    weights = target.to(dtype).where(is_live, 0)
    total = weights.sum(-1, keepdim=True)
    shares = weights / total.where(total != 0, 1)
    log_predicted = scores.to(dtype).where(is_live.any(-1, keepdim=True), 0).log_softmax(-1)
    has_share = shares != 0
    return (shares * (shares.where(has_share, 1).log() - log_predicted.where(has_share, 0))).sum(-1)
