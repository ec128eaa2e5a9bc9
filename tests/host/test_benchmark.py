"""The benchmark's inputs, workers and reports. The CPU reference stands in for the kernel."""

import pytest
import torch

from scripts.benchmark import inputs, kernels
from scripts.benchmark.command import choose_tasks, main
from scripts.benchmark.results import Results, Row
from scripts.benchmark.suites import SUITES, Case, Task
from scripts.benchmark.summary import summarize
from scripts.benchmark.table import to_markdown
from scripts.benchmark.workers import run_tasks

PEERS_FILE = """
import os

def right(scores, lengths, k, out):
    return [lambda: out.fill_(0), lambda: out.copy_(scores.topk(k).indices)]

PEERS = {
    "wrong": lambda scores, lengths, k, out: [lambda: out.fill_(0)],
    "absent": lambda *_: [],
    "refuses": lambda *_: 1 / 0,
    "dies": lambda *_: os._exit(1),
    "right": right,
}
"""


def saved_run(ours=10.0, gpu="H100"):
    bell, crowded = Case("decode", 16, 4096, 64), Case("hard", 16, 4096, 64, scores="crowded")
    rows = [
        Row("main", bell, {"ours": ours, "ordered": 11.0, "cudnn": 40.0, "gvr2": 20.0}, 160_000_000, 0),
        Row("main", crowded, {"ours": 12.0, "ordered": 12.0, "cudnn": 96.0, "gvr2": "WRONG"}, 1000, 0),
        Row("scaling", bell, {"ours": 5.0}, 1000, 2**25),
        Row("scaling", bell._replace(rows=160), {"ours": 55.0}, 1000, 2**25),
    ]
    return Results(gpu, "torch", "Peers: some.", 2e7, rows)


def test_every_kind_of_input_can_be_made():
    for case in {case._replace(group="", rows=3, cols=64, k=8) for suite in SUITES.values() for case in suite.cases}:
        scores = inputs.make_scores(case, "cpu")
        assert scores.shape == (3, 64) and scores.dtype == getattr(torch, case.dtype) and not scores.isnan().any()
        assert (scores[1].data_ptr() % 16 == 0) == (case.layout == "aligned")
        assert inputs.make_lengths(case, "cpu").shape == (3,)


def test_the_main_suite_has_30_cases_and_names_the_peers_that_it_skips():
    assert len({task.case.name for task in choose_tasks(["main"], "", None, None)}) == 30
    described = kernels.describe_peers(None)
    assert all(adapter.__name__ in described for adapter in kernels.MODULES)


def test_every_case_has_its_own_name():
    for suite in SUITES.values():
        assert len({case.name for case in suite.cases}) == len(suite.cases)


def test_uneven_lengths():
    one_long, _, near_k = (inputs.make_lengths(case, "cpu") for case in SUITES["uneven"].cases[:3])
    assert sorted(one_long.tolist()) == [4096] * 127 + [2**20]
    assert 1848 <= near_k.min() < 2048 < near_k.max() < 2248


def test_each_target_can_be_read_from_the_summary():
    def worst(suite):
        cases, kernels, _ = SUITES[suite]
        times = [{"ours": 10.0 if case.scores == "bell" else 40.0, "torch": 20.0, "peers": 15.0} for case in cases]
        rows = [
            Row(suite, case, {name: each[name] for name in kernels}, case.rows * case.cols * 2, 0)
            for case, each in zip(cases, times, strict=True)
        ]
        results = Results("H100", "torch", "Peers: some.", 2**32, rows)
        assert ("Ours / the floor |" in to_markdown(results)) == (suite == "long")
        return {each.title: (len(each.ratios), each.ratios[each.worst]) for each in summarize(results, rows)}

    assert worst("uneven")["Best peer / ours, uneven"] == (6, 0.375)
    assert worst("corners") == {"Other scores / bell-shaped ones": (4, 4.0), "torch.topk / ours": (8, 0.5)}
    assert worst("long") == {"Ours / the floor, in cases that move over 120 MB": (19, 320.0)}


def test_peers_are_found_on_the_path(tmp_path, monkeypatch):
    (tmp_path / "peer_libs").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    assert {"sglang", "deepselect16"} <= set(kernels.find_peers.__wrapped__(None))


def test_a_run_saved_under_a_groups_old_name_still_compares(tmp_path):
    saved_run().save(path := tmp_path / "run.json")
    path.write_text(path.read_text().replace('"hard"', '"seed"'))
    assert Results.load(path).rows[1].case.group == "small"


def test_only_right_answers_are_timed_and_a_crash_stops_nothing(tmp_path):
    (peers := tmp_path / "peers.py").write_text(PEERS_FILE)
    case, names = Case("tiny", 2, 70, 4), ["paged", *kernels.find_peers(peers), "torch"]
    tasks = [Task("host", case, each, "host", "cpu", peers) for each in (names, ["ours"])]
    first, second = run_tasks(tasks, worker_count=2)
    words = {name: time for name, time in first.times.items() if isinstance(time, str)}
    assert words == {"wrong": "WRONG", "absent": "-", "refuses": "ERROR", "dies": "CRASH"}
    assert second.time("ours") and second.moved_bytes == 2 * (70 + 4) * 4


def test_the_summary():
    results = saved_run()
    measures = {each.title: each for rows in results.by_suite().values() for each in summarize(results, rows)}
    assert {title: round(each.mean, 2) for title, each in measures.items()} == {
        "Best peer / ours, all cases": 4.0,
        "Best peer / ours, decode": 2.0,
        "Best peer / ours, hard": 8.0,
        "cuDNN / ours": 5.66,
        "Ours / the floor, in cases that move over 120 MB": 1.25,
        "Ordered / ours": 1.05,
        "Other scores / bell-shaped ones": 1.2,
        "Growth in time / growth in rows": 1.1,
    }
    assert measures["Best peer / ours, all cases"].worst.startswith("decode")


def test_a_saved_run_gives_a_table_and_a_plot_without_a_gpu(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved_run().save(tmp_path / "run.json")
    assert Results.load(tmp_path / "run.json") == saved_run()
    assert main(["--load", "run.json", "--markdown", "table.md", "--plot", "plot.png"]) == 0
    assert "WRONG" in (tmp_path / "table.md").read_text()
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("current", "code"),
    [(saved_run(10.9), 0), (saved_run(12.0), 1), (saved_run("WRONG"), 1), (saved_run(gpu="B200"), 2)],
)
def test_comparing(current, code, tmp_path):
    saved_run().save(tmp_path / "baseline.json")
    current.save(tmp_path / "current.json")
    assert main(["--load", str(tmp_path / "current.json"), "--compare", str(tmp_path / "baseline.json")]) == code


@pytest.mark.parametrize("arguments", ["--cases nothing", "--cases (", "--kernels unknown", "--load pyproject.toml"])
def test_bad_arguments(arguments):
    assert main(arguments.split()) == 2
