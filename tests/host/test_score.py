"""`score` against a plain statement of its contract."""

import pytest
import torch
from score_calls import FP8, assert_scores, packed, paged, stated

from dsa_indexer import score
from dsa_indexer.ops.score import reference

both_layouts = pytest.mark.parametrize("make", [packed, paged])


def check(arguments):
    assert_scores(score(**arguments), stated(**arguments))


def test_a_case_worked_by_hand():
    queries, keys = torch.zeros(1, 2, 64), torch.zeros(3, 64)
    queries[0, :, :2], keys[:, :2] = torch.tensor([[1, 2], [-1, 1]]), torch.tensor([[1, 0], [0, 1], [4, 4]])
    weights, scales = torch.tensor([[3.0, -8.0]]), torch.tensor([2.0, 0.5, 1.0])
    scores = score(queries.half(), keys.half(), weights, torch.tensor([2]), key_scales=scales)
    assert scores.tolist() == [[6, -1, -torch.inf]]


@both_layouts
@pytest.mark.parametrize("absent", [None, "weights", "seq_lens", "key_scales"])
def test_each_optional_tensor(make, absent, device):
    check({name: None if name == absent else value for name, value in make(device).items()})


@both_layouts
@pytest.mark.parametrize(("dtype", "heads", "dim"), [(FP8, 1, 64), (torch.bfloat16, 3, 256), (torch.float16, 33, 128)])
def test_other_models(make, dtype, heads, dim):
    check(make("cpu", dtype=dtype, heads=heads, dim=dim))


@pytest.mark.parametrize("page_size", [1, 4, 256])
def test_other_page_sizes(page_size):
    check(paged("cpu", page_size=page_size, heads=2))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_weights(dtype, device):
    arguments = packed(device)
    check(arguments | {"weights": arguments["weights"].to(dtype)})


@pytest.mark.parametrize(
    "windows",
    [
        {"seq_lens": [-5, 0, 1, 2**40, 69, -(2**63)], "starts": [0, 0, -3, 2**40, 69, 0]},
        {"seq_lens": [1, 60], "next_n": 3},
        {"seq_lens": [[9, 3, 200], [0, 41, 7]], "compress_ratio": 4},
        {"seq_lens": [9, 130, 64], "next_n": 2, "compress_ratio": 2, "starts": [1, 2, 3, 4, 5, 6]},
    ],
)
def test_windows(windows, device):
    given = {name: torch.tensor(each, device=device) if type(each) is list else each for name, each in windows.items()}
    check(packed(device) | {"starts": None} | given)


def test_a_table_for_each_row_and_entries_that_name_no_page(device):
    table = torch.tensor([[0, 1], [-1, 2], [3, 7], [2**40, 6], [5, 5], [-(2**63), 0]], device=device)
    check(paged(device) | {"key_table": table, "seq_lens": None})


def test_a_cache_without_pages(device):
    arguments = paged(device)
    empty = {name: arguments[name][:0] for name in ("keys", "key_scales")}
    assert score(**arguments | empty).isneginf().all()


@pytest.mark.parametrize(("rows", "cols"), [(0, 70), (6, 0), (0, 0)])
def test_nothing_to_score(rows, cols, device):
    assert score(**packed(device, rows, cols)).shape == (rows, cols)
    assert score(**paged(device, batch=rows // 2, width=cols // 64)).shape == (rows, cols // 64 * 64)


@pytest.mark.parametrize("name", ["queries", "keys", "weights", "key_scales"])
def test_a_nan_spoils_its_own_scores_alone(name, device):
    arguments = packed(device) | {"seq_lens": None, "starts": None}
    spoiled = arguments[name].float()
    spoiled[(4, 0, 0)[: spoiled.dim()]] = torch.nan
    scores = score(**arguments | {name: spoiled.to(arguments[name].dtype)})
    expected = torch.zeros(6, 70, dtype=torch.bool)
    expected[4 if name in ("queries", "weights") else (slice(None), 4)] = True
    assert torch.equal(scores.isnan().cpu(), expected)


def test_keys_outside_the_windows_change_nothing(device):
    arguments = packed(device)
    arguments["starts"].clamp_(min=5), arguments["seq_lens"].clamp_(max=60)
    before = score(**arguments)
    for outside in (slice(5), slice(60, None)):
        arguments["keys"].view(torch.uint8)[outside], arguments["key_scales"][outside] = 255, torch.nan
    assert torch.equal(score(**arguments), before)


@both_layouts
def test_out_is_written_in_its_windows_alone(make, device):
    arguments = make(device)
    scores = score(**arguments)
    wider = scores.new_full((len(scores), scores.shape[1] + 3), 7)
    out = wider[:, 1:-2]
    assert score(**arguments, out=out) is out
    assert torch.equal(wider, torch.nn.functional.pad(scores.where(scores > -torch.inf, 7), (1, 2), value=7))


def test_strided_inputs(device):
    arguments = packed(device)

    def every_other(tensor):
        bits = tensor.view(torch.uint8) if tensor.dtype == FP8 else tensor
        return torch.stack([bits, bits], 1)[:, 1].view(tensor.dtype)

    strided = {name: every_other(tensor) for name, tensor in arguments.items()}
    assert torch.equal(score(**strided), score(**arguments))
    strided["queries"] = arguments["queries"].view(torch.uint8).mT.contiguous().mT.view(FP8)
    assert torch.equal(score(**strided), score(**arguments))


@pytest.mark.parametrize(("items", "cols"), [(2**14, 7), (2**14, 64), (2**15, 69), (3 * 2**14, 70), (2**14, 71)])
def test_the_references_chunks_leave_no_seams(items, cols, monkeypatch):
    """These sizes cut the columns, a request's rows and the requests, evenly and not."""
    monkeypatch.setattr(reference, "_CHUNK_ITEMS", items)
    monkeypatch.setattr(reference, "_CHUNK_COLS", cols)
    check(packed("cpu", rows=7, dim=64))
    check(paged("cpu", batch=5, next_n=1, width=9, page_size=8, heads=2, dim=64))
    check(paged("cpu", batch=2, next_n=5, width=9, page_size=8, dim=64))
