"""The benchmark's suites of `score`. The CPU reference stands in for the kernel."""

import os

import pytest
import torch

from scripts.benchmark.command import choose_score_tasks, main
from scripts.benchmark.results import Results, Row
from scripts.benchmark.scoring import kernels, measure, peers, worker
from scripts.benchmark.scoring.inputs import make_inputs
from scripts.benchmark.scoring.suites import FP8, SUITES, Case
from scripts.benchmark.suites import Task
from scripts.benchmark.summary import summarize

TINY = Case("prefill", 1, 3, 70, 32)


def test_every_kind_of_case_is_scored_right():
    cases = {case for suite in SUITES.values() for case in suite.cases}
    tiny = {case._replace(group="", requests=2, tokens=3, cols=70, heads=4) for case in cases}
    for case in tiny:
        case = case if case.lengths == "full" else case._replace(cols=6144)
        row = measure.measure(Task("score-error", case, ["ours", "allocating"], "error", "cpu"))
        assert row.times["ours"] == row.times["allocating"] < 1e-6, case


def test_every_case_has_its_own_name_and_a_binary():
    assert len(choose_score_tasks(["score", "main"], "", None)) == 23
    for suite in SUITES.values():
        assert len({case.name for case in suite.cases}) == len(suite.cases)
    for task in choose_score_tasks(list(SUITES), "", None):
        for name in set(task.kernels) & set(kernels.OURS):
            assert (kernels.config_of(task.case, name, "sm_90a").mma == "wgmma") == ("like" not in name)


@pytest.mark.parametrize("page_size", [None, 64])
def test_only_right_answers_are_timed(page_size, eager_graphs, monkeypatch):
    others = {
        "wrong": lambda inputs: peers.Way(lambda: torch.zeros(3, 70)),
        "idle": lambda inputs: peers.Way(kernels.ours(inputs).launch().detach),
        "absent": lambda inputs: None,
        "refuses": lambda inputs: 1 / 0,
    }
    monkeypatch.setattr(kernels, "find_peers", lambda: others)
    row = measure.measure(Task("score", TINY._replace(page_size=page_size), [*others, "ours"], "graph", "cpu"))
    assert row.times == {"wrong": "WRONG", "idle": "WRONG", "absent": "-", "refuses": "ERROR", "ours": 2.0}
    assert (row.flops, row.moved_bytes) == (2 * 128 * 32 * 207, 70 * 132 + 3 * 32 * 128 + 4 * 207)


def test_deepgemm_gets_room_for_whole_tiles_and_two_drafts_a_request(monkeypatch):
    calls = {}
    monkeypatch.setattr(peers, "_call_deepgemm", lambda name, *arguments: calls.update({name: arguments}))
    assert peers.deepgemm(make_inputs(TINY, "cpu")).launch().shape == (4, 256)
    assert calls["packed"][7:] == (3, 32, 128, 256)
    peers.deepgemm(make_inputs(Case("decode", 3, 4, 70, 64, page_size=64), "cpu")).launch()
    assert calls["paged"][3].tolist() == [68, 70] * 3 and calls["paged"][7:] == (6, 2, 64, 6, 4, 256)


def test_deepgemm_is_found_on_the_path(tmp_path, monkeypatch):
    (tmp_path / "peer_libs").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    assert "deepgemm" not in peers.find_peers()
    (tmp_path / "peer_libs/deepgemm.so").touch()
    assert "deepgemm" in peers.find_peers()


class Fatal(str):
    """A kernel's name that ends the process which unpickles it."""

    def __reduce__(self):
        return os._exit, (1,)


def test_a_peers_crash_leaves_ours_and_the_other_suites(monkeypatch):
    monkeypatch.setattr(worker, "_MAX_CRASHES", 1)
    monkeypatch.setattr(measure, "prepare", len)
    crashing = Task("score", TINY, ["ours", Fatal("peer")], "error", "cpu")
    first, second, third = worker.run_tasks([crashing, crashing, crashing._replace(suite="b", kernels=["ours"])], None)
    assert first.time("ours") and first.times["peer"] == "CRASH"
    assert second.times["ours"] == "SKIPPED" and third.time("ours")


def test_a_saved_run_gives_its_summary_and_tables(tmp_path):
    rows = [
        Row("score-scaling", TINY, {"ours": 10.0, "deepgemm": 15.0}, 100, 0, 5000),
        Row("score-scaling", TINY._replace(cols=700), {"ours": 110.0, "deepgemm": "-"}, 2200, 0, 5000),
        Row("score-error", TINY, {"ours": 2.5e-4}, 100, 0, 5000),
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
