"""Whatever watches torch's operations sees the call: tracers, dispatch modes, functorch transforms and subclasses."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

from dsa_indexer import top_k

K = 8

TRACERS = {
    "make_fx": lambda function, *example: make_fx(function)(*example),
    "make_fx, fake": lambda function, *example: make_fx(function, tracing_mode="fake")(*example),
    "make_fx, pre-dispatch": lambda function, *example: make_fx(function, pre_dispatch=True)(*example),
    "jit.trace": lambda function, *example: torch.jit.trace(function, example),
}


class Log(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append(op.overloadpacket)
        return op(*args, **(kwargs or {}))


def inputs(device, *batch):
    return torch.randn(*batch, 3, 40, device=device), torch.randint(K + 1, 41, (*batch, 3), device=device)


def returning(scores, lengths):
    return tuple(top_k(scores, lengths, K, return_values=True, return_counts=True))


def filling(scores, lengths):
    out = lengths.new_zeros(3, K, dtype=torch.int32)
    top_k(scores, lengths, K, out=out)
    return out + 1


def our_loss(scores):
    return top_k(scores, None, K, return_values=True).values.square().sum()


def torchs_loss(scores):
    return scores.topk(K).values.square().sum()


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("function", [returning, filling])
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_trace_selects_from_new_inputs(device, tracer, function):
    traced, fresh = TRACERS[tracer](function, *inputs(device)), inputs(device)
    torch.testing.assert_close(traced(*fresh), function(*fresh), rtol=0, atol=0)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("function", [returning, filling])
def test_a_dispatch_mode_sees_the_op_once(device, function, mode):
    arguments = inputs(device)
    with mode(), Log() as log:
        function(*arguments)
    assert log.ops.count(torch.ops.dsa_indexer.top_k) == 1


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode, lambda: torch.device("cpu")])
def test_a_plain_call_skips_the_dispatcher(mode, monkeypatch):
    monkeypatch.setattr(torch.ops.dsa_indexer, "top_k", None)
    with mode():
        assert top_k(torch.tensor([[1.0, 3.0, 2.0]]), None, 1).indices.tolist() == [[1]]


@pytest.mark.parametrize("name", ["scores", "seq_lens", "starts", "offsets", "page_table"])
def test_any_input_may_be_a_subclass_without_memory_of_its_own(device, name):
    scores, lengths = inputs(device)
    vector, pages = lengths // 8, torch.randint(99, (3, 9), device=device)
    first = {"scores": scores, "seq_lens": lengths, "starts": vector, "offsets": vector, "page_table": pages}
    second = first | {name: first[name].flip(0)}
    both = top_k(**first | {name: TwoTensor(first[name], second[name])}, k=K, page_size=8).indices
    assert torch.equal(both.a, top_k(**first, k=K, page_size=8).indices)
    assert torch.equal(both.b, top_k(**second, k=K, page_size=8).indices)


@pytest.mark.parametrize("name", ["out", "out_values", "out_counts", "workspace"])
def test_a_buffer_that_is_a_subclass_sees_the_op(name):
    seen = []

    class Watching(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(getattr(function, "overloadpacket", None))
            return super().__torch_function__(function, types, args, kwargs)

    scores, lengths = inputs("cpu")
    buffers = dict(zip(("out", "out_values", "out_counts"), returning(scores, lengths), strict=True))
    buffers["workspace"] = torch.empty(16, dtype=torch.uint8)
    top_k(scores, lengths, K, **{name: buffers[name].as_subclass(Watching)})
    assert torch.ops.dsa_indexer.top_k in seen


@pytest.mark.parametrize("dims", [(0, 0), (0, None), (None, 0)])
def test_vmap_equals_a_loop(device, dims):
    batches = [
        each if dim == 0 else each[:1].expand_as(each) for each, dim in zip(inputs(device, 4), dims, strict=True)
    ]
    mapped = torch.vmap(returning, dims)(
        *(each if dim == 0 else each[0] for each, dim in zip(batches, dims, strict=True))
    )
    looped = tuple(map(torch.stack, zip(*map(returning, *batches), strict=True)))
    torch.testing.assert_close(mapped, looped, rtol=0, atol=0)


def through_dual_tensors(loss):
    def derivative(scores):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(loss(forward_ad.make_dual(scores, scores.cos()))).tangent

    return derivative


TRANSFORMS = {
    "grad": torch.func.grad,
    "jacfwd": torch.func.jacfwd,
    "functionalize": torch.func.functionalize,
    "vmap of grad": lambda loss: lambda scores: torch.vmap(torch.func.grad(loss))(scores[:, None]),
    "grad of vmap": lambda loss: torch.func.grad(lambda scores: torch.vmap(loss)(scores[:, None]).sum()),
    "dual tensors": through_dual_tensors,
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_transform_gives_what_it_gives_for_torch_topk(device, transform):
    scores, _ = inputs(device)
    torch.testing.assert_close(TRANSFORMS[transform](our_loss)(scores), TRANSFORMS[transform](torchs_loss)(scores))


def test_a_trace_made_without_gradients_does_not_drop_them_silently():
    scores, _ = inputs("cpu")
    loss = make_fx(our_loss)(scores)(scores.requires_grad_()) + scores.sum()
    with pytest.raises(RuntimeError, match="no autograd formula"):
        loss.backward()
