"""The drop-in against cuDNN's documented behaviour. tests/gpu/test_cudnn_parity.py compares it with cuDNN itself."""

import inspect
import sys
from types import SimpleNamespace

import pytest
import torch

from dsa_indexer.compat import cudnn as DSA
from dsa_indexer.compat.cudnn import IndexerTopK, compactify_wrapper, indexer_top_k_wrapper, local_to_global_wrapper

INF = torch.inf


def ints(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def test_the_wrapper_has_cudnns_signature():
    """But for the default of `deterministic`, which is False there."""
    parameters = inspect.signature(indexer_top_k_wrapper).parameters.values()
    assert str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters])) == (
        "(input_values, seq_lens, top_k, next_n=1, return_val=True, num_copy_bits=256, stream=None, tie_break=0, "
        "deterministic=None, *, starts=None)"
    )


def test_the_result_is_both_a_tuple_and_a_dict():
    result = indexer_top_k_wrapper(torch.tensor([[1.0, 3.0, 2.0]], requires_grad=True), ints([3]), 1)
    indices, values = result
    assert (indices.tolist(), values.tolist(), values.requires_grad) == ([[1]], [[3.0]], False)
    assert result[0] is result["indices"] is indices and result[1] is result["values"] is values
    assert isinstance(result, dict) and list(result.keys()) == ["indices", "values"]
    with pytest.raises(IndexError):
        result[2]
    assert indexer_top_k_wrapper(torch.zeros(1, 3), ints([3]), 1, return_val=False)["values"] is None


def test_rows_are_staggered_and_windowed_and_padded(device):
    scores = torch.arange(6.0, device=device).expand(4, 6)
    starts = ints([0, 4, 0, 0], device)
    indices, values = indexer_top_k_wrapper(scores, ints([6, 1], device), 3, 2, deterministic=True, starts=starts)
    assert indices.tolist() == [[2, 3, 4], [4, 5, -1], [-1, -1, -1], [0, -1, -1]]
    assert values.tolist() == [[2, 3, 4], [4, 5, -INF], [-INF] * 3, [0, -INF, -INF]]


@pytest.mark.parametrize(
    ("tie_break", "deterministic", "expected"),
    [(0, True, [0, 2, 3]), (1, False, [0, 2, 3]), (1, True, [0, 2, 3]), (2, False, [3, 4, 5]), (2, True, [3, 4, 5])],
)
def test_tie_break(device, tie_break, deterministic, expected):
    scores = torch.tensor([[0.0, -0.0, 0.0, 7.0, 0.0, 0.0, -0.0]], device=device)
    indices, _ = indexer_top_k_wrapper(scores, ints([7], device), 3, tie_break=tie_break, deterministic=deterministic)
    assert (indices if deterministic else indices.sort().values).tolist() == [expected]


@pytest.mark.parametrize("return_val", [False, True])
@pytest.mark.parametrize("has_starts", [False, True])
def test_the_plan_fills_the_callers_buffers(device, return_val, has_starts):
    scores, lengths = torch.randn(4, 300, device=device), ints([300, 20], device)
    starts = ints([5, 6, 7, 8], device) if has_starts else None
    plan = IndexerTopK(scores, lengths, 48, 2, return_val, deterministic=True, has_starts=has_starts)
    assert plan.check_support()
    plan.compile()
    workspace = torch.empty(plan.scratch_workspace_bytes(), dtype=torch.uint8, device=device)
    indices, values = lengths.new_zeros(4, 48), scores.new_zeros(4, 48) if return_val else None
    returned = plan.execute(scores, lengths, out_indices=indices, out_values=values, workspace=workspace, starts=starts)
    assert returned[0] is indices and returned[1] is values
    expected = indexer_top_k_wrapper(scores, lengths, 48, 2, return_val, deterministic=True, starts=starts)
    torch.testing.assert_close(returned, tuple(expected), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"top_k": 0}, "k must be from 1"), ({"next_n": 3}, "seq_lens must have shape"), ({"tie_break": 3}, "tie_break")],
)
def test_check_support_names_what_is_unsupported(options, message):
    plan = IndexerTopK(torch.zeros(2, 8), ints([8, 8]), **{"top_k": 4} | options)
    with pytest.raises(ValueError, match=message):
        plan.check_support()


