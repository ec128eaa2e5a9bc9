"""A kernel that is launched as a programmatic dependent, and reads our output before its own wait, sees all of it."""

import functools

import pytest
import torch
from pdl_kernels import THREADS, read_at_once
from score_calls import packed

from dsa_indexer import index, score, top_k

K = 2048


def selecting(rows, cols):
    return functools.partial(top_k, torch.randn(rows, cols, device="cuda"), None, K), (rows, K), torch.int32


def indexing(rows, cols):
    return functools.partial(index, **packed("cuda", rows=rows, cols=cols), k=K), (rows, K), torch.int32


def indexing_short_rows(rows, cols):
    """The fused kernels have nothing to do, and must still end after `top_k`."""
    arguments = packed("cuda", rows=rows, cols=cols)
    arguments["seq_lens"] = arguments["starts"] + 10_000
    return functools.partial(index, **arguments, k=K), (rows, K), torch.int32


def scoring(rows, cols):
    arguments = packed("cuda", rows=rows, cols=cols) | {"seq_lens": None, "starts": None}
    return functools.partial(score, **arguments), (rows, cols), torch.float32


@pytest.mark.parametrize(
    ("make", "rows", "cols"),
    [
        (selecting, 8, 4000),
        (selecting, 8, 16_000),
        (selecting, 100, 100_000),
        (selecting, 2, 500_000),
        (indexing, 8, 20_000),
        (indexing, 256, 2**17),
        (indexing, 2000, 20_000),
        (indexing_short_rows, 32, 2**20),
        (scoring, 64, 20_000),
    ],
)
def test_the_next_kernel_sees_the_whole_output(make, rows, cols, arch, back_to_back):
    if arch in ("sm_80", "sm_86", "sm_89"):
        pytest.skip("dependent launch begins with SM90")
    call, shape, dtype = make(rows, cols)
    out = torch.empty(shape, dtype=dtype, device="cuda")
    words, seen = out.view(torch.int32), torch.zeros(rows, THREADS, dtype=torch.int32, device="cuda")
    steps = [
        functools.partial(words.fill_, -7),
        functools.partial(call, out=out),
        functools.partial(read_at_once, words, seen),
    ]
    for step in steps:
        step()
    back_to_back(*steps)
    assert torch.equal(seen, words[:, -THREADS:].flip(1))
