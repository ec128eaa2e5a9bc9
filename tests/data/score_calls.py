"""Small calls of `score`, and its contract in plain Python. The default model needs three binaries on an H100."""

import math

import torch

FP8 = torch.float8_e4m3fn


def packed(device, rows=6, cols=70, dtype=FP8, heads=64, dim=128):
    starts = torch.randint(0, cols // 3 + 1, (rows,), dtype=torch.int32)
    arguments = {
        "queries": torch.randn(rows, heads, dim).to(dtype),
        "keys": torch.randn(cols, dim).to(dtype),
        "weights": torch.randn(rows, heads),
        "seq_lens": torch.randint(2 * cols // 3, cols + 1, (rows,), dtype=torch.int32),
        "key_scales": torch.rand(cols) + 0.5,
        "starts": starts,
    }
    return {name: tensor.to(device) for name, tensor in arguments.items()}


def paged(device, batch=3, next_n=2, width=2, page_size=64, **model):
    """`width` is the table's."""
    pages = batch * width + 1
    arguments = packed(device, batch * next_n, pages * page_size, **model)
    del arguments["starts"]
    return arguments | {
        "keys": arguments["keys"].unflatten(0, (pages, page_size)),
        "key_scales": arguments["key_scales"].view(pages, page_size),
        "key_table": torch.randperm(pages)[1:].view(batch, width).to(device, torch.int32),
        "seq_lens": torch.randint(width * page_size // 2, width * page_size + 1, (batch,)).to(device, torch.int32),
        "next_n": next_n,
    }


def stated(queries, keys, weights, seq_lens, key_scales=None, key_table=None, starts=None, next_n=1, compress_ratio=1):
    """One score at a time, in fp64 on the CPU."""
    queries, keys = (each.cpu().float().double() for each in (queries, keys))
    weights = torch.ones(queries.shape[:2]) if weights is None else weights.cpu()
    scales = (torch.ones(keys.shape[:-1]) if key_scales is None else key_scales.cpu()).double()
    rows, cols = len(queries), len(keys) if key_table is None else key_table.shape[1] * keys.shape[1]
    scores = torch.full((rows, cols), -math.inf, dtype=torch.float64)
    for row in range(rows):
        if seq_lens is None:
            end = cols
        elif seq_lens.dim() == 1:
            end = (int(seq_lens[row // next_n]) - next_n + row % next_n + 1) // compress_ratio
        else:
            end = int(seq_lens.flatten()[row]) // compress_ratio
        pages = None if key_table is None else key_table[row // (rows // len(key_table))].tolist()
        for column in range(0 if starts is None else max(int(starts[row]), 0), min(end, cols)):
            place = column if pages is None else (pages[column // keys.shape[1]], column % keys.shape[1])
            if pages is None or 0 <= place[0] < len(keys):
                scores[row, column] = scales[place] * (weights[row] * (queries[row] @ keys[place]).relu()).sum()
    return scores


def assert_scores(found, expected):
    """Infinities and NaNs must match. The reference rounds once, and the kernel has the contract's tolerance."""
    finite = expected[expected.isfinite()].abs()
    tolerance = (1e-3 if found.is_cuda else 1e-7) * (float(finite.max()) if len(finite) else 0)
    assert found.dtype == torch.float32
    torch.testing.assert_close(found.cpu().double(), expected, rtol=0, atol=tolerance, equal_nan=True)
