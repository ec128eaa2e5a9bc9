"""What keeps gradients right: a fixed order wherever a call may be run again, and versions on reused buffers."""

import contextlib
import functools

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from dsa_indexer import capture, distributed, top_k
from dsa_indexer.compat import cudnn

ROWS, COLS, K = 4, 32768, 2048  # rows so long that the kernel's free order changes from launch to launch


@contextlib.contextmanager
def deterministic_algorithms():
    torch.use_deterministic_algorithms(True)
    try:
        with torch.inference_mode():
            yield
    finally:
        torch.use_deterministic_algorithms(False)


MODES = [torch.enable_grad, torch.no_grad, torch.inference_mode, deterministic_algorithms]
FIXED_IN_EACH_MODE = {None: [True] * 4, False: [False, False, False, True], True: [True] * 4}


@pytest.fixture
def orders(tmp_path):
    """Gives the mode of each launch so far, from its capture. The CPU's slots would not show it."""
    with capture.Recorder(tmp_path, keep=99):
        yield lambda: [capture.load(path)["deterministic"] for path in sorted(tmp_path.iterdir())]


def run_in_each_mode(function, *arguments):
    for mode in MODES:
        with mode():
            function(*arguments)


def as_it_is(function, scores):
    return function


def compiled(function, scores):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True)


def traced_for_inference(function, scores):
    with torch.inference_mode():
        return make_fx(function, tracing_mode="fake")(scores)


@pytest.mark.parametrize("prepare", [as_it_is, compiled, traced_for_inference])
@pytest.mark.parametrize("deterministic", FIXED_IN_EACH_MODE)
def test_the_order_follows_the_mode_that_a_call_runs_in(device, prepare, deterministic, orders):
    scores = torch.randn(2, 30, device=device)
    run_in_each_mode(
        prepare(lambda scores: top_k(scores, None, 4, deterministic=deterministic).indices, scores), scores
    )
    assert orders() == FIXED_IN_EACH_MODE[deterministic]


def test_the_default_is_none_in_the_function_and_the_drop_in(orders):
    scores, lengths, out = torch.randn(1, 30), torch.tensor([30]), torch.zeros(1, 4, dtype=torch.int32)
    plan = cudnn.IndexerTopK(scores, lengths, 4, return_val=False)
    for select in (top_k, cudnn.indexer_top_k_wrapper, lambda *arguments: plan(*arguments[:2], out_indices=out)):
        run_in_each_mode(select, scores, lengths, 4)
    assert orders() == FIXED_IN_EACH_MODE[None] * 3


def test_the_default_is_none_for_a_shards_own_selection(orders, monkeypatch):
    """The second selection, among all shards' candidates, is always deterministic."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        run_in_each_mode(lambda: distributed.top_k(torch.randn(1, 30), None, 4, sharding=distributed.Contiguous(0)))
    finally:
        torch.distributed.destroy_process_group()
    assert (orders()[::2], orders()[1::2]) == (FIXED_IN_EACH_MODE[None], [True] * 4)


@pytest.mark.parametrize("prepare", [as_it_is, compiled])
def test_values_that_carry_gradients_fix_the_order(prepare, orders):
    scores = torch.randn(2, 30, requires_grad=True)
    prepare(lambda scores: top_k(scores, None, 4, deterministic=False, return_values=True), scores)(scores)
    assert orders() == [True]


def gradient(function, scores, upstream):
    scores = scores.clone().requires_grad_()
    function(scores).backward(upstream)
    return scores.grad


def assert_each_slots_gradient_reaches_its_column(function, device):
    scores, upstream = torch.randn(ROWS, COLS, device=device), torch.randn(ROWS, K, device=device)
    columns = top_k(scores, None, K, deterministic=True).indices.long()
    for _ in range(3):
        assert torch.equal(gradient(function, scores, upstream), torch.zeros_like(scores).scatter(1, columns, upstream))


def gathered(scores):
    return scores.gather(1, top_k(scores.detach(), None, K).indices.long())


@pytest.mark.parametrize(("reentrant", "deterministic"), [(False, None), (False, False), (True, None)])
def test_values_that_leave_a_checkpoint(device, reentrant, deterministic):
    def values(scores):
        return top_k(scores * 1, None, K, deterministic=deterministic, return_values=True).values

    assert_each_slots_gradient_reaches_its_column(
        functools.partial(checkpoint, values, use_reentrant=reentrant), device
    )


@pytest.mark.parametrize("saved", [torch.ops.aten.gather.default, torch.ops.dsa_indexer.top_k.functional], ids=str)
def test_indices_alone_under_a_selective_checkpoint(device, saved):
    policy = functools.partial(create_selective_checkpoint_contexts, [saved])
    function = functools.partial(checkpoint, gathered, use_reentrant=False, context_fn=policy)
    assert_each_slots_gradient_reaches_its_column(function, device)


def test_a_compiled_checkpoint(device):
    function = compiled(lambda scores: checkpoint(gathered, scores, use_reentrant=False), None)
    assert_each_slots_gradient_reaches_its_column(function, device)


def test_reusing_a_saved_index_buffer_makes_backward_raise(device):
    scores, table = torch.randn(2, 30, device=device), torch.randn(30, 5, device=device, requires_grad=True)
    out = top_k(scores, None, 4).indices
    loss = torch.nn.functional.embedding(out, table).sum()
    top_k(-scores, None, 4, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("prepare", [as_it_is, compiled])
@pytest.mark.parametrize("where", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_buffer_gets_a_new_version(where, prepare):
    """On the CPU the reference's own copy would count."""
    scores = torch.randn(2, 30, device=where)
    buffers = {
        "out": scores.new_empty(2, 9, dtype=torch.int32)[:, :4],
        "out_values": scores.new_empty(2, 4),
        "out_counts": scores.new_empty(2, dtype=torch.int32),
        "workspace": scores.new_empty(16, dtype=torch.uint8),
    }
    prepare(lambda scores: top_k(scores, None, 4, **buffers), scores)(scores)
    assert all(buffer._version > 0 for buffer in buffers.values())
