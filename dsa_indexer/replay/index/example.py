"""The built-in example."""

import torch

from dsa_indexer.capture.layout import aligned_bytes
from dsa_indexer.capture.recording import Recording
from dsa_indexer.ops.calls import IndexCall

_HEADS, _DIM, _PAGE_SIZE, _PAGES_PER_REQUEST = 64, 128, 64, 128
_LENGTHS = (8192, 6000, 4100, 3000)
_K = 512


def example() -> Recording:
    """Four requests of a decode step, on an FP8 cache in which a page holds its keys and then their scales."""
    chance, rows, fp8 = torch.Generator().manual_seed(0), len(_LENGTHS), torch.float8_e4m3fn
    pages, key_bytes = rows * _PAGES_PER_REQUEST, _PAGE_SIZE * _DIM
    cache = aligned_bytes(pages * (key_bytes + 4 * _PAGE_SIZE), torch.device("cpu")).view(pages, -1)
    keys = cache[:, :key_bytes].unflatten(1, (_PAGE_SIZE, _DIM)).view(fp8)
    call = IndexCall(
        queries=torch.randn(rows, _HEADS, _DIM, generator=chance).to(fp8),
        keys=keys.copy_(torch.randn(keys.shape, generator=chance)),
        weights=torch.randn(rows, _HEADS, generator=chance),
        seq_lens=torch.tensor(_LENGTHS, dtype=torch.int32),
        k=_K,
        key_scales=cache[:, key_bytes:].view(torch.float32).uniform_(0.5, 1.5, generator=chance),
        key_table=torch.randperm(pages, generator=chance, dtype=torch.int32).view(rows, -1),
    )
    return Recording.with_dense_outputs(call)
