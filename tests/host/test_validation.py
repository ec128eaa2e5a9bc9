import pytest
import torch

from dsa_indexer import top_k


def ints(*shape, **options):
    return torch.zeros(shape, dtype=torch.int32, **options)


def huge(*shape):
    return torch.zeros(1).expand(shape)


GOOD = {"scores": torch.zeros(4, 10), "seq_lens": ints(4), "k": 3}
WRONG_TYPES = [
    ({"scores": [[1.0]]}, "scores must be a torch.Tensor, got list"),
    ({"scores": torch.zeros(4, 10).double()}, "scores must have dtype .*float32.*, got torch.float64"),
    ({"scores": torch.zeros(4, 10).to_sparse()}, "scores must be a dense tensor"),
    ({"seq_lens": [1, 2, 3, 4]}, "seq_lens must be a torch.Tensor, got list"),
    ({"seq_lens": torch.zeros(4)}, "seq_lens must have dtype torch.int32 or torch.int64, got torch.float32"),
    ({"k": 3.0}, "k must be an int, got float"),
    ({"k": True}, "k must be an int, got bool"),
    ({"k": torch.tensor(3)}, "k must be an int, got Tensor"),
    ({"next_n": None}, "next_n must be an int, got NoneType"),
    ({"starts": ints(4).short()}, "starts must have dtype"),
    ({"offsets": 5}, "offsets must be a torch.Tensor, got int"),
    ({"page_table": torch.zeros(4, 2), "page_size": 8}, "page_table must have dtype"),
    ({"out": ints(4, 3).long()}, "out must have dtype torch.int32, got torch.int64"),
    ({"out_values": torch.zeros(4, 3).half()}, "out_values must have dtype torch.float32, got torch.float16"),
    ({"out_counts": ints(4).long()}, "out_counts must have dtype torch.int32"),
]
WRONG_VALUES = [
    ({"scores": torch.zeros(4)}, r"scores must have shape \[rows, cols\], got \[4\]"),
    ({"scores": torch.zeros(2, 2, 10)}, r"scores must have shape \[rows, cols\], got \[2, 2, 10\]"),
    ({"scores": huge(4, 2**30 + 1)}, "at most 2147483647 rows and 1073741824 columns"),
    ({"scores": huge(2**31, 1), "seq_lens": None}, "at most 2147483647 rows"),
    ({"k": 0}, "k must be from 1 to 4096, got 0"),
    ({"k": 4097}, "k must be from 1 to 4096, got 4097"),
    ({"next_n": 0}, "next_n must be from 1"),
    ({"compress_ratio": -4}, "compress_ratio must be from 1"),
    ({"compress_ratio": 2**31}, "compress_ratio must be from 1 to 2147483647"),
    ({"ties": "any"}, "ties must be 'first' or 'last', got 'any'"),
    ({"seq_lens": ints(3)}, r"seq_lens must have shape .* 4 rows, got \[3\]"),
    ({"seq_lens": ints()}, r"seq_lens must have shape .* got \[\]"),
    ({"next_n": 2}, r"seq_lens must have shape .* got \[4\] with next_n=2"),
    ({"seq_lens": ints(2, 2), "next_n": 4}, r"seq_lens must have shape .* got \[2, 2\] with next_n=4"),
    ({"seq_lens": None, "next_n": 3}, "next_n must divide the 4 rows"),
    ({"seq_lens": ints(4, device="meta")}, "seq_lens must be on cpu .*, got meta"),
    ({"starts": ints(2)}, r"starts must have shape \[4\].*got \[2\]"),
    ({"offsets": ints(4, 1)}, r"offsets must have shape \[4\].*got \[4, 1\]"),
    ({"page_table": ints(4, 2)}, "page_table needs page_size"),
    ({"page_size": 8}, "page_size needs page_table"),
    ({"page_table": ints(4, 2), "page_size": 0}, "page_size must be from 1"),
    ({"page_table": ints(2, 2), "page_size": 8}, r"page_table must have shape .* got \[2, 2\]"),
    ({"page_table": ints(4), "page_size": 8}, r"page_table must have shape .* got \[4\]"),
    ({"page_table": ints(4, 2), "page_size": 2**30}, "page_table may cover at most"),
    ({"out": ints(4, 4)}, r"out must have shape \[4, 3\], got \[4, 4\]"),
    ({"out": ints(4, 3, device="meta")}, "out must be on cpu"),
    ({"out": ints(3, 4).T}, "out must have contiguous rows"),
    ({"out": ints(3).expand(4, 3)}, "out must have contiguous rows that do not overlap"),
    ({"out_counts": ints(8)[::2]}, "out_counts must have contiguous rows"),
    (
        {"scores": torch.zeros(4, 10, requires_grad=True), "out_values": torch.zeros(4, 3)},
        "out_values cannot carry gradients",
    ),
    ({"out_values": torch.zeros(4, 3, requires_grad=True)}, "out_values must not require gradients"),
]
REFUSALS = [(TypeError, *case) for case in WRONG_TYPES] + [(ValueError, *case) for case in WRONG_VALUES]


@pytest.mark.parametrize(("error", "change", "message"), REFUSALS, ids=[message for *_, message in REFUSALS])
def test_a_bad_argument_is_named_and_nothing_is_written(error, change, message):
    out = ints(4, 3)
    with pytest.raises(error, match=message):
        top_k(**{**GOOD, "out": out, **change})
    assert not out.any()


@pytest.mark.parametrize(("rows", "cols"), [(2**31 - 1, 1), (1, 2**30)])
def test_the_limits_themselves_are_accepted(rows, cols):
    assert top_k(torch.empty(rows, cols, device="meta"), None, 4096).indices.shape == (rows, 4096)


def test_only_what_was_asked_for_is_returned(device):
    result = top_k(torch.randn(4, 10, device=device), None, 3)
    assert result.values is None and result.counts is None


def test_outputs_go_into_slices_of_wider_buffers(device):
    indices, values, counts = ints(2, 7, device=device), torch.zeros(2, 7, device=device), ints(4, device=device)
    views = {"out": indices[:, 1:4], "out_values": values[:, 2:5], "out_counts": counts[1:3]}
    scores = torch.tensor([[5.0, 9, 1, 7, 8], [2, 3, 9, 9, 9]], device=device)
    result = top_k(scores, torch.tensor([5, 2], device=device), 3, deterministic=True, **views)
    assert all(returned is given for returned, given in zip(result, views.values(), strict=True))
    assert indices.tolist() == [[0, 1, 3, 4, 0, 0, 0], [0, 0, 1, -1, 0, 0, 0]]
    assert values.tolist() == [[0, 0, 9, 7, 8, 0, 0], [0, 0, 2, 3, -torch.inf, 0, 0]]
    assert counts.tolist() == [0, 3, 2, 0]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_index_arguments_may_have_any_strides(device, dtype):
    scores = torch.randn(6, 40, device=device)
    views = {
        "seq_lens": torch.randint(20, 40, (3, 4)).to(device, dtype)[:, ::2],
        "starts": torch.arange(12).to(device, dtype)[::2],
        "offsets": torch.tensor(2).to(device, dtype).expand(6),
        "page_table": torch.randperm(36).to(device, dtype).view(12, 3).T,
    }
    dense = {name: view.cpu().contiguous() for name, view in views.items()}
    options = {"k": 9, "page_size": 4, "deterministic": True}
    assert torch.equal(top_k(scores, **views, **options).indices.cpu(), top_k(scores.cpu(), **dense, **options).indices)
