"""Arguments that no kernel may trust, for any operator's cases."""

import random

import torch
from torch import Tensor

INT32 = torch.iinfo(torch.int32)
INT64 = torch.iinfo(torch.int64)
INDEX_DTYPES = (torch.int32, torch.int64)


def scattered(table: Tensor, chance: random.Random, dtype: torch.dtype, wild: float = 0.3) -> tuple[Tensor, Tensor]:
    """Put a table's rows anywhere in a taller one, and return it with strided `requests` that name them.

    A share `wild` of the requests names no row. The other rows hold negative numbers, which name no key's page and
    give no valid slot.
    """
    height = 2 * len(table) + 1
    named = chance.sample(range(height), len(table))
    taller = table.new_full((height, table.shape[1]), -7)
    taller[named] = table
    outside = [-1, -height, height, INT32.min, INT32.max]
    if dtype is torch.int64:  # some would name a row if they were cut to 32 bits
        outside += [2**32, 1 - 2**32, INT64.min, INT64.max]
    entries = [[height, chance.choice(outside) if chance.random() < wild else row] for row in named]
    return taller, torch.tensor(entries, dtype=dtype, device=table.device).view(-1, 2)[:, 1]


def wild_windows(cols: int, dtype: torch.dtype, device: torch.device | str = "cpu") -> tuple[Tensor, Tensor]:
    """Make every pair of a wild start and a length that counts from it. Some of their sums wrap to sane ends."""
    bounds = [INT32.min, -3, 0, 5, cols // 2, cols - 5, cols, INT32.max]
    if dtype is torch.int64:
        bounds += [INT64.min, 9 - 2**32, 2**32 + 5, INT64.max]
    each = torch.tensor(bounds, dtype=dtype, device=device)
    starts, lengths = torch.cartesian_prod(each, each).unbind(1)
    return starts, lengths
