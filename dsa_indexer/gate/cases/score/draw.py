"""Seeded raw material for the cases of `score`: calls, and layouts of their keys with NaN where no window reaches.

It is made on the host, so every device sees the same inputs.
"""

import math
import random
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dsa_indexer.capture.layout import Layout
from dsa_indexer.gate.suite import STALE, Form, Trial
from dsa_indexer.kernels.score.config import ScoreConfig
from dsa_indexer.ops.calls import ScoreCall, shape_of
from dsa_indexer.ops.score.launch import KEY_ALIGNMENT
from dsa_indexer.ops.score.reference import Accuracy
from dsa_indexer.ops.windows import bounds

TABLE_PADDINGS = (0, -1, 2**30)
SPARE_PAGES = 3
_DISTINCT_VECTORS = 4099  # more are picked from among these, which is quicker than making them


class ScoreDraw:
    """Builds calls for `configs`, which serve one model. `small` asks for few tiles, as a sanitizer needs."""

    def __init__(self, configs: Sequence[ScoreConfig], heads: int, device: str, seed: str, small: bool = False) -> None:
        self.configs = configs
        self.heads = heads
        self.device = device
        self.small = small
        self.dtype: torch.dtype = getattr(torch, configs[0].dtype)
        self.dim = configs[0].dim
        self.row_tile = max(config.warpgroups * config.query_tile_rows for config in configs)  # the tallest
        self.random = random.Random(f"{seed} {self.dtype} {self.dim} {heads}")
        self._generator = torch.Generator().manual_seed(self.random.getrandbits(63))

    def call(
        self, lengths: Any, cols: int, normal: bool = False, heads: int | None = None, **options: Any
    ) -> ScoreCall:
        """Make a call on packed keys.

        Args:
            lengths: As `seq_lens`. Each entry of its first dimension is a request, and gets pages of its own.
            normal: Draw normal numbers. Otherwise they are small integers and the scales powers of two, so that no sum
                rounds.
        """
        seq_lens = self.indices(lengths)
        heads = heads or self.heads
        rows = seq_lens.numel() * (options.get("next_n", 1) if seq_lens.dim() == 1 else 1)
        if "starts" in options:
            options["starts"] = self.indices(options["starts"])
        queries = self.vectors(rows, heads, normal=normal)
        keys = self.vectors(cols, normal=normal)
        scales = 0.5 + torch.rand(cols, generator=self._generator) if normal else 2.0 ** self.integers(-3, 4, cols)
        return ScoreCall(queries, keys, self.numbers(rows, heads, normal=normal), seq_lens, scales, **options)

    def vectors(self, *shape: int, normal: bool = False) -> Tensor:
        count = math.prod(shape)
        made = self.numbers(min(count, _DISTINCT_VECTORS), self.dim, normal=normal).to(self.dtype)
        if count > len(made):
            made = made.view(torch.int64)[self.integers(0, len(made), count)].view(self.dtype)
        return made.view(*shape, self.dim)

    def numbers(self, *shape: int, normal: bool = False) -> Tensor:
        """Draw fp32 numbers. Integers are so small that a dot product fits the 14 bits that Hopper gives FP8."""
        return torch.randn(shape, generator=self._generator) if normal else self.integers(-3, 4, *shape).float()

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        """Draw integers from `low` up to but not including `high`."""
        return torch.randint(low, high, shape, generator=self._generator)

    def permutation(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self._generator)

    def indices(self, values: Any) -> Tensor:
        """Make an int32 or an int64 tensor, by chance if both hold the values."""
        wide = torch.as_tensor(values, dtype=torch.int64)
        return wide.int() if self.random.random() < 0.7 and torch.equal(wide.int().long(), wide) else wide


def in_one_head(draw: ScoreDraw, vectors: Tensor) -> Tensor:
    """Make queries from the bytes of one vector for each row. The heads take turns, and the others are zero."""
    row = torch.arange(len(vectors))
    queries = vectors.new_zeros(len(vectors), draw.heads, vectors.shape[1])
    queries[row, (-row) % draw.heads] = vectors
    return queries.view(draw.dtype)


