"""Seeded raw material for the cases of `top_k`: scores, sizes that matter to the binaries, and styles of call."""

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_indexer.kernels.top_k.config import TopKConfig
from dsa_indexer.ops.calls import TopKCall
from dsa_indexer.ops.top_k.reference import top_k_windows


class Style(NamedTuple):
    """One way to ask for a selection: a layout of the scores, a kind of window, and output options."""

    deterministic: bool = False
    ties: str = "first"
    windows: bool = False
    misaligned: bool = False
    index_dtype: torch.dtype = torch.int32
    strided_indices: bool = False
    compress_ratio: int = 1
    offsets: bool = False
    page_size: int | None = None


PLAIN = Style()
WINDOWED = Style(deterministic=True, windows=True, misaligned=True, index_dtype=torch.int64)
PAGED = Style(deterministic=True, ties="last", strided_indices=True, compress_ratio=4, offsets=True, page_size=48)
RAGGED = Style(ties="last", windows=True, misaligned=True, offsets=True)


class TopKDraw:
    """Builds tensors on `device` for `configs`, which share a dtype and a `max_k`."""

    def __init__(self, configs: Sequence[TopKConfig], device: torch.device | str, seed: str) -> None:
        self.configs = configs
        self.device = torch.device(device)
        self.dtype: torch.dtype = getattr(torch, configs[0].dtype)
        self.max_k = configs[0].max_k
        self.largest = torch.finfo(self.dtype).max
        self.longest_resident = max(config.resident_capacity for config in configs)
        self.random = random.Random(seed)
        self._generator = torch.Generator(self.device).manual_seed(self.random.getrandbits(63))
        self._bits = torch.int32 if self.dtype is torch.float32 else torch.int16

    def row_lengths(self, k: int) -> list[int]:
        """List lengths above k, from one that every variant holds in shared memory to one that each streams."""
        held = {config.resident_capacity - 3 for config in self.configs}
        lengths = {k + k // 4 + 3, 3 * k + 50, *held, 3 * max(self.longest_resident, k) + 37}
        return sorted(length for length in lengths if length > k)

    def capacities(self) -> list[int]:
        """List every size at which one of the variants' buffers is just full."""
        sizes = set()
        for config in self.configs:
            sizes |= {config.resident_capacity, config.candidate_capacity, config.finalist_capacity}
            sizes |= {config.spill_capacity, config.candidate_capacity + config.spill_capacity}
        return sorted(size for size in sizes if size > 1)

    def indices(self, values: Sequence[int], dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self.device)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        """Draw int32 values from `low` up to but not including `high`."""
        return torch.randint(low, high, shape, dtype=torch.int32, device=self.device, generator=self._generator)

    def bell(self, *shape: int, mean: float = -2.5, scale: float = 1.0) -> Tensor:
        """Draw normal scores, which by default are shaped like a real indexer's."""
        return (torch.randn(shape, device=self.device, generator=self._generator) * scale + mean).to(self.dtype)

    def full(self, count: int, value: float) -> Tensor:
        return torch.full((count,), value, dtype=self.dtype, device=self.device)

    def among(self, count: int, *values: float) -> Tensor:
        """Draw each score from among `values`."""
        return torch.tensor(values, dtype=self.dtype, device=self.device)[self.integers(0, len(values), count)]

    def neighbours(self, count: int, first: float) -> Tensor:
        """Count consecutive floats from `first` away from zero. A 16-bit dtype has few in a bin, so they repeat."""
        steps = torch.arange(count, device=self.device) % (2**20 if self.dtype is torch.float32 else 8)
        return (self.full(count, first).view(self._bits) + steps.to(self._bits)).view(self.dtype)

    def any_bits(self, count: int) -> Tensor:
        """Draw uniformly from all bit patterns, so with subnormals, huge scores and NaN."""
        return self.integers(0, 256, count * self.dtype.itemsize).byte().view(self.dtype)

    def nans(self, count: int) -> Tensor:
        """Draw NaN of both signs and any payload."""
        exponent = self.full(count, torch.inf).view(self._bits)
        return (self.any_bits(count).view(self._bits) | exponent | 1).view(self.dtype)

    def shuffled(self, *parts: Tensor) -> Tensor:
        row = torch.cat(parts)
        return row[torch.randperm(len(row), device=self.device, generator=self._generator)]

    def garbage(self, rows: int, cols: int, stride: int, offset: int = 0) -> Tensor:
        """Make scores that would all win if they were read, in a storage that ends with the last of them."""
        storage = self.full(offset + max(rows - 1, 0) * stride + cols, torch.nan)
        storage[1::3] = torch.inf
        storage[2::3] = self.largest
        return storage.as_strided((rows, cols), (stride, 1), offset)


def tour(draw: TopKDraw) -> list[tuple[Style, int]]:
    """List styles that between them use every option, each with its own k: the largest, an odd one, and so on."""
    ks = (draw.max_k, draw.max_k * 11 // 16 + 1, draw.max_k - 1, draw.random.randint(1, min(draw.max_k, 40)))
    return list(zip((PLAIN, WINDOWED, PAGED, RAGGED), ks, strict=True))


def pack(draw: TopKDraw, rows: Sequence[Tensor], k: int, style: Style) -> TopKCall:
    """Make a call whose windows hold `rows`, with garbage all around them."""
    starts = [draw.random.randrange(41) if style.windows else 0 for _ in rows]
    ends = [start + len(row) for start, row in zip(starts, rows, strict=True)]
    scores = _buffer(draw, len(rows), max(ends), style)
    for index, (row, start, end) in enumerate(zip(rows, starts, ends, strict=True)):
        scores[index, start:end] = row
    tokens = [end * style.compress_ratio + draw.random.randrange(style.compress_ratio) for end in ends]
    call = TopKCall(scores, _indices(draw.indices(tokens), style), k, compress_ratio=style.compress_ratio)
    if style.windows:
        call = call._replace(starts=_indices(draw.indices(starts), style))
    return with_outputs(draw, call, style)


def with_outputs(draw: TopKDraw, call: TopKCall, style: Style) -> TopKCall:
    """Give `call` the style's order, ties, offsets and page table."""
    rows, cols = call.scores.shape
    call = call._replace(deterministic=style.deterministic, ties=style.ties)
    if style.offsets:
        call = call._replace(offsets=_indices(draw.integers(-5, 200, rows), style))
    if style.page_size:  # some offset columns lie before the table and some past it
        table = draw.integers(0, 2**30 // style.page_size, rows // call.next_n, cols // style.page_size + 1)
        call = call._replace(page_table=_indices(table, style), page_size=style.page_size)
    return call


def surround(draw: TopKDraw, call: TopKCall, *, padding: int = 0, offset: int = 0) -> TopKCall:
    """Copy the windows of `call` into a slice of a buffer that is full of garbage."""
    rows, cols = call.scores.shape
    start, end = top_k_windows(call)
    column = torch.arange(cols, device=draw.device)
    scores = draw.garbage(rows, cols, cols + padding, offset)
    scores.copy_(call.scores.where((column >= start[:, None]) & (column < end[:, None]), scores))
    return call._replace(scores=scores)


def _buffer(draw: TopKDraw, rows: int, cols: int, style: Style) -> Tensor:
    if style.misaligned:  # an odd stride gives the rows every alignment
        return draw.garbage(rows, cols, (cols + 2) | 1, offset=draw.random.randint(1, 7))
    cols = 64 * math.ceil(cols / 64)
    return draw.garbage(rows, cols, cols)


def _indices(tensor: Tensor, style: Style) -> Tensor:
    tensor = tensor.to(style.index_dtype)
    return torch.stack([~tensor, tensor], dim=-1)[..., 1] if style.strided_indices else tensor
