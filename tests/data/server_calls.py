"""A call on a cache as servers lay it out. It needs the same binaries as the built-in example."""

import torch

from dsa_indexer.capture.layout import aligned_bytes

FP8 = torch.float8_e4m3fn
PAGE_BYTES = 64 * (128 + 4)


def served(table, seq_lens, pages, page_stride=PAGE_BYTES + 16, device="cpu", next_n=1):
    """Only the table's pages are written, so that the others take no memory on the CPU."""
    buffer = aligned_bytes(32 + pages * page_stride, torch.device(device))[32:].view(pages, page_stride)
    for page in {page for entries in table for page in entries if 0 <= page < pages}:
        parts = torch.randn(64 * 128).to(FP8), torch.rand(64) + 0.5
        buffer[page, :PAGE_BYTES] = torch.cat([part.view(torch.uint8) for part in parts])
    rows = len(table) * next_n
    return {
        "queries": torch.randn(rows, 64, 128).to(FP8).to(device),
        "keys": buffer[:, : 64 * 128].unflatten(1, (64, 128)).view(FP8),
        "weights": torch.randn(rows, 64, device=device),
        "seq_lens": torch.tensor(seq_lens, dtype=torch.int32, device=device),
        "key_scales": buffer[:, 64 * 128 : PAGE_BYTES].view(torch.float32),
        "key_table": torch.tensor(table, device=device),
        "next_n": next_n,
    }
