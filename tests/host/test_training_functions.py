"""`training.windows` and `training.kl_loss` against plain statements of them."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dsa_indexer import score
from dsa_indexer.training import kl_loss, windows


def listed(cu_seqlens, tokens, ratio=1):
    starts, ends = windows(torch.tensor(cu_seqlens, dtype=torch.int32), tokens, ratio)
    assert starts.dtype == ends.dtype == torch.int32
    return [list(range(start, end)) for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 14), max_size=5), st.integers(0, 60), st.integers(1, 5))
def test_a_token_sees_just_its_documents_keys_that_hold_nothing_later(lengths, tokens, ratio):
    edges = [0, *itertools.accumulate(lengths)]
    documents = [range(first, end) for first, end in itertools.pairwise(edges)]
    last_tokens = [(document, last) for document in documents for last in document[ratio - 1 :: ratio]]
    expected = [
        [key for key, (document, last) in enumerate(last_tokens) if token in document and last <= token]
        for token in range(tokens)
    ]
    assert listed(edges, tokens, ratio) == expected


@pytest.mark.parametrize("cu_seqlens", [[10, 24], [0, 10, 24, 24, 24], [0, 10, 24, -1], [0, 10, 24, 0, 0]])
def test_padding_and_a_missing_zero_change_nothing(cu_seqlens):
    assert listed(cu_seqlens, 30, 4) == listed([0, 10, 24], 30, 4)


def test_no_score_depends_on_a_later_token_or_another_document(device):
    """Documents of 10 and 14 tokens, with 4 tokens to a key."""
    tokens = torch.rand(24, 64, device=device)
    starts, ends = windows(torch.tensor([0, 10, 24], device=device), 26, 4)

    def scores_of(tokens):
        keys = torch.cat([tokens[:8], tokens[10:22]]).view(5, 4, 64).sum(1).bfloat16()
        return score(keys.new_ones(26, 4, 64), keys, None, ends, starts=starts)

    for changed, affected in (7, range(7, 10)), (9, []), (10, range(13, 24)), (14, range(17, 24)):
        other = tokens.clone()
        other[changed] += 1
        assert (scores_of(other) != scores_of(tokens)).any(1).nonzero().flatten().tolist() == list(affected)


def test_a_loss_worked_by_hand():
    scores = torch.tensor([[0.0, math.log(3), -math.inf]])
    assert kl_loss(scores, torch.tensor([[2.0, 2.0, 9.0]])).tolist() == pytest.approx([math.log(4 / 3) / 2])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_loss_and_its_gradient_are_torchs_on_the_live_slots(dtype, device):
    scores = torch.randn(2, 3, 9, device=device).to(dtype)
    target = torch.rand(2, 3, 9, device=device).to(dtype)
    scores[..., 6:] = -math.inf
    target[..., 0] = 0
    live = scores[..., :6].double().requires_grad_()
    shares = torch.nn.functional.normalize(target[..., :6].double(), p=1, dim=-1)
    expected = torch.nn.functional.kl_div(live.log_softmax(-1), shares, reduction="none").sum(-1)
    loss = kl_loss(scores.requires_grad_(), target)
    torch.testing.assert_close(loss, expected.float())
    (loss.sum() + expected.sum()).backward()
    torch.testing.assert_close(scores.grad, torch.nn.functional.pad(live.grad, (0, 3)).to(dtype))


def test_padding_and_empty_targets_give_zero_and_no_nan(device):
    scores = torch.tensor([[-math.inf, -math.inf], [1.0, -math.inf], [1.0, 2.0]], device=device, requires_grad=True)
    target = torch.tensor([[math.nan, 1.0], [0.5, math.inf], [0.0, 0.0]], device=device, requires_grad=True)
    loss = kl_loss(scores, target)
    loss.sum().backward()
    assert not loss.any() and not scores.grad.any() and not target.grad.any()


def test_a_nan_on_a_live_slot_shows():
    values = torch.tensor([[1.0, math.nan], [1.0, 2.0], [1.0, 2.0]])
    assert kl_loss(values, values.flip(0)).isnan().tolist() == [True, False, True]


def test_both_compile_whole_and_read_no_value_on_the_host():
    def step(cu_seqlens, scores):
        starts, ends = windows(cu_seqlens, len(scores), 2)
        column = torch.arange(scores.shape[1], device=scores.device)
        outside = (column < starts[:, None]) | (column >= ends[:, None])
        return kl_loss(scores.masked_fill(outside, -math.inf), scores.abs())

    arguments = torch.tensor([0, 5, 12]), torch.randn(13, 6)
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=True)
    assert torch.equal(compiled(*arguments), step(*arguments))
    assert step(*(each.to("meta") for each in arguments)).shape == (13,)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: windows([0, 4], 4), "cu_seqlens must be a torch.Tensor"),
        (lambda: windows(torch.tensor([0.0, 4]), 4), "cu_seqlens must have dtype"),
        (lambda: windows(torch.tensor([[0, 4]]), 4), "cu_seqlens must have shape"),
        (lambda: windows(torch.tensor([0, 4]), torch.arange(4)), "tokens must be an int"),
        (lambda: windows(torch.tensor([0, 4]), 4, 0), "compress_ratio must be from 1"),
        (lambda: kl_loss(torch.zeros(2, 3), torch.zeros(3)), "scores and target must have one shape"),
        (lambda: kl_loss(torch.zeros(3), torch.zeros(3).long()), "target must have dtype"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
