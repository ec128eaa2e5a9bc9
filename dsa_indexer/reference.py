"""The contract in plain torch. It answers for CPU tensors and is what the kernel is checked against."""

import torch
from torch import Tensor

from dsa_indexer.call import Call, TopKResult

_CHUNK_SCORES = 2**24  # bounds the temporaries, which take some 40 bytes a score
_BITS = {4: torch.int32, 2: torch.int16}


def top_k(call: Call) -> TopKResult:
    """The one answer that `deterministic=True` allows, with values and counts, on the scores' device."""
    start, end = windows(call)
    rows, cols = call.scores.shape
    columns = start.new_full((rows, call.k), -1)
    step = max(1, _CHUNK_SCORES // max(cols, 1))
    for first in range(0, rows, step):
        chunk = slice(first, first + step)
        chosen = _choose(call.scores[chunk].detach(), start[chunk], end[chunk], min(call.k, cols), call.ties)
        columns[chunk, : chosen.shape[1]] = chosen
    counts = (end - start).clamp(max=call.k).int()
    return TopKResult(locate(call, columns), gather_values(call.scores, columns), counts)


def windows(call: Call, cols: int | None = None) -> tuple[Tensor, Tensor]:
    """Each row's `[start, end)` as int64, with `0 <= start <= end <= cols`. `cols` defaults to the scores' width."""
    (rows, width), device = call.scores.shape, call.scores.device
    cols = width if cols is None else cols
    end = torch.full((rows,), cols, device=device) if call.seq_lens is None else stated_ends(call).clamp(0, cols)
    start = torch.zeros_like(end) if call.starts is None else call.starts.long().clamp(min=0)
    return start.minimum(end), end


def stated_ends(call: Call) -> Tensor:
    """Where `seq_lens` says that each row ends, before clamping. A negative length gives some negative end."""
    assert call.seq_lens is not None
    length = call.seq_lens.long().clamp(min=-1)  # first, so that the stagger cannot wrap
    if length.dim() == 1:
        length = length[:, None] - torch.arange(call.next_n - 1, -1, -1, device=length.device)
    return length.flatten() // call.compress_ratio


def order_keys(scores: Tensor) -> Tensor:
    """Integers that rank as the scores do: NaN (all equal) > +inf > ... > +0 > -0 > ... > -inf."""
    bits = scores.view(_BITS[scores.element_size()])
    top = torch.iinfo(bits.dtype).max
    return torch.where(bits < 0, bits ^ top, bits).masked_fill(scores.isnan(), top)


def gather_values(scores: Tensor, columns: Tensor) -> Tensor:
    """The scores at `columns`, and -inf where a column is -1. Differentiable."""
    if scores.shape[1] == 0:
        scores = torch.nn.functional.pad(scores, (0, 1))
    if scores.requires_grad and torch.is_grad_enabled():
        values = scores.gather(1, columns.long().clamp(min=0))
    else:  # as integers, because a 16-bit gather may pass through fp32 and rewrite a NaN's payload
        values = scores.view(_BITS[scores.element_size()]).gather(1, columns.long().clamp(min=0)).view(scores.dtype)
    return values.masked_fill(columns < 0, -torch.inf)


def locate(call: Call, columns: Tensor) -> Tensor:
    """What is written for the chosen `columns`, after offsets and the page table. Padding stays -1."""
    valid, position = columns >= 0, columns.long()
    if call.offsets is not None:
        position = position + call.offsets[:, None]
    if call.page_table is not None and call.page_size is not None:
        (requests, pages), rows = call.page_table.shape, columns.shape[0]
        valid = valid & (position >= 0) & (position < pages * call.page_size)
        if requests and pages:
            request = torch.arange(rows, device=columns.device) // (rows // requests)
            page = call.page_table[request[:, None], (position // call.page_size).clamp(0, pages - 1)]
            position = page.long() * call.page_size + position % call.page_size
    return position.masked_fill(~valid, -1).int()


def _choose(scores: Tensor, start: Tensor, end: Tensor, k: int, ties: str) -> Tensor:
    """The k best columns of each window, ascending, then -1."""
    cols = scores.shape[1]
    column = torch.arange(cols, device=scores.device)
    inside = (column >= start[:, None]) & (column < end[:, None])
    # The column fills the low half of the rank, so no two are equal and topk has no choice to make.
    rank = order_keys(scores).long() * 2**32 + (cols - column if ties == "first" else column + 1)
    best = rank.masked_fill(~inside, torch.iinfo(torch.int64).min).topk(k, sorted=False).indices
    ascending = best.masked_fill(~inside.gather(1, best), cols).sort().values
    return ascending.masked_fill(ascending == cols, -1)
