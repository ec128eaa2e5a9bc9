"""Seeded raw material for the cases: scores of a kind, and sizes that matter to the binaries under test."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor

from dsa_indexer.kernels.top_k.config import TopKConfig


class Draw:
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
        """Lengths above k that every variant holds in shared memory at one end, and streams at the other."""
        held = {config.resident_capacity - 3 for config in self.configs}
        lengths = {k + k // 4 + 3, 3 * k + 50, *held, 3 * max(self.longest_resident, k) + 37}
        return sorted(length for length in lengths if length > k)

    def capacities(self) -> list[int]:
        """Every size at which one of the variants' buffers is just full."""
        sizes = set()
        for config in self.configs:
            sizes |= {config.resident_capacity, config.candidate_capacity, config.finalist_capacity}
            sizes |= {config.spill_capacity, config.candidate_capacity + config.spill_capacity}
        return sorted(size for size in sizes if size > 1)

    def indices(self, values: Sequence[int], dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self.device)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        """int32, from `low` up to but not including `high`."""
        return torch.randint(low, high, shape, dtype=torch.int32, device=self.device, generator=self._generator)

    def bell(self, *shape: int, mean: float = -2.5, scale: float = 1.0) -> Tensor:
        """By default shaped like real indexer scores."""
        return (torch.randn(shape, device=self.device, generator=self._generator) * scale + mean).to(self.dtype)

    def full(self, count: int, value: float) -> Tensor:
        return torch.full((count,), value, dtype=self.dtype, device=self.device)

    def among(self, count: int, *values: float) -> Tensor:
        return torch.tensor(values, dtype=self.dtype, device=self.device)[self.integers(0, len(values), count)]

    def neighbours(self, count: int, first: float) -> Tensor:
        """Consecutive floats from `first` away from zero. A 16-bit dtype has few in one bin, so those repeat."""
        steps = torch.arange(count, device=self.device) % (2**20 if self.dtype is torch.float32 else 8)
        return (self.full(count, first).view(self._bits) + steps.to(self._bits)).view(self.dtype)

    def any_bits(self, count: int) -> Tensor:
        """Uniform over the bit patterns, so with subnormals, huge scores and NaN."""
        return self.integers(0, 256, count * self.dtype.itemsize).byte().view(self.dtype)

    def nans(self, count: int) -> Tensor:
        """Both signs and all payloads."""
        exponent = self.full(count, torch.inf).view(self._bits)
        return (self.any_bits(count).view(self._bits) | exponent | 1).view(self.dtype)

    def shuffled(self, *parts: Tensor) -> Tensor:
        row = torch.cat(parts)
        return row[torch.randperm(len(row), device=self.device, generator=self._generator)]

    def garbage(self, rows: int, cols: int, stride: int, offset: int = 0) -> Tensor:
        """Scores that would all win if they were read, in a storage that ends with the last of them."""
        storage = self.full(offset + max(rows - 1, 0) * stride + cols, torch.nan)
        storage[1::3], storage[2::3] = torch.inf, self.largest
        return storage.as_strided((rows, cols), (stride, 1), offset)
