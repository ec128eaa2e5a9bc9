"""A kernel that is launched as a programmatic dependent, and reads our output before its own wait, sees all of it."""

import functools

import cutlass
import cutlass.cute as cute
import pytest
import torch
from score_calls import packed

from dsa_indexer import index, score, top_k

K, THREADS = 2048, 32


@cute.kernel
def copy_at_once(source: cute.Tensor, target: cute.Tensor):
    row, column = cute.arch.block_idx()[0], cute.arch.thread_idx()[0]
    target[row, column] = source[row, source.shape[1] - 1 - column]


@cute.jit
def launch(source: cute.Tensor, target: cute.Tensor, stream):
    copy_at_once(source, target).launch(
        grid=[source.shape[0], 1, 1], block=[THREADS, 1, 1], use_pdl=True, stream=stream
    )


@functools.cache
def impatient_reader():
    source, target = (
        cute.runtime.make_fake_tensor(cutlass.Int32, (cute.sym_int(), cute.sym_int()), (cute.sym_int(), 1))
        for _ in range(2)
    )
    stream = cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True)
    return cute.compile(launch, source, target, stream, options="--enable-tvm-ffi")


def selecting(rows, cols):
    return functools.partial(top_k, torch.randn(rows, cols, device="cuda"), None, K), (rows, K), torch.int32


def indexing(rows, cols):
    return functools.partial(index, **packed("cuda", rows=rows, cols=cols), k=K), (rows, K), torch.int32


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
        lambda: impatient_reader()(words, seen),
    ]
    for step in steps:
        step()
    back_to_back(*steps)
    assert torch.equal(seen, words[:, -THREADS:].flip(1))
