"""The benchmark's suites of `score`. The CPU reference stands in for the kernel."""

import pytest
import torch

from scripts.benchmark import clocks
from scripts.benchmark.command import main
from scripts.benchmark.measure import measure
from scripts.benchmark.results import Measurement, Results
from scripts.benchmark.score import peers, workload
from scripts.benchmark.score.inputs import make_inputs
from scripts.benchmark.score.suites import FP8, SCORE_SUITES, ScoreCase
from scripts.benchmark.table import summarize
from scripts.benchmark.tasks import LIKES, Task

TINY = ScoreCase("prefill", 1, 3, 70, 32)


def test_every_kind_of_case_is_scored_right():
    cases = {case for suite in SCORE_SUITES.values() for case in suite.cases}
    tiny = {case._replace(group="", requests=2, tokens=3, cols=70, heads=4, changing=False) for case in cases}
    for case in tiny:
        case = case if case.lengths == "full" else case._replace(cols=6144)
        *_, row = measure(Task("score-error", case, ["ours", "allocating"], "error", device="cpu"))
        assert row.times["ours"] == row.times["allocating"] < 1e-6, case


@pytest.mark.parametrize("page_size", [None, 16])
def test_changing_shapes_are_scored_right(page_size, monkeypatch):
    monkeypatch.setattr(clocks, "HOST_CALLS", 3)
    requests, tokens = (8, 1) if page_size else (1, 8)
    case = ScoreCase("eager", requests, tokens, 200, 4, page_size=page_size, changing=True)
    *_, row = measure(Task("score-host", case, ["ours", "allocating"], "host", rounds=2, device="cpu"))
    assert row.time("ours") and row.time("allocating")


def test_every_case_has_its_binaries():
    for name, suite in SCORE_SUITES.items():
        for case in suite.cases:
            configs = workload.score_configs(Task(name, case, list(suite.kernels)), "sm_90a")
            imitated = [config.like for config in configs if config.mma != "wgmma"]
            assert configs[0].mma == "wgmma" and imitated == [LIKES[each] for each in suite.kernels if each in LIKES]


@pytest.mark.parametrize("page_size", [None, 64])
def test_only_right_answers_are_timed(page_size, eager_graphs, monkeypatch):
    others = {
        "wrong": lambda inputs: peers.Scoring(lambda: torch.zeros(3, 70)),
        "idle": lambda inputs: peers.Scoring(workload.ours(inputs).launch().detach),
        "absent": lambda inputs: None,
        "refuses": lambda inputs: 1 / 0,
    }
    monkeypatch.setattr(workload, "find_score_peers", lambda: others)
    *_, row = measure(Task("score", TINY._replace(page_size=page_size), [*others, "ours"], device="cpu"))
    assert row.times == {"wrong": "WRONG", "idle": "WRONG", "absent": "-", "refuses": "ERROR", "ours": 2.0}
    assert (row.flops, row.moved_bytes) == (2 * 128 * 32 * 207, 70 * 132 + 3 * 32 * 128 + 4 * 207)


def test_deepgemm_gets_room_for_whole_tiles_and_two_drafts_a_request(monkeypatch):
    calls = {}
    monkeypatch.setattr(peers, "_call_deepgemm", lambda name, *arguments: calls.update({name: arguments}))
    assert peers.deepgemm(make_inputs(TINY, "cpu")).launch().shape == (4, 256)
    assert calls["packed"][7:] == (3, 32, 128, 256)
    peers.deepgemm(make_inputs(ScoreCase("decode", 3, 4, 70, 64, page_size=64), "cpu")).launch()
    assert calls["paged"][3].tolist() == [68, 70] * 3 and calls["paged"][7:] == (6, 2, 64, 6, 4, 256)


def test_deepgemm_is_found_on_the_path(tmp_path, monkeypatch):
    (tmp_path / "peer_libs").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    assert "deepgemm" not in peers.find_score_peers()
    (tmp_path / "peer_libs/deepgemm.so").touch()
    assert "deepgemm" in peers.find_score_peers()


def test_a_saved_run_gives_its_summary_and_tables(tmp_path):
    rows = [
        Measurement("score-scaling", TINY, {"ours": 10.0, "deepgemm": 15.0}, 100, 0, 5000),
        Measurement("score-scaling", TINY._replace(cols=700), {"ours": 110.0, "deepgemm": "-"}, 2200, 0, 5000),
        Measurement("score-error", TINY, {"ours": 2.5e-4}, 100, 0, 5000),
    ]
    results = Results("H100", "torch", "Scoring peers: some.", 100.0, rows, {FP8: 1000.0})
    assert {each.title: round(each.mean, 2) for each in summarize(results, rows[:2])} == {
        "Best peer / ours, all cases": 1.5,
        "Best peer / ours, prefill": 1.5,
        "Ours / the floor, prefill": 3.16,
        "Growth in time / growth in cols": 1.1,
    }
    results.save(saved := tmp_path / "run.json")
    assert Results.load(saved) == results
    assert main(["--load", str(saved), "--compare", str(saved), "--markdown", str(tmp_path / "run.md")]) == 0
    assert "2.5e-04" in (tmp_path / "run.md").read_text()