def in_each_layout(
    draw: ScoreDraw, call: ScoreCall, accuracy: Accuracy = "exact", page_sizes: Sequence[int] = ()
) -> Trial:
    """Make a trial of a packed call as it is, in pages that TMA can copy, and in smaller ones."""
    sizes = page_sizes or (draw.random.choice((16, 32, 64, 64, 128, 256)), draw.random.choice((1, 2, 4, 8)))
    return alike([packed(call), *(paged(draw, call, size) for size in sizes)], accuracy)


def alike(calls: Sequence[ScoreCall], accuracy: Accuracy = "exact") -> Trial:
    """Make a trial of calls that differ only in layout. Pages may round the columns up."""
    shared = slice(None), slice(min(shape_of(call)[1] for call in calls))
    return Trial([Form(call, shared) for call in calls], accuracy)


def packed(call: ScoreCall) -> ScoreCall:
    """Turn the packed keys and scales that no window reaches into NaN."""
    unused = ~_in_windows(call, len(call.keys)).any(0)
    keys = call.keys.view(torch.uint8).masked_fill(unused[:, None], STALE).view(call.keys.dtype)
    scales = None if call.key_scales is None else call.key_scales.masked_fill(unused, torch.nan)
    return call._replace(keys=keys, key_scales=scales)


def paged(
    draw: ScoreDraw, call: ScoreCall, page_size: int, gap: int = 0, padding: int | None = None, pages: int | None = None
) -> ScoreCall:
    """Move the keys into a server's cache. Each request has shuffled pages of its own, just where its windows lie.

    Args:
        gap: Bytes between pages.
        padding: What the table holds for the other pages. Page 0 is always free.
        pages: How many the cache has, if it is to have more than it needs.
    """
    rows, cols = shape_of(call)
    key_bytes = draw.dim * draw.dtype.itemsize
    requests = rows // call.next_n if call.seq_lens is None else len(call.seq_lens)
    entries = math.ceil(cols / page_size)
    live = _in_windows(call, entries * page_size).view(requests, rows // max(requests, 1), entries, page_size).any(1)
    used = live.any(2)
    count = int(used.sum())
    pages = pages or count + SPARE_PAGES
    table = torch.full((requests, entries), draw.random.choice(TABLE_PADDINGS) if padding is None else padding)
    table[used] = 1 + draw.permutation(pages - 1)[:count]

    page_bytes = math.ceil(page_size * (key_bytes + 4) / KEY_ALIGNMENT) * KEY_ALIGNMENT + gap
    keys, scales = split_pages(draw, torch.full((pages, page_bytes), STALE, dtype=torch.uint8), page_size)
    request, entry, slot = live.nonzero().unbind(1)
    place = (table[request, entry], slot)
    column = entry * page_size + slot
    keys.view(torch.int64)[place] = call.keys.view(torch.int64)[column]
    if call.key_scales is not None:
        scales[place] = call.key_scales[column]
    return call._replace(
        keys=keys, key_scales=None if call.key_scales is None else scales, key_table=draw.indices(table)
    )


def split_pages(draw: ScoreDraw, cache: Tensor, page_size: int) -> tuple[Tensor, Tensor]:
    """View a cache of `[pages, bytes]` as keys and scales. A page holds all its keys, then all their scales."""
    key_bytes = page_size * draw.dim * draw.dtype.itemsize
    keys = cache[:, :key_bytes]
    scales = cache[:, key_bytes : key_bytes + 4 * page_size]
    return keys.view(draw.dtype).unflatten(1, (page_size, draw.dim)), scales.view(torch.float32)


def relaid(tensor: Tensor | None, *strides: int, offset: int = 0) -> Tensor:
    """Copy a tensor under other strides, with stale bytes before and between its values."""
    assert tensor is not None
    layout = Layout(tuple(tensor.shape), strides or tensor.stride())
    memory = torch.full(((offset + layout.extent) * tensor.itemsize,), STALE, dtype=torch.uint8)
    return memory.view(tensor.dtype).as_strided(layout.shape, layout.strides, offset).copy_(tensor)


def _in_windows(call: ScoreCall, columns: int) -> Tensor:
    start, end = bounds(call, *shape_of(call), torch.device("cpu"))
    column = torch.arange(columns)
    return (column >= start[:, None]) & (column < end[:, None])
