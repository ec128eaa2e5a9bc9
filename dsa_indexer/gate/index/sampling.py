"""Which columns the fused kernels sample, for inputs that are built against them."""

import torch
from torch import Tensor

from dsa_indexer.ops.index.launch import SPARSITY

_GOLDEN_RATIO = 0x9E3779B9


def sampled(cols: int, device: torch.device | str = "cpu") -> Tensor:
    """A mask. It repeats `scatter` of kernels/primitives/ptx.py, and tests/gpu/test_fused.py shows that they agree."""
    run, offset = (each(torch.arange(cols, device=device), SPARSITY) for each in (torch.floor_divide, torch.remainder))
    hashed = run * _GOLDEN_RATIO % 2**32
    return ((hashed ^ hashed >> 15) * _GOLDEN_RATIO % 2**32) * SPARSITY >> 32 == offset
