"""Lays one call's keys out in several ways, each with NaN wherever no window reaches."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_indexer.capture.layout import Layout
from dsa_indexer.gate.score.draw import Draw
from dsa_indexer.ops.calls import ScoreCall, shape_of
from dsa_indexer.ops.score.launch import KEY_ALIGNMENT
from dsa_indexer.ops.score.reference import Accuracy
from dsa_indexer.ops.windows import bounds

STALE = 0xFF  # repeated, it is NaN in every dtype
TABLE_PADDINGS = (0, -1, 2**30)
SPARE_PAGES = 3


class Form(NamedTuple):
    call: ScoreCall
    shared: tuple[slice, slice] = (slice(None), slice(None))  # the scores that every form of its trial has
    out_stride: int | None = None  # left to chance if None


class Trial(NamedTuple):
    """Calls that must be right, and give their shared scores the same bits on every variant."""

    forms: Sequence[Form]
    accuracy: Accuracy = "exact"
    few_sms: int | None = None  # each variant also runs on so few SMs, or on 1 to 3 by chance

    def changed(self, change: Callable[[ScoreCall], ScoreCall]) -> "Trial":
        return self._replace(forms=[form._replace(call=change(form.call)) for form in self.forms])


def in_each_layout(draw: Draw, call: ScoreCall, accuracy: Accuracy = "exact", page_sizes: Sequence[int] = ()) -> Trial:
    """A packed call as it is, in pages of a tile or more, and in smaller pages."""
    sizes = page_sizes or (draw.random.choice((64, 64, 128, 256)), draw.random.choice((1, 2, 4, 8, 16, 32)))
    return alike([packed(call), *(paged(draw, call, size) for size in sizes)], accuracy)


def alike(calls: Sequence[ScoreCall], accuracy: Accuracy = "exact") -> Trial:
    """Calls that differ only in layout. Pages may round the columns up."""
    shared = slice(None), slice(min(shape_of(call)[1] for call in calls))
    return Trial([Form(call, shared) for call in calls], accuracy)


def packed(call: ScoreCall) -> ScoreCall:
    unused = ~_in_windows(call, len(call.keys)).any(0)
    keys = call.keys.view(torch.uint8).masked_fill(unused[:, None], STALE).view(call.keys.dtype)
    scales = None if call.key_scales is None else call.key_scales.masked_fill(unused, torch.nan)
    return call._replace(keys=keys, key_scales=scales)


def paged(
    draw: Draw, call: ScoreCall, page_size: int, gap: int = 0, padding: int | None = None, pages: int | None = None
) -> ScoreCall:
    """A server's cache, in which each request has shuffled pages of its own, and only those that its windows touch.

    Args:
        gap: Bytes between pages.
        padding: What the table holds for the other pages. Page 0 is always free.
        pages: In the cache, if it is to have more than it needs.
    """
    (rows, cols), key_bytes = shape_of(call), draw.dim * draw.dtype.itemsize
    requests, entries = rows // call.next_n if call.seq_lens is None else len(call.seq_lens), -(-cols // page_size)
    live = _in_windows(call, entries * page_size).view(requests, rows // max(requests, 1), entries, page_size).any(1)
    used = live.any(2)
    count = int(used.sum())
    pages = pages or count + SPARE_PAGES
    table = torch.full((requests, entries), draw.random.choice(TABLE_PADDINGS) if padding is None else padding)
    table[used] = 1 + draw.permutation(pages - 1)[:count]

    page_bytes = -(-page_size * (key_bytes + 4) // KEY_ALIGNMENT) * KEY_ALIGNMENT + gap
    keys, scales = split_pages(draw, torch.full((pages, page_bytes), STALE, dtype=torch.uint8), page_size)
    request, entry, slot = live.nonzero().unbind(1)
    place, column = (table[request, entry], slot), entry * page_size + slot
    keys.view(torch.int64)[place] = call.keys.view(torch.int64)[column]
    if call.key_scales is not None:
        scales[place] = call.key_scales[column]
    return call._replace(
        keys=keys, key_scales=None if call.key_scales is None else scales, key_table=draw.indices(table)
    )


def split_pages(draw: Draw, cache: Tensor, page_size: int) -> tuple[Tensor, Tensor]:
    """Views of `[pages, bytes]`. A page holds all its keys, then all their scales."""
    key_bytes = page_size * draw.dim * draw.dtype.itemsize
    keys, scales = cache[:, :key_bytes], cache[:, key_bytes : key_bytes + 4 * page_size]
    return keys.view(draw.dtype).unflatten(1, (page_size, draw.dim)), scales.view(torch.float32)


def relaid(tensor: Tensor | None, *strides: int, offset: int = 0) -> Tensor:
    """The same values under other strides, with stale bytes before and between them."""
    assert tensor is not None
    layout = Layout(tuple(tensor.shape), strides or tensor.stride())
    memory = torch.full(((offset + layout.extent) * tensor.itemsize,), STALE, dtype=torch.uint8)
    return memory.view(tensor.dtype).as_strided(layout.shape, layout.strides, offset).copy_(tensor)


def _in_windows(call: ScoreCall, columns: int) -> Tensor:
    (start, end), column = bounds(call, *shape_of(call), torch.device("cpu")), torch.arange(columns)
    return (column >= start[:, None]) & (column < end[:, None])
