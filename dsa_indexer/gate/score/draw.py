"""Seeded raw material for the cases. It is made on the host, so every device sees the same inputs."""

import math
import random
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dsa_indexer.kernels.score.config import ScoreConfig
from dsa_indexer.ops.calls import ScoreCall

_DISTINCT_VECTORS = 4099  # more are picked from among these, which is quicker than making them


class Draw:
    """Builds calls for `configs`, which serve one model. `small` asks for few tiles, as a sanitizer needs."""

    def __init__(self, configs: Sequence[ScoreConfig], heads: int, device: str, seed: str, small: bool = False) -> None:
        self.configs, self.heads, self.device, self.small = configs, heads, device, small
        self.dtype: torch.dtype = getattr(torch, configs[0].dtype)
        self.dim = configs[0].dim
        self.row_tile = max(config.warpgroups * config.query_tile_rows for config in configs)  # the tallest
        self.random = random.Random(f"{seed} {self.dtype} {self.dim} {heads}")
        self._generator = torch.Generator().manual_seed(self.random.getrandbits(63))

    def call(
        self, lengths: Any, cols: int, normal: bool = False, heads: int | None = None, **options: Any
    ) -> ScoreCall:
        """Packed keys. Unless `normal`, it has small integers and scales that are powers of two, so no sum rounds.

        Args:
            lengths: As `seq_lens`. Each entry of its first dimension is a request, and gets pages of its own.
        """
        seq_lens, heads = self.indices(lengths), heads or self.heads
        rows = seq_lens.numel() * (options.get("next_n", 1) if seq_lens.dim() == 1 else 1)
        if "starts" in options:
            options["starts"] = self.indices(options["starts"])
        queries, keys = self.vectors(rows, heads, normal=normal), self.vectors(cols, normal=normal)
        scales = 0.5 + torch.rand(cols, generator=self._generator) if normal else 2.0 ** self.integers(-3, 4, cols)
        return ScoreCall(queries, keys, self.numbers(rows, heads, normal=normal), seq_lens, scales, **options)

    def vectors(self, *shape: int, normal: bool = False) -> Tensor:
        count = math.prod(shape)
        made = self.numbers(min(count, _DISTINCT_VECTORS), self.dim, normal=normal).to(self.dtype)
        if count > len(made):
            made = made.view(torch.int64)[self.integers(0, len(made), count)].view(self.dtype)
        return made.view(*shape, self.dim)

    def numbers(self, *shape: int, normal: bool = False) -> Tensor:
        """fp32. The integers are so small that a product of two vectors fits the 14 bits that Hopper gives FP8."""
        return torch.randn(shape, generator=self._generator) if normal else self.integers(-3, 4, *shape).float()

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        """From `low` up to but not including `high`."""
        return torch.randint(low, high, shape, generator=self._generator)

    def permutation(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self._generator)

    def indices(self, values: Any) -> Tensor:
        """As int32 or int64, by chance if both hold them."""
        wide = torch.as_tensor(values, dtype=torch.int64)
        return wide.int() if self.random.random() < 0.7 and torch.equal(wide.int().long(), wide) else wide
