"""Replays of `score` and `index`. The worker runs in this process, so that a test can break their launches."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from score_calls import packed
from server_calls import served

import dsa_indexer
from dsa_indexer import capture
from dsa_indexer.cli import main
from dsa_indexer.ops.calls import IndexCall, ScoreCall
from dsa_indexer.ops.index import launch as chunks
from dsa_indexer.ops.index.launch import launch_index
from dsa_indexer.ops.score import api as dispatch
from dsa_indexer.ops.score.api import run_score
from dsa_indexer.replay import worker
from dsa_indexer.replay.index import explain as index
from dsa_indexer.replay.score import explain as score
from dsa_indexer.replay.supervisor import Supervisor

DATA = Path(__file__).parents[1] / "data"
TABLE, LENGTHS = [[7, 1], [2, 9], [4, -1], [5, 0]], [128, 100, 90, 10]
CURSED = 0.125  # the weight of the rows that a broken launch gets wrong


@pytest.fixture
def replay(capsys, monkeypatch):
    monkeypatch.setattr(Supervisor, "_follow", lambda _, job: list(worker.judge(job))[-1])

    def run(*arguments):
        code = main(["replay", "--json", "--device", "cpu", *map(str, arguments)])
        out, run.errors = capsys.readouterr()
        return code, [json.loads(line) for line in out.splitlines()]

    return run


def record(folder, function, arguments, **more):
    with capture.Recorder(folder):
        function(**arguments, **more)
    return max(folder.iterdir())


def by_kind(findings):
    return {finding.kind: (finding.rows, finding.row) for finding in findings}


def test_each_operator_is_replayed_with_its_origin(tmp_path, replay):
    record(tmp_path, dsa_indexer.score, packed("cpu"))
    record(tmp_path, dsa_indexer.score, packed("cpu"), out=torch.empty(6, 90)[:, 1:71])
    record(tmp_path, dsa_indexer.index, served(TABLE, LENGTHS, pages=10), k=20, deterministic=False)
    record(tmp_path, dsa_indexer.index, packed("cpu", rows=0), k=20)
    code, verdicts = replay(tmp_path, DATA / "capture-v1.safetensors")
    assert code == 0 and [verdict["operator"] for verdict in verdicts] == ["score", "score", "index", "index", "top_k"]
    here = {"library": dsa_indexer.__version__, "torch": torch.__version__, "gpu": None}
    assert [verdict["captured"] for verdict in verdicts] == [here] * 4 + [None]
    assert "10 x 64 x 128 (6 pages in use), strides (8464, 128, 1), address 32 mod 256" in verdicts[2]["input"]


def test_the_gate_takes_them_with_a_real_worker(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    record(tmp_path, dsa_indexer.score, packed("cpu"))
    record(tmp_path, dsa_indexer.index, packed("cpu"), k=5)
    assert main(["check", "--captures", str(tmp_path)]) == 0
    assert "2 passed, 0 failed" in capsys.readouterr().out


def test_the_report_shows_the_origin(replay, capsys):
    assert main(["replay", "--device", "cpu", str(DATA / "capture-v2.safetensors")]) == 0
    assert "  captured  by dsa-indexer 0.2.0 with torch 2.13.0+cpu, on the CPU\n" in capsys.readouterr().out


def test_too_large_a_cache_is_replayed_from_its_named_pages(tmp_path, replay):
    path = record(tmp_path, dsa_indexer.index, served(TABLE, LENGTHS, pages=1000), k=20)
    code, (verdict,) = replay(path, "--max-gb", 0.001)
    assert code == 0 and "6 x 64 x 128" in verdict["input"] and "moved together" in verdict["input"]


@pytest.mark.parametrize("given_out", [False, True])
def test_score_is_held_to_what_it_promises_around_the_windows(tmp_path, monkeypatch, replay, given_out):
    path = record(tmp_path, dsa_indexer.score, packed("cpu"), out=torch.empty(6, 70) if given_out else None)
    run_now = run_score
    monkeypatch.setattr(dispatch, "run_now", lambda call, out, masks: run_now(call, out, not masks))
    code, (verdict,) = replay(path)
    assert code == 1 and "though it is outside the window" in verdict["reason"]


def test_a_wrong_score_is_shrunk_to_its_request_and_its_pages(tmp_path, monkeypatch, replay):
    arguments = served(TABLE, LENGTHS, pages=10, next_n=2)
    arguments["weights"][3] = CURSED
    path, small, run_now = record(tmp_path, dsa_indexer.score, arguments), tmp_path / "a.safetensors", run_score

    def broken(call, out, masks):
        run_now(call, out, masks)[call.weights[:, 0] == CURSED, 70] *= 1.1

    monkeypatch.setattr(dispatch, "run_now", broken)
    code, (verdict,) = replay(path, "--shrink", small)
    assert code == 1 and verdict["reason"].startswith("run 1: row 3: column 70 is")
    assert load_file(small)["pages"].tolist() == [2, 9]
    code, (again,) = replay(small)
    assert (code, again["row"], again["captured"]) == (1, 1, verdict["captured"])


def test_a_wrong_index_is_plotted_and_shrunk_to_its_row_of_a_prefill(tmp_path, monkeypatch, replay):
    arguments = served([[7, 1, 3]], [140], pages=10, next_n=40)
    arguments["weights"][17] = CURSED
    path, small, run = record(tmp_path, dsa_indexer.index, arguments, k=20), tmp_path / "a.safetensors", launch_index

    def broken(call, result, workspace):
        run(call, result, workspace)
        result.indices[call.weights[:, 0] == CURSED, 0] = 190

    monkeypatch.setattr(chunks, "run", broken)
    code, (verdict,) = replay(path, "--shrink", small, "--plot", tmp_path / "row.svg")
    assert (code, verdict["row"]) == (1, 17)
    assert "Row 17: top 20 of columns [0, 118)" in (tmp_path / "row.svg").read_text()
    assert capture.load(small)["seq_lens"].tolist() == [118] and load_file(small)["pages"].tolist() == [1, 7]
    assert replay(small)[1][0]["row"] == 0


def test_what_only_top_k_takes_is_refused(tmp_path, replay):
    path = record(tmp_path, dsa_indexer.score, packed("cpu"))
    code, verdicts = replay(path, DATA / "capture-v2.safetensors", "--kernel", "faulty_kernels:top_k")
    reasons = [f"--kernel names a top-k kernel, and this is a call of {name}" for name in ("score", "index")]
    assert (code, [verdict["reason"] for verdict in verdicts]) == (2, reasons)
    assert replay(path, "--plot", tmp_path / "row.png") == (2, []) and "score has none" in replay.errors
    torch.save(served(TABLE, LENGTHS, pages=10) | {"key_scales": None, "k": 5}, tmp_path / "call.pt")
    code, (verdict,) = replay(tmp_path / "call.pt")
    assert code == 2 and "from captures only" in verdict["reason"]


def test_a_row_to_plot_must_exist(tmp_path, replay):
    code, _ = replay(DATA / "capture-v2.safetensors", "--plot", tmp_path / "row.png", "--row", 2)
    assert code == 2 and "--row must be one of the 2 rows" in replay.errors


def test_findings_of_paged_keys():
    call = ScoreCall(**served([[7, 1], [2, 2050], [4, -1], [5, 0], [3, 3]], [128, 100, 90, 10, -4], 2051, 2**20))
    call.key_scales[5, 10:] = call.key_scales[0] = torch.nan  # beyond the window
    call.key_scales[7, 63] = torch.inf
    call.keys.view(torch.uint8)[1, :2, 5] = 0x7F
    call.weights[3, 9] = torch.nan
    findings = score.explain(call)
    assert by_kind(findings) == {
        "clamped": (1, 4),
        "empty": (1, 4),
        "no_page": (1, 2),
        "far_keys": (1, 1),
        "bad_query": (1, 3),
        "bad_keys": (1, 0),
    }
    counts = {finding.kind: finding.text.partition("up to ")[2].partition(",")[0] for finding in findings}
    assert (counts["no_page"], counts["far_keys"], counts["bad_keys"]) == ("26", "36", "3")


def test_findings_of_packed_keys():
    windows = {"starts": torch.tensor([600, 0, 701]), "seq_lens": torch.tensor([701, 10, 900])}
    call = ScoreCall(**packed("cpu", rows=3, cols=900, dtype=torch.float16) | windows)
    call.keys[700, 3] = call.keys[10, 0] = torch.inf
    assert by_kind(score.explain(call)) == {"bad_keys": (1, 0)}


def test_ties_are_counted_in_as_many_rows_as_a_cpu_can_score(monkeypatch):
    call = IndexCall(k=20, **served(TABLE, LENGTHS, pages=10))
    call.weights[[0, 2]] = 0
    assert by_kind(index.explain(call)) == {"no_page": (1, 2), "short": (1, 3), "ties": (2, 0)}
    monkeypatch.setattr(index, "_MAX_SCORED", 2 * 128)
    assert index.explain(call)[-1].text == "1 row(s) with ties at the cutoff (counted from row 2): up to 64, in row 2"
