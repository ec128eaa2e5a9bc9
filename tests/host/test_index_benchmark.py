"""The benchmark's suites of `index`. The CPU references stand in for the kernels."""

import pytest
import torch

import dsa_indexer
from scripts.benchmark.command import choose_index_tasks, main
from scripts.benchmark.indexing import kernels, measure
from scripts.benchmark.indexing.suites import SUITES
from scripts.benchmark.results import Results, Row
from scripts.benchmark.scoring import kernels as scorers
from scripts.benchmark.scoring.suites import Case
from scripts.benchmark.suites import Task
from scripts.benchmark.summary import summarize

TINY = Case("prefill", 1, 3, 70, 32, k=9)


def times_of(case, *names):
    return measure.measure(Task("index", case, list(names), "graph", "cpu")).times


@pytest.mark.usefixtures("eager_graphs")
def test_every_kind_of_case_is_answered_right(monkeypatch):
    monkeypatch.setattr(measure, "make_layers", lambda inputs: ([inputs], 1))
    cases = {case for suite in SUITES.values() for case in suite.cases}
    for case in {case._replace(group="", requests=2, tokens=3, cols=1100, heads=32, k=1099) for case in cases}:
        case = case._replace(cols=6144) if case.lengths == "short" else case
        assert times_of(case, *kernels.OURS) == dict.fromkeys(kernels.OURS, 32.0), case


def test_every_case_has_its_own_name_and_binaries():
    for suite in SUITES.values():
        assert len({case.name for case in suite.cases}) == len(suite.cases)
    tasks = choose_index_tasks(["index", "score"], "", None)
    assert sorted(task.case.k for task in tasks) == [512] * 3 + [1024] + [2048] * 19
    kernels = {config.entry.split(".")[2] for config in measure.configs(tasks[0], "sm_90a")}
    assert kernels == {"indexer", "top_k", "fused"}


@pytest.mark.usefixtures("eager_graphs")
@pytest.mark.parametrize(
    ("spoil", "figure"),
    [
        (lambda out: None, 2.0),
        (lambda out: out.copy_(torch.arange(9)), "WRONG"),
        (lambda out: out[:, 0].copy_(out[:, 1]), "WRONG"),
        (lambda out: out[0, 0].fill_(70), "WRONG"),
        (lambda out: 1 / 0, "ERROR"),
    ],
)
def test_today_pairs_the_peers_and_only_right_answers_are_timed(spoil, figure, monkeypatch):
    def selector(scores, lengths, k, out):
        return [lambda: spoil(dsa_indexer.top_k(scores, lengths, k, out=out).indices)]

    monkeypatch.setattr(kernels.scorers, "find_peers", lambda: {"absent": lambda inputs: None, "some": scorers.ours})
    monkeypatch.setattr(kernels.selectors, "find_peers", lambda file: {"sglang": selector})
    measure.prepare([Task("index", TINY, ["ours", "today"], "graph", "cpu")])
    assert times_of(TINY, "today", "ours") == {"today": figure, "ours": 2.0}


def test_a_saved_run_gives_its_summary_and_tables(tmp_path):
    rows = [
        Row("index", TINY, {"ours": 10.0, "ordered": 11.0, "two_calls": 9.0, "today": 15.0}, 100, 0, 5000),
        Row("index-scaling", TINY, {"ours": 10.0}, 100, 2**27, 5000),
        Row("index-host", TINY, {"ours": 10.0, "two_calls": 12.0}, 100, 0, 5000),
    ]
    results = Results("H100", "torch", "Peers: some.", 100.0, rows, {TINY.dtype: 1000.0})
    assert {each.title: round(each.mean, 2) for each in summarize(results, rows[:1])} == {
        "Best peer / ours, all cases": 1.5,
        "Best peer / ours, prefill": 1.5,
        "Two calls / ours": 0.9,
        "Ordered / ours": 1.1,
    }
    results.save(saved := tmp_path / "run.json")
    assert Results.load(saved) == results
    assert main(["--load", str(saved), "--markdown", str(tmp_path / "run.md")]) == 0
    assert "128.0 |" in (tmp_path / "run.md").read_text()
