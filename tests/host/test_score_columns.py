"""`score` at given columns, against the same call without them."""

import pytest
import torch
from score_calls import packed, paged

import dsa_indexer
from dsa_indexer import index, score
from dsa_indexer.capture import Recorder
from dsa_indexer.ops.score import reference
from dsa_indexer.replay import Settings, replay

both_layouts = pytest.mark.parametrize("make", [packed, paged])


def any_columns(arguments, slots=150, dtype=torch.int32):
    queries = arguments["queries"]
    return torch.randint(-3, 140, (len(queries), slots), dtype=dtype).to(queries.device)


def looked_up(arguments, columns):
    scores = score(**arguments)
    exists = (columns >= 0) & (columns < scores.shape[1])
    return scores.gather(1, columns.long().where(exists, 0)).where(exists, -torch.inf)


@both_layouts
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_column_gets_its_bits_from_the_whole_row_or_minus_infinity(make, dtype, device):
    arguments = make(device)
    columns = any_columns(arguments, dtype=dtype)
    scores = score(**arguments, columns=columns)
    assert torch.equal(scores, looked_up(arguments, columns))
    assert 0.1 < scores.isfinite().float().mean() < 0.9


@both_layouts
def test_the_indices_of_index_give_its_values(make, device):
    arguments = make(device)
    indices, values, _ = index(**arguments, k=100, return_values=True)
    assert (indices == -1).any() and torch.equal(score(**arguments, columns=indices), values)


def test_all_of_out_is_written_and_nothing_else(device):
    arguments = packed(device)
    columns = any_columns(arguments, 9)
    wider = torch.full((6, 12), 7.0, device=device)
    score(**arguments, columns=columns, out=wider[:, 1:-2])
    assert torch.equal(wider, torch.nn.functional.pad(looked_up(arguments, columns), (1, 2), value=7))


@pytest.mark.parametrize(("rows", "cols", "slots"), [(0, 70, 5), (6, 70, 0), (6, 0, 5)])
def test_nothing_to_score(rows, cols, slots, device):
    arguments = packed(device, rows, cols)
    scores = score(**arguments, columns=any_columns(arguments, slots))
    assert scores.shape == (rows, slots) and scores.isneginf().all()


@both_layouts
def test_the_references_chunks_leave_no_seams(make, monkeypatch):
    arguments = make("cpu")
    columns = any_columns(arguments)
    expected = looked_up(arguments, columns)
    monkeypatch.setattr(reference, "_CHUNK_ITEMS", 2**15)
    monkeypatch.setattr(reference, "_CHUNK_COLS", 64)
    assert torch.equal(score(**arguments, columns=columns), expected)


@pytest.mark.parametrize(
    ("columns", "error", "message"),
    [
        (torch.zeros(6, 2), TypeError, "columns must"),
        ([[0]] * 6, TypeError, "columns must"),
        (torch.zeros(6, dtype=torch.int32), ValueError, r"columns must have shape \[rows=6, n\]"),
        (torch.zeros(5, 2, dtype=torch.int32), ValueError, r"columns must have shape \[rows=6, n\]"),
    ],
)
def test_bad_columns_are_named(columns, error, message, device):
    with pytest.raises(error, match=message):
        score(**packed(device), columns=columns.to(device) if torch.is_tensor(columns) else columns)


@pytest.mark.parametrize("with_out", [False, True])
def test_one_compile_serves_any_number_of_columns(with_out, device):
    torch.compiler.reset()
    compiled = torch.compile(score, backend="aot_eager", fullgraph=True, dynamic=True)
    arguments = packed(device)
    for stance, slots in ("default", 9), ("fail_on_recompile", 33):
        columns = any_columns(arguments, slots)
        out = torch.empty(columns.shape, device=device) if with_out else None
        with torch.compiler.set_stance(stance):
            assert torch.equal(compiled(**arguments, columns=columns, out=out), looked_up(arguments, columns))


def test_vmap(device):
    arguments = packed(device)
    batch = torch.stack([any_columns(arguments) for _ in range(2)])
    scores = torch.vmap(lambda columns: score(**arguments, columns=columns))(batch)
    assert torch.equal(scores, torch.stack([looked_up(arguments, columns) for columns in batch]))


def test_the_ops_still_take_their_arguments_without_columns():
    arguments = packed("cpu")
    queries, keys, weights, lengths, scales, starts = arguments.values()
    inputs = (queries, keys, weights, lengths, scales, None, starts, 1, 1, None, None)
    out = torch.full((6, 70), -torch.inf)
    torch.ops.dsa_indexer.score.into(*inputs, out)
    assert torch.equal(out, score(**arguments)) and torch.equal(out, torch.ops.dsa_indexer.score.default(*inputs))


@both_layouts
def test_a_capture_holds_the_columns_and_replays(make, tmp_path):
    arguments = make("cpu")
    columns = any_columns(arguments)
    with Recorder(tmp_path):
        scores = score(**arguments, columns=columns)
    (path,) = tmp_path.iterdir()
    assert torch.equal(score(**dsa_indexer.capture.load(path)), scores)
    (verdict,) = replay([path], Settings(device="cpu"))
    assert verdict.status == "exact" and "outside" in [finding.kind for finding in verdict.findings]