@pytest.mark.parametrize(
    ("options", "buffers", "message"),
    [
        ({}, {}, "out_values is required"),
        ({"return_val": False}, {"out_values": torch.zeros(1, 1)}, "out_values must be None"),
        ({"return_val": False, "has_starts": True}, {}, "starts is required"),
        ({"return_val": False}, {"starts": ints([0])}, "starts must be None"),
    ],
)
def test_execute_must_match_the_plan(options, buffers, message):
    inputs = torch.zeros(1, 8), ints([8])
    with pytest.raises(ValueError, match=message):
        IndexerTopK(*inputs, 1, **options)(*inputs, out_indices=ints([[0]]), **buffers)


def test_execute_never_drops_its_result_for_want_of_a_buffer():
    inputs = torch.zeros(1, 8), ints([8])
    with pytest.raises(TypeError, match=r"out_indices must be a torch\.Tensor, got NoneType"):
        IndexerTopK(*inputs, 1, return_val=False).execute(*inputs, out_indices=None)


def test_compactify_keeps_the_order_and_flattens_batches(device):
    indices = ints([[[-1, 7, -3, 0], [4, 3, 2, 1]], [[-1, -1, -2, -1], [-1, -1, -1, 9]]], device)
    result = compactify_wrapper(indices)
    assert result["indices"].tolist() == [[7, 0, -1, -1], [4, 3, 2, 1], [-1] * 4, [9, -1, -1, -1]]
    assert result["topk_length"].tolist() == [2, 4, 0, 1]
    assert [part.dtype for part in result] == [torch.int32] * 2


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_local_to_global(device, dtype):
    local = torch.tensor([[0, 2], [1, -1], [-5, 3], [0, 1]], dtype=dtype, device=device)
    (batched,) = local_to_global_wrapper(local.view(2, 2, 2), 100)
    assert batched.tolist() == [[[0, 2], [1, -1]], [[-1, 103], [100, 101]]]
    (packed,) = local_to_global_wrapper(local, 0, ints([0, 1, 1, 4], device), ints([0, 10, 30, 70], device))
    assert packed.tolist() == [[0, 2], [31, -1], [-1, 33], [30, 31]]
    (single,) = local_to_global_wrapper(local, 0, ints([0, 4], device), ints([0, 9], device))
    assert torch.equal(single, local.clamp(min=-1).int())
    assert batched.dtype == packed.dtype == torch.int32


@pytest.mark.parametrize(
    ("function", "arguments", "error", "message"),
    [
        (compactify_wrapper, [torch.tensor([[1]])], TypeError, "indices must have dtype torch.int32"),
        (compactify_wrapper, [ints([1])], ValueError, "indices must have shape"),
        (local_to_global_wrapper, [torch.zeros(1, 1, 1), 4], TypeError, "local_indices must have dtype"),
        (local_to_global_wrapper, [ints([[1]]), 4], ValueError, "without cu_seqlens"),
        (local_to_global_wrapper, [ints([[1]]), 4, ints([0, 1])], ValueError, "go together"),
        (local_to_global_wrapper, [ints([[[1]]]), 4, ints([0, 1]), ints([0, 1])], ValueError, "with cu_seqlens"),
        (local_to_global_wrapper, [ints([[1]]), 4, ints([0, 1]), ints([0])], ValueError, "must both have shape"),
    ],
)
def test_bad_index_lists_are_refused(function, arguments, error, message):
    with pytest.raises(error, match=message):
        function(*arguments)


def test_other_names_are_cudnns(monkeypatch):
    theirs = SimpleNamespace(indexer_forward_wrapper=object(), indexer_top_k_wrapper=object(), _private=object())
    monkeypatch.setitem(sys.modules, "cudnn", SimpleNamespace(DSA=theirs))
    assert DSA.indexer_forward_wrapper is theirs.indexer_forward_wrapper
    assert DSA.indexer_top_k_wrapper is indexer_top_k_wrapper
    assert not hasattr(DSA, "no_such_wrapper") and not hasattr(DSA, "_private")


def test_without_cudnn_another_name_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cudnn", None)
    with pytest.raises(AttributeError, match=r"leaves indexer_forward_wrapper to cuDNN.*nvidia-cudnn-frontend"):
        DSA.indexer_forward_wrapper()


def test_a_global_position_beyond_int32_is_padding(device):
    local = torch.tensor([0, 1, 2, 2**32], device=device).expand(3, 1, 4)
    expected = [[[0, 1, 2, -1]], [[2**31 - 2, 2**31 - 1, -1, -1]], [[-1] * 4]]
    assert DSA.local_to_global_wrapper(local, 2**31 - 2)["indices"].tolist() == expected
