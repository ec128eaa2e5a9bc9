"""The work that an indexer has asked for: `score`, its mask and `top_k`, on a bounded part of the rows at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dsa_indexer.ops.results import TopKResult
from dsa_indexer.ops.score.api import score
from dsa_indexer.ops.top_k.api import top_k

PART_SCORES = 2**26  # 256 MiB
SKIPPING_ROWS = 1024  # from here on, finding a mask's hidden tails costs less than scoring them

Chosen = tuple[Tensor | None, Tensor]  # values and indices. These stay int32, which the indexers would narrow them to.


@dataclass
class Request:
    """Batch and seq lead every tensor's shape but the keys'. The bounds and the mask may be broadcast."""

    queries: Tensor
    keys: Tensor  # [batch, cols, dim]
    deterministic: bool | None
    scale: float = 1.0
    weights: Tensor | None = None
    starts: Tensor | None = None
    ends: Tensor | None = None
    mask: Tensor | None = None
    fill: float | None = None  # what the mask writes where it is true. Without one it is added.


class Selection:
    """The result of `topk`. It selects when it is read, since only then does it know whether values are wanted."""

    def __init__(self, select: Callable[[bool], Chosen]) -> None:
        self.select = select

    @property
    def indices(self) -> Tensor:
        return self.select(False)[1]

    def __iter__(self) -> Iterator[Tensor | None]:
        return iter(self.select(True))


def select_from(scores: Tensor, k: int, deterministic: bool | None, with_values: bool) -> Chosen:
    """For scores that the model has made."""
    shape = (*scores.shape[:-1], k)
    if 0 in shape:
        return _nothing(scores, shape)
    chosen = top_k(scores.detach().flatten(0, -2), None, k, deterministic=deterministic, return_values=with_values)
    return _as_torch(chosen, shape)


def score_and_select(request: Request, k: int, with_values: bool) -> Chosen:
    """A window of fewer than k keys is padded with -1 and -inf. Other values may lack the scale: none is read."""
    (batch, seq, _, _), cols = request.queries.shape, request.keys.shape[1]
    shape = (batch, seq, k)
    if 0 in shape:
        return _nothing(request.queries, shape)
    if batch * seq * cols <= PART_SCORES:
        return _as_torch(_select_part(request, k, with_values), shape)

    indices = request.queries.new_empty(shape, dtype=torch.int32)
    values = request.queries.new_empty(shape, dtype=torch.float32) if with_values else None
    rows = max(PART_SCORES // cols, 1)
    sequences = max(rows // seq, 1)
    for first in range(0, batch, sequences):
        for row in range(0, seq, rows):
            part = slice(first, first + sequences), slice(row, row + rows)
            chosen = _select_part(_take(request, part), k, with_values)
            indices[part].view(-1, k).copy_(chosen.indices)
            if values is not None and chosen.values is not None:
                values[part].view(-1, k).copy_(chosen.values)
    return values, indices


def _take(request: Request, part: tuple[slice, slice]) -> Request:
    batch, seq = request.queries.shape[:2]

    def own(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else tensor.expand(batch, seq, tensor.shape[-1])[part]

    return replace(
        request,
        queries=request.queries[part],
        keys=request.keys[part[0]],
        weights=None if request.weights is None else request.weights[part],
        starts=own(request.starts),
        ends=own(request.ends),
        mask=own(request.mask),
    )


def _select_part(request: Request, k: int, with_values: bool) -> TopKResult:
    queries, keys, weights, mask = request.queries, request.keys, request.weights, request.mask
    (batch, seq, heads, dim), cols = queries.shape, keys.shape[1]
    starts = None if request.starts is None else request.starts.expand(batch, seq, 1).flatten()
    scored_ends = ends = None if request.ends is None else request.ends.expand(batch, seq, 1).squeeze(2)
    if ends is None and mask is not None and request.fill is not None and seq >= SKIPPING_ROWS:
        hidden_tails = mask.expand(batch, seq, cols).flip(2).view(torch.uint8).argmin(2)
        scored_ends = cols - hidden_tails

    if batch == 1:
        keys, table = keys.contiguous().view(cols, dim), None
    else:  # as pages of one key, since packed sequences would make every row as wide as the whole batch
        keys = keys.contiguous().view(batch * cols, 1, dim)
        table = torch.arange(batch * cols, dtype=torch.int32, device=keys.device).view(batch, cols)
    scores = score(
        queries.detach().flatten(0, 1),  # some indexers run with gradients on, though indices carry none
        keys.detach(),
        None if weights is None else weights.detach().reshape(batch * seq, heads),
        scored_ends,
        key_table=table,
        starts=starts,
        next_n=seq,
    )

    # The scale changes no rank, so only a mask that is added needs it.
    if mask is not None and request.fill is not None:
        scores.view(batch, seq, cols).masked_fill_(mask, request.fill)
    elif mask is not None:
        scores = torch.add(mask.detach(), scores.view(batch, seq, cols), alpha=request.scale).float().view(-1, cols)
    return top_k(
        scores, ends, k, starts=starts, next_n=seq, deterministic=request.deterministic, return_values=with_values
    )


def _as_torch(chosen: TopKResult, shape: tuple[int, ...]) -> Chosen:
    return None if chosen.values is None else chosen.values.view(shape), chosen.indices.view(shape)


def _nothing(like: Tensor, shape: tuple[int, ...]) -> Chosen:
    """A model that pools its keys has none before the first pool is full."""
    return like.new_empty(shape, dtype=torch.float32), like.new_empty(shape, dtype=torch.int32)
