"""A repeated eager call skips its checks, so nothing that they look at may be missing from what identifies it."""

import pytest
import torch

from dsa_indexer import capture, score
from dsa_indexer.ops.calls import ScoreCall
from dsa_indexer.ops.score.api import _repeats
from dsa_indexer.ops.score.repeats import Repeats


def arguments(device, rows=4):
    vectors = torch.randint(-2, 3, (rows * 64 + 100, 128), device=device).to(torch.float8_e4m3fn)
    lengths = torch.randint(0, 101, (rows,), device=device)
    return ScoreCall(vectors[100:].view(rows, 64, 128), vectors[:100], None, lengths)._asdict()


@pytest.fixture
def remembered():
    """A call and its buffer, entered as if a GPU had run them."""
    repeats, call, out = Repeats(), ScoreCall(**arguments("cpu")), torch.empty(4, 100)
    repeats.remember(call, (out,), (4, 100), "launcher")
    return repeats, call, out


def test_other_tensors_of_the_same_layout_are_recognised(remembered):
    assert remembered[0].recall(ScoreCall(**arguments("cpu")), (torch.empty(4, 100),)) == ((4, 100), "launcher")


def shifted(tensor):
    return torch.empty(tensor.numel() + 1, dtype=tensor.dtype)[1:].view(tensor.shape)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("queries", shifted),
        ("keys", shifted),
        ("keys", lambda keys: keys[:99]),
        ("keys", lambda keys: keys.T.contiguous().T),
        ("keys", lambda keys: keys.to("meta")),
        ("keys", lambda keys: None),
        ("keys", lambda keys: (keys.shape, keys.stride(), keys.dtype, keys.device)),
        ("seq_lens", torch.Tensor.int),
        ("weights", lambda _: torch.ones(4, 64).to_sparse_csr()),
        *(("next_n", lambda _, value=value: value) for value in (2, 1.0, True, [1])),
        ("compress_ratio", lambda _: 1.0),
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse")
def test_any_other_input_is_checked_again(remembered, name, change):
    repeats, call, out = remembered
    assert repeats.recall(call._replace(**{name: change(getattr(call, name))}), (out,)) is None


def test_so_is_any_other_buffer_and_a_call_that_is_captured(remembered, tmp_path):
    repeats, call, out = remembered
    for other in None, 0, out.double(), torch.empty(4, 101)[:, :100], out.clone().requires_grad_():
        assert repeats.recall(call, (other,)) is None
    with capture.Recorder(tmp_path):
        assert repeats.recall(call, (out,)) is None


@pytest.mark.gpu
@pytest.mark.parametrize("into", [False, True])
def test_a_repeated_call_reads_its_own_tensors(into):
    for _ in range(3):
        on_gpu = arguments("cuda")
        on_cpu = {name: value.cpu() if torch.is_tensor(value) else value for name, value in on_gpu.items()}
        out = torch.full((4, 100), -torch.inf, device="cuda") if into else None
        assert torch.equal(score(**on_gpu, out=out).cpu(), score(**on_cpu))
        assert _repeats.recall(ScoreCall(**on_gpu), (out,))
