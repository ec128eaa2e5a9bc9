"""The drop-in beside cuDNN's own kernels, where nvidia-cudnn-frontend is installed, and on cuDNN's stream handles."""

import pytest
import torch
from cuda.bindings.driver import CUstream

from dsa_indexer.compat.cudnn import IndexerTopK, compactify_wrapper, indexer_top_k_wrapper, local_to_global_wrapper

ROWS, COLS, K = 12, 4096, 512


def cudnn_module(name):
    return pytest.importorskip(f"cudnn.deepseek_sparse_attention.indexer_top_k.{name}")


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def cudnn_top_k(scores, lengths, next_n, starts, **options):
    kernel = cudnn_module("indexer_top_k_decode_varlen")
    compiled = kernel.compile_topk_kernel(scores.dtype, ROWS, COLS, K, next_n, has_starts=starts is not None, **options)
    indices, values = lengths.new_empty(ROWS, K), scores.new_empty(ROWS, K)
    scratch = lengths.new_empty(ROWS, kernel.buffer_numbers(scores.dtype), COLS)
    kernel.launch_topk_kernel(compiled, scores, lengths, indices, values, scratch, next_n, starts=starts)
    return indices, values


def by_column(indices, values):
    ordered, order = indices.sort(stable=True)
    return ordered, values.gather(1, order)


@pytest.mark.parametrize(
    ("dtype", "next_n", "has_starts", "tie_break", "deterministic"),
    [
        (torch.float32, 2, False, 0, False),
        (torch.float32, 1, True, 1, False),
        (torch.float32, 1, False, 2, False),
        (torch.float32, 2, True, 0, True),
        (torch.bfloat16, 2, True, 2, True),
    ],
)
def test_selection(dtype, next_n, has_starts, tie_break, deterministic):
    scores = (torch.randn(ROWS, COLS, device="cuda") * 8).round().to(dtype)  # ties at every cutoff, and both zeros
    lengths = ints([COLS, 1, K + 1, 2 * K, 3001, 100, 0, K - 1, K, 2 * K + 1, COLS - 1, 777][: ROWS // next_n])
    starts = ints([0, 37, 0, 5, 1, 2, 0, 0, 1000, 8, 3000, 200]) if has_starts else None
    options = {"tie_break": tie_break, "deterministic": deterministic}
    theirs = cudnn_top_k(scores, lengths, next_n, starts, **options)
    ours = tuple(indexer_top_k_wrapper(scores, lengths, K, next_n, starts=starts, **options))
    if not deterministic and tie_break:
        ours, theirs = by_column(*ours), by_column(*theirs)
    elif not deterministic:
        ours, theirs = ((indices < 0, values.sort().values) for indices, values in (ours, theirs))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_compactify():
    indices = torch.randint(-40, 60, (3, 5, 70), dtype=torch.int32, device="cuda")
    theirs = cudnn_module("compactify").compactify(indices)
    torch.testing.assert_close(tuple(compactify_wrapper(indices)), theirs, rtol=0, atol=0)


@pytest.mark.parametrize("packed", [False, True])
def test_local_to_global(packed):
    local = torch.randint(-3, 60, (3, 5, 72), dtype=torch.int32, device="cuda")
    arguments = (local.flatten(0, 1), 0, ints([0, 4, 4, 15]), ints([0, 60, 130, 200])) if packed else (local, 1000)
    theirs = cudnn_module("local_to_global_dsl").local_to_global(*arguments)
    torch.testing.assert_close(local_to_global_wrapper(*arguments)["indices"], theirs, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["side", "null", "legacy", "torch"])
def test_work_goes_to_the_given_stream(kind):
    """The scores are right only on that stream, and only late."""
    stream = torch.cuda.Stream() if kind in ("side", "torch") else torch.cuda.default_stream()
    handle = {"side": CUstream(stream.cuda_stream), "null": CUstream(0), "legacy": CUstream(1), "torch": stream}[kind]
    scores, lengths = torch.randn(ROWS, COLS, device="cuda"), ints([COLS] * ROWS)
    expected = indexer_top_k_wrapper(-scores, lengths, K, deterministic=True)["indices"]
    compactify_wrapper(expected)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
        scores.neg_()
    with torch.cuda.stream(torch.cuda.Stream()):
        indices, _ = indexer_top_k_wrapper(scores, lengths, K, stream=handle, deterministic=True)
        packed, _ = compactify_wrapper(indices, stream=handle)
    torch.cuda.synchronize()
    assert torch.equal(packed, expected)


def test_the_per_thread_stream_is_refused():
    with pytest.raises(ValueError, match="cudaStreamPerThread"):
        compactify_wrapper(ints([[1]]), stream=CUstream(2))


def test_a_compiled_plan_can_be_captured():
    scores, lengths = torch.zeros(ROWS, COLS, device="cuda"), ints([1] * ROWS)
    indices, graph = lengths.new_zeros(ROWS, K), torch.cuda.CUDAGraph()
    plan = IndexerTopK(scores, lengths, K, return_val=False, deterministic=True)
    plan.compile()
    with torch.cuda.graph(graph):
        plan.execute(scores, lengths, CUstream(torch.cuda.current_stream().cuda_stream), out_indices=indices)
    scores.copy_(torch.rand(ROWS, COLS).argsort())
    lengths.fill_(COLS)
    graph.replay()
    assert torch.equal(indices.long(), scores.topk(K).indices.sort().values)
