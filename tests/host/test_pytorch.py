"""The custom op, torch.compile and autograd."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from dsa_indexer import top_k
from dsa_indexer.ops.calls import TopKCall

K = 48
SHAPES = [(6, 300), (10, 77), (4, 1025)]


@pytest.fixture(autouse=True)
def _forget_compiled_functions():
    torch.compiler.reset()


def inputs(rows, cols, device, requires_grad=False):
    """Scores, and the lengths and pages of `rows // 2` requests. The first request is shorter than k."""
    lengths = torch.randint(K, cols + 1, (rows // 2,), dtype=torch.int32)
    lengths[0] = 9
    pages = torch.randperm(rows // 2 * (cols // 8 + 1), dtype=torch.int32).view(rows // 2, -1).clone()
    return torch.randn(rows, cols, device=device, requires_grad=requires_grad), lengths.to(device), pages.to(device)


def plain(scores, lengths, pages):
    return top_k(scores * 2, lengths, K, next_n=2, deterministic=True).indices + 1


def paged(scores, lengths, pages):
    starts = torch.arange(len(scores), device=scores.device)
    options = {"starts": starts, "offsets": -starts, "page_table": pages, "page_size": 8, "deterministic": True}
    return tuple(top_k(scores, lengths, K, next_n=2, return_values=True, return_counts=True, **options))


def strided(scores, lengths, pages):
    return top_k(scores[:, 3:], lengths, K, next_n=2, deterministic=True, return_values=True)[:2]


def into_buffers(scores, lengths, pages, indices, values, counts):
    buffers = {"out": indices[:, 4 : 4 + K], "out_values": values, "out_counts": counts}
    return top_k(scores, lengths, K, next_n=2, deterministic=True, **buffers).indices * 2


def compile_counting(function, backend="aot_eager"):
    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, backend=counter, fullgraph=True, dynamic=True), counter


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("overload", ["into", "functional"])
@pytest.mark.parametrize("everything", [False, True])
def test_opcheck(device, everything, overload):
    scores, lengths, pages = inputs(6, 300, device)
    call = TopKCall(scores, lengths, K, next_n=2, deterministic=True)
    buffers = [lengths.new_zeros(6, K), None, None]
    if everything:
        call = call._replace(starts=lengths.new_ones(6), offsets=lengths.new_ones(6), page_table=pages, page_size=8)
        buffers[1:] = scores.new_zeros(6, K), lengths.new_zeros(6)
    workspace = scores.new_zeros(16, dtype=torch.uint8) if everything else None
    if everything:
        call = call._replace(requests=lengths.new_tensor([2, 0, 5]), relative="both", drop_masked=True)
    arguments = {
        "into": (*call, *buffers, lengths.new_zeros(6, K) if everything else None, workspace),
        "functional": (*call, everything, everything),
    }
    verdicts = torch.library.opcheck(getattr(torch.ops.dsa_indexer.top_k, overload), arguments[overload])
    assert set(verdicts.values()) == {"SUCCESS"}


@pytest.mark.parametrize(("function", "backend"), [(plain, "aot_eager"), (paged, "aot_eager"), (strided, "inductor")])
def test_one_graph_serves_every_shape(device, function, backend):
    compiled, counter = compile_counting(function, backend)
    for shape in SHAPES:
        arguments = inputs(*shape, device)
        assert_same(compiled(*arguments), function(*arguments))
    assert counter.frame_count == 1


def test_compiled_calls_fill_the_callers_buffers(device):
    compiled, counter = compile_counting(into_buffers)
    for rows, cols in SHAPES:
        scores, lengths, pages = inputs(rows, cols, device)
        ours = [lengths.new_full((rows, K + 8), -7), scores.new_zeros(rows, K), lengths.new_zeros(rows)]
        eager = [buffer.clone() for buffer in ours]
        assert_same(compiled(scores, lengths, pages, *ours), into_buffers(scores, lengths, pages, *eager))
        assert_same(ours, eager)
    assert counter.frame_count == 1


def test_k_may_be_dynamic(device):
    compiled, counter = compile_counting(lambda scores, k: top_k(scores, None, k, deterministic=True).indices)
    scores = torch.randn(6, 300, device=device)
    for k in (17, 40, 33):
        assert_same(compiled(scores, k).long(), scores.topk(k).indices.sort().values)
    assert counter.frame_count == 1


def test_compiled_values_carry_gradients(device):
    compiled, counter = compile_counting(paged)
    for rows, cols in SHAPES:
        arguments = inputs(rows, cols, device, requires_grad=True)
        ours, eager = compiled(*arguments), paged(*arguments)
        assert_same(ours, eager)
        upstream = torch.randn(rows, K, device=device)
        assert_same(*(torch.autograd.grad(values, arguments[0], upstream) for _, values, _ in (ours, eager)))
    assert counter.frame_count == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gradients_are_those_of_torch_topk(device, dtype):
    distinct = torch.rand(5, 200).argsort() - 100  # exact in bf16, so there are no ties
    scores = distinct.to(device, dtype).requires_grad_()
    ours, theirs = top_k(scores, None, K, return_values=True).values, scores.topk(K).values
    assert_same(*(torch.autograd.grad(values.float().square().sum(), scores) for values in (ours, theirs)))


def test_padding_and_columns_outside_the_window_get_no_gradient(device):
    scores = torch.randn(2, 10, device=device, requires_grad=True)
    starts, ends = torch.tensor([[2, 0], [5, 0]], device=device)
    top_k(scores, ends, K, starts=starts, return_values=True).values.backward(torch.ones(2, K, device=device))
    assert scores.grad.tolist() == [[0, 0, 1, 1, 1, 0, 0, 0, 0, 0], [0] * 10]


def test_asking_for_gradients_changes_no_output(device):
    scores, lengths, pages = inputs(6, 300, device, requires_grad=True)
    assert_same(paged(scores, lengths, pages), paged(scores.detach(), lengths, pages))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("wrap", [torch.nn.Parameter, torch.Tensor.requires_grad_])
def test_scores_that_require_gradients_in_every_grad_mode(device, mode, wrap):
    scores = wrap(torch.randn(4, 300, device=device))
    with mode():
        result = top_k(scores, None, K, deterministic=True, return_values=True)
    assert_same(result.indices.long(), scores.topk(K).indices.sort().values)
    assert result.values.requires_grad == (mode is torch.enable_grad)


def test_export_keeps_the_op():
    class Select(torch.nn.Module):
        def forward(self, scores, lengths):
            return top_k(scores, lengths, K).indices

    rows = torch.export.Dim.DYNAMIC
    example = torch.randn(6, 300), torch.full((6,), 200)
    program = torch.export.export(Select(), example, dynamic_shapes=({0: rows, 1: rows}, {0: rows}))
    arguments = torch.randn(9, 100), torch.randint(0, 100, (9,))
    assert "dsa_indexer.top_k" in str(program.graph)
    assert_same(program.module()(*arguments), Select()(*arguments))
