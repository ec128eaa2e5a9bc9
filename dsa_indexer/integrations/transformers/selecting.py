"""The work that an indexer has asked for. That is one call of `index`, unless a mask lies between its two steps.

Up to transformers 5.25 the indexers apply a dense mask, which may hold anything. It needs the scores, so they are made
for a bounded chunk of the rows at a time.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from dsa_indexer.ops.index.api import index
from dsa_indexer.ops.score.api import score
from dsa_indexer.ops.top_k.api import top_k

CHUNK_SCORES = 2**26  # 256 MiB
SKIPPING_ROWS = 1024  # from here on, finding a mask's hidden tails costs less than scoring them


@dataclass
class ScoreTerms:
    """The inputs of an indexer's scores. It has either windows, or a mask, or neither."""

    queries: Tensor  # [batch, seq, heads, dim]
    keys: Tensor  # [batch, cols, dim]
    scale: float = 1.0
    weights: Tensor | None = None  # [batch, seq, heads, 1] or [batch, seq, 1, heads]
    starts: Tensor | None = None  # these two broadcast to [batch, seq, 1]
    ends: Tensor | None = None
    mask: Tensor | None = None  # broadcasts to [batch, seq, cols]
    fill: float | None = None  # what the mask writes where it is true. Without one it is added.


def select_from(scores: Tensor, k: int, deterministic: bool, drop_masked: bool) -> Tensor:
    """Return the int32 `[batch, seq, k]` indices of the highest of the scores that the model has made."""
    shape = (*scores.shape[:2], k)
    if 0 in shape:  # a model that pools its keys has none before the first pool is full
        return scores.new_empty(shape, dtype=torch.int32)
    rows = scores.detach().flatten(0, 1)
    return top_k(rows, None, k, deterministic=deterministic, drop_masked=drop_masked).indices.view(shape)


def score_and_select(scoring: ScoreTerms, k: int, deterministic: bool, drop_masked: bool) -> Tensor:
    """Return the int32 `[batch, seq, k]` indices of the highest scores, which never exist all at once."""
    batch, seq = scoring.queries.shape[:2]
    cols = scoring.keys.shape[1]
    shape = (batch, seq, k)
    if 0 in shape:
        return scoring.queries.new_empty(shape, dtype=torch.int32)
    # `torch.topk` fills up a short window with keys from outside it, unless the model then drops those.
    if scoring.mask is None and (drop_masked or scoring.ends is None):
        chosen = index(**_arguments_of(scoring), k=k, deterministic=deterministic, drop_masked=drop_masked).indices
        return chosen.view(shape)
    if batch * seq * cols <= CHUNK_SCORES:
        return _select_chunk(scoring, k, deterministic, drop_masked).view(shape)

    indices = scoring.queries.new_empty(shape, dtype=torch.int32)
    chunk_rows = max(CHUNK_SCORES // cols, 1)
    chunk_sequences = max(chunk_rows // seq, 1)
    for first_sequence in range(0, batch, chunk_sequences):
        sequences = slice(first_sequence, first_sequence + chunk_sequences)
        for first_row in range(0, seq, chunk_rows):
            rows = slice(first_row, first_row + chunk_rows)
            chosen = _select_chunk(_slice_scoring(scoring, sequences, rows), k, deterministic, drop_masked)
            indices[sequences, rows].view(-1, k).copy_(chosen)
    return indices


def _slice_scoring(scoring: ScoreTerms, sequences: slice, rows: slice) -> ScoreTerms:
    batch, seq = scoring.queries.shape[:2]

    def slice_broadcast(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else tensor.expand(batch, seq, tensor.shape[-1])[sequences, rows]

    return replace(
        scoring,
        queries=scoring.queries[sequences, rows],
        keys=scoring.keys[sequences],
        weights=None if scoring.weights is None else scoring.weights[sequences, rows],
        starts=slice_broadcast(scoring.starts),
        ends=slice_broadcast(scoring.ends),
        mask=slice_broadcast(scoring.mask),
    )


def _arguments_of(scoring: ScoreTerms) -> dict[str, Any]:
    """Return the arguments of `score` and `index`. They are detached, since some indexers run with gradients on."""
    batch, seq, heads, dim = scoring.queries.shape
    cols = scoring.keys.shape[1]
    keys = scoring.keys.detach().contiguous()
    if batch == 1:
        keys = keys.view(cols, dim)
        table = None
    else:  # as pages of one key, since in a pack the few rows of a decode step would be multiplied by each other's keys
        keys = keys.view(batch * cols, 1, dim)
        table = torch.arange(batch * cols, dtype=torch.int32, device=keys.device).view(batch, cols)
    return {
        "queries": scoring.queries.detach().flatten(0, 1),
        "keys": keys,
        "weights": None if scoring.weights is None else scoring.weights.detach().reshape(batch * seq, heads),
        "seq_lens": None if scoring.ends is None else scoring.ends.expand(batch, seq, 1).squeeze(2),
        "starts": None if scoring.starts is None else scoring.starts.expand(batch, seq, 1).flatten(),
        "key_table": table,
        "next_n": seq,
    }


def _select_chunk(scoring: ScoreTerms, k: int, deterministic: bool, drop_masked: bool) -> Tensor:
    """Score, mask and select. Outside a window the scores are -inf."""
    batch, seq = scoring.queries.shape[:2]
    cols = scoring.keys.shape[1]
    mask = scoring.mask
    arguments = _arguments_of(scoring)
    if mask is not None and scoring.fill is not None and seq >= SKIPPING_ROWS:
        hidden_tails = mask.expand(batch, seq, cols).flip(2).view(torch.uint8).argmin(2)
        arguments["seq_lens"] = cols - hidden_tails
    scores = score(**arguments)

    # The scale changes no rank, so only a mask that is added needs it.
    if mask is not None and scoring.fill is not None:
        scores.view(batch, seq, cols).masked_fill_(mask, scoring.fill)
    elif mask is not None:
        scores = torch.add(mask.detach(), scores.view(batch, seq, cols), alpha=scoring.scale).view(-1, cols)
    return top_k(scores, None, k, deterministic=deterministic, drop_masked=drop_masked).indices
