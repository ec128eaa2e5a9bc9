"""The requests of one step, and random tensors for them in the servers' layouts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
DIM = 128
POOL = 4  # tokens of a key, in all of these models but V4.1
PAGE_SIZE = 64
HIDDEN = 64  # so that the projections take next to no time


class Layer(NamedTuple):
    """One layer of a model, ready for one step."""

    run: Callable[[], Tensor]  # returns each row's slots
    records: Any  # the tensors that depend on the requests' lengths, or objects that hold them


class Batch(NamedTuple):
    """What a layer is built for. Equal batches but for their lengths get the same weights, queries and keys."""

    requests: list[tuple[int, int]]  # the length of each in tokens, and how many of those are new
    longest: int  # the tokens that a table has room for
    device: str
    is_decode: bool
    k: int = 512
    blocks: int = 2048
    is_exact: bool = False  # small integers, so that no scorer's sum rounds

    @property
    def rows(self) -> int:
        return sum(new for _, new in self.requests)

    @property
    def lengths(self) -> list[int]:
        return [length for length, _ in self.requests]

    @property
    def counts(self) -> list[int]:
        return [new for _, new in self.requests]

    @property
    def drafts(self) -> int:
        return max(self.counts) - 1 if self.is_decode else 0

    def ints(self, values: Any) -> Tensor:
        return torch.as_tensor(values, dtype=torch.int32, device=self.device)

    def owners(self) -> Tensor:
        """Return each row's request."""
        return self.ints([request for request, new in enumerate(self.counts) for _ in range(new)])

    def positions(self) -> Tensor:
        return self.ints([place for length, new in self.requests for place in range(length - new, length)]).long()

    def bounds(self) -> Tensor:
        """Return where each request's rows begin, and where the last one's end."""
        return self.ints([0, *self.counts]).cumsum(0, dtype=torch.int32)

    def vectors(self, *shape: int, dtype: torch.dtype = FP8) -> Tensor:
        if self.is_exact:
            return torch.randint(-1, 2, shape, device=self.device).to(dtype)
        return torch.randn(shape, dtype=torch.bfloat16, device=self.device).to(dtype)

    def weights(self, heads: int) -> Tensor:
        if self.is_exact:
            return torch.randint(1, 4, (self.rows, heads), device=self.device).float()
        return torch.randn(self.rows, heads, device=self.device) / heads

    def table(self, page_tokens: int) -> Tensor:
        """Return a row of shuffled pages for each request. None has page 0, which the servers keep for padding."""
        pages = -(-self.longest // page_tokens)
        return self.ints(1 + torch.randperm(len(self.requests) * pages)).view(-1, pages)

    def fp8_cache(self, table: Tensor, page_size: int) -> Tensor:
        """Return pages of bytes, each with all its keys and then all their scales."""
        pages = table.numel() + 1
        scales = torch.rand(pages, page_size, device=self.device) + 0.5
        return torch.cat([self.vectors(pages, page_size * DIM).view(torch.uint8), scales.view(torch.uint8)], 1)
