"""`requests`, `relative`, `out_columns`, `drop_masked` and `[batch, 1]` lengths, through all that takes a call."""

import re

import pytest
import torch
from score_calls import packed, paged

from dsa_indexer import capture, index, score, top_k
from dsa_indexer.capture import reading
from dsa_indexer.ops.calls import IndexCall, TopKCall
from dsa_indexer.ops.index import reference as verify
from dsa_indexer.ops.index.reference import index_reference
from dsa_indexer.ops.results import TopKOutputs
from dsa_indexer.ops.top_k import reference
from dsa_indexer.ops.top_k.reference import find_top_k_fault, top_k_outputs
from dsa_indexer.replay.foreign import _in_cudnn_terms
from dsa_indexer.replay.operators import REPLAYERS
from dsa_indexer.replay.readers.arguments import to_recording
from dsa_indexer.replay.settings import Hints
from dsa_indexer.replay.shrink import take_rows

INF, K = torch.inf, 9
EVERYTHING = {"return_values": True, "return_counts": True}


def ints(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def selecting(device="cpu"):
    """Two requests of two rows, of which the second names no row of the table."""
    scores = torch.tensor([[9, 1, -INF, 3, 4, 9], [9, 9, 2, -INF, 5, 6], [1, 2, 3, 9, 9, 9], [9, 4, 3, 2, 1, 9]])
    return dict(
        scores=scores.to(device), seq_lens=ints([[4], [4]], device), k=3, starts=ints([1, 2, 0, 1], device), next_n=2,
        page_table=ints([[1, 2], [3, 4], [5, 7]], device), page_size=2, requests=ints([2, 3], device),
        relative="both", drop_masked=True, deterministic=True,
    )  # fmt: skip


SLOTS, COLUMNS = [[10, 14, -1], [10, 14, 15], [-1] * 3, [-1] * 3], [[0, 2, -1], [0, 2, 3], [0, 1, 2], [0, 1, 2]]
VALUES = [[1, 3, -INF], [2, 5, 6], [1, 2, 3], [4, 3, 2]]


def indexing(device="cpu"):
    """Three requests of three rows, over a key table in which they lie out of order. The last names no row."""
    arguments = paged(device, batch=3, next_n=3)
    table = arguments["key_table"]
    taller = torch.cat([table, table.flip(0)])
    return arguments | dict(
        seq_lens=ints([[70], [8], [30]], device), starts=torch.arange(9, device=device) * 5, key_table=taller,
        k=K, page_table=taller + 100, page_size=64, requests=ints([3, 1, 6], device),
        relative="both", drop_masked=True, deterministic=True,
    )  # fmt: skip


def with_columns(function, arguments, **options):
    first = next(iter(arguments.values()))
    columns = first.new_full((len(first), arguments["k"]), -7, dtype=torch.int32)
    return TopKOutputs(*function(**arguments, **EVERYTHING, **options, out_columns=columns), columns)


def assert_same(actual, expected):
    torch.testing.assert_close(tuple(actual), tuple(expected), rtol=0, atol=0)


def test_all_at_once(device):
    result = with_columns(top_k, selecting(device))
    assert [each.tolist() for each in result] == [SLOTS, VALUES, [2, 3, 3, 3], COLUMNS]


@pytest.mark.parametrize(
    ("relative", "expected"), [(None, [2, 3, -1]), ("lengths", [3, 4, 5]), ("indices", [0, 1, -1]), ("both", [1, 2, 3])]
)
def test_what_counts_from_the_start(device, relative, expected):
    scores, lengths = torch.arange(8.0, device=device)[None], ints([4], device)
    options = {"relative": relative, "deterministic": True}
    assert top_k(scores, lengths, 3, starts=ints([2], device), **options).indices.tolist() == [expected]
    assert top_k(scores, lengths, 3, **options).indices.tolist() == [[1, 2, 3]]


def test_gradients_reach_only_the_scores_that_stay(device):
    arguments = selecting(device)
    scores = arguments["scores"].requires_grad_()
    result = with_columns(top_k, arguments)
    assert [each.tolist() for each in result] == [SLOTS, VALUES, [2, 3, 3, 3], COLUMNS]
    result.values.sum().backward()
    assert [row.nonzero().flatten().tolist() for row in scores.grad] == [[1, 3], [2, 4, 5], [0, 1, 2], [1, 2, 3]]


@pytest.mark.parametrize(("function", "build"), [(top_k, selecting), (index, indexing)])
def test_a_compiled_call_takes_them(device, function, build):
    torch.compiler.reset()
    arguments, compiled = build(device), torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    expected = with_columns(function, arguments)
    assert_same(with_columns(compiled, arguments), expected)
    assert_same(compiled(**arguments, **EVERYTHING), expected[:3])


def test_the_reference_and_the_checker_take_them_in_chunks(monkeypatch):
    monkeypatch.setattr(reference, "_CHUNK_SCORES", 6)
    call = TopKCall(**selecting())
    result = top_k_outputs(call)
    assert [each.tolist() for each in result] == [SLOTS, VALUES, [2, 3, 3, 3], COLUMNS]
    assert find_top_k_fault(call, result) is None
    result.columns[3, 0] = 3
    assert find_top_k_fault(call, result).row == 3


@pytest.mark.parametrize("rows_at_a_time", [9, 3, 2, 1])
def test_index_is_top_k_of_score_without_the_options(device, rows_at_a_time):
    arguments = indexing(device)
    named, starts = arguments["key_table"][[3, 1, 0]], arguments["starts"]
    named[2] = -1
    ends = starts + ints([68, 69, 70, 6, 7, 8, 28, 29, 30], device)
    inputs = [arguments[name] for name in ("queries", "keys", "weights")]
    scores = score(*inputs, ends.view(3, 3), key_scales=arguments["key_scales"], key_table=named, starts=starts)
    plain = dict(scores=scores, seq_lens=ends.view(3, 3), k=K, starts=starts, offsets=-starts, deterministic=True)
    expected = TopKOutputs(*top_k(**plain, **EVERYTHING, page_table=named + 100, page_size=64), top_k(**plain).indices)
    expected.indices[6:], expected.counts[6:], expected.columns[6:] = -1, 0, -1
    workspace = torch.empty(rows_at_a_time * 4 * scores.shape[1], dtype=torch.uint8, device=device)
    assert_same(with_columns(index, arguments, workspace=workspace), expected)


def test_the_checker_of_index_takes_them_in_parts(monkeypatch):
    monkeypatch.setattr(verify, "_PART_SCORES", 2 * 128)
    assert_same(index_reference(IndexCall(**(arguments := indexing()))), with_columns(index, arguments))


@pytest.mark.parametrize(("function", "build"), [(top_k, selecting), (index, indexing)])
def test_a_capture_repeats_them_whole_and_row_by_row(device, function, build, tmp_path):
    with capture.Recorder(tmp_path):
        expected = with_columns(function, build(device))
    (path,) = tmp_path.iterdir()
    for max_gb in INF, 1e-9:
        loaded = capture.load(path, device, max_gb=max_gb)
        assert_same((*function(**loaded), loaded["out_columns"]), expected)
    recording = reading.read(path, torch.device(device))
    for rows in range(1, 2), range(0, 2), range(recording.call.next_n, 2 * recording.call.next_n):
        part = take_rows(recording, rows).arguments()
        assert_same((*function(**part), part["out_columns"]), [each[rows.start : rows.stop] for each in expected])


def test_a_request_outside_its_table_is_explained():
    kinds = {finding.kind: finding.row for finding in REPLAYERS["top_k"].explain(TopKCall(**selecting()))}
    assert kinds["no_page_table_row"] == 2 and "clamped" not in kinds
    findings = REPLAYERS["index"].explain(IndexCall(**indexing()))
    kinds = {finding.kind: finding.rows for finding in findings}
    assert kinds["no_key_table_row"] == kinds["no_page_table_row"] == kinds["no_page"] == 3 and "clamped" not in kinds


def test_a_foreign_file_may_hold_them_and_a_foreign_kernel_gets_the_same_windows():
    call = to_recording(selecting(), Hints()).call
    assert top_k(**call._asdict()).indices.tolist() == SLOTS
    assert to_recording({"scores": call.scores, "k": 2, "requests": 10**6}, Hints()).ignored == ("requests",)
    plain = _in_cudnn_terms(call)
    assert plain.seq_lens.tolist() == [4, 6, 3, 5] and plain[8:] == TopKCall(call.scores, None, 1)[8:]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"requests": ints([0] * 5)}, ValueError, "requests must have shape [batch="),
        ({"requests": torch.zeros(2)}, TypeError, "requests must have dtype"),
        ({"requests": [0, 1]}, TypeError, "requests must be a torch.Tensor"),
        ({"page_table": ints([1, 2])}, ValueError, "page_table must have shape [n, pages]"),
        ({"relative": True}, ValueError, "relative must be None, 'lengths', 'indices' or 'both', got True"),
        ({"drop_masked": 1}, TypeError, "drop_masked must be a bool, got int"),
        ({"seq_lens": ints([[1]] * 5)}, ValueError, "seq_lens must have shape [batch], [batch, 1] or"),
        ({"out_columns": ints([[0]])}, ValueError, "out_columns must have shape"),
    ],
)
@pytest.mark.parametrize(("function", "build"), [(top_k, selecting), (index, indexing)])
def test_a_bad_option_is_named(function, build, change, error, message):
    with pytest.raises(error, match=re.escape(message)):
        function(**build() | change)


def test_an_option_with_nothing_to_act_on_is_refused():
    arguments, requests = packed("cpu"), ints([0] * 6)
    with pytest.raises(ValueError, match="requests needs page_table too"):
        top_k(torch.zeros(6, 9), None, 2, requests=requests)
    with pytest.raises(ValueError, match="requests needs key_table too"):
        score(**arguments, requests=requests)
    with pytest.raises(ValueError, match="requests needs key_table or page_table too"):
        index(**arguments, k=K, requests=requests)
    with pytest.raises(ValueError, match="relative must be None or 'lengths'"):
        score(**arguments, relative="both")
