"""The benchmark's timing loop, workers and reports, and its suites of `top_k`. The CPU reference is the kernel."""

import itertools
import types

import pytest
import torch

import dsa_indexer
from scripts.benchmark import clocks, workers
from scripts.benchmark.command import main
from scripts.benchmark.measure import measure
from scripts.benchmark.operators import SUITES, benchmark_of
from scripts.benchmark.results import Measurement, Results
from scripts.benchmark.table import summarize, to_markdown
from scripts.benchmark.tasks import OWN_KERNELS, PEERS, Task
from scripts.benchmark.top_k import inputs, peers
from scripts.benchmark.top_k.suites import TOP_K_SUITES, TopKCase
from scripts.benchmark.top_k.workload import TOP_K_KERNELS
from scripts.benchmark.workload import changing_shapes

TINY = TopKCase("tiny", 2, 70, 4)

PEERS_FILE = """
import os

def right(scores, lengths, k, out):
    return [lambda: out.fill_(0), lambda: out.copy_(scores.topk(k).indices)]

def tiring(scores, lengths, k, out, fail):
    # It passes the first check, of two launches.
    launches = iter([right(scores, lengths, k, out)[1]] * 2)
    return [lambda: next(launches, fail)()]

PEERS = {
    "tires": lambda *call: tiring(*call, lambda: None),
    "dies_late": lambda *call: tiring(*call, lambda: os._exit(1)),
    "wrong": lambda scores, lengths, k, out: [lambda: out.fill_(0)],
    "absent": lambda *_: [],
    "refuses": lambda *_: 1 / 0,
    "dies": lambda *_: os._exit(1),
    "right": right,
}
"""


def saved_run(ours=10.0, gpu="H100"):
    bell = TopKCase("decode", 16, 4096, 64)
    crowded = TopKCase("hard", 16, 4096, 64, scores="crowded")
    rows = [
        Measurement("main", bell, {"ours": ours, "ordered": 11.0, "cudnn": 40.0, "gvr2": 20.0}, 160_000_000, 0),
        Measurement("main", crowded, {"ours": 12.0, "ordered": 12.0, "cudnn": 96.0, "gvr2": "WRONG"}, 1000, 0),
        Measurement("scaling", bell, {"ours": 5.0}, 1000, 2**25),
        Measurement("scaling", bell._replace(rows=160), {"ours": 55.0}, 1000, 2**25),
    ]
    return Results(gpu, "torch", "Peers: some.", 2e7, rows)


def test_every_kind_of_input_can_be_made():
    cases = [case for suite in TOP_K_SUITES.values() for case in suite.cases]
    for case in {case._replace(group="", rows=3, cols=64, k=8) for case in cases}:
        scores = inputs.make_scores(case, "cpu")
        assert scores.shape == (3, 64) and scores.dtype == getattr(torch, case.dtype) and not scores.isnan().any()
        assert (scores[1].data_ptr() % 16 == 0) == (case.layout == "aligned")
        assert inputs.make_lengths(case, "cpu").shape == (3,)


def test_every_case_has_its_own_name_and_every_suite_kernels_that_exist():
    assert [len(SUITES[name].cases) for name in ("main", "score", "index")] == [30, 23, 23]
    for name, suite in SUITES.items():
        assert len({case.name for case in suite.cases}) == len(suite.cases)
        assert set(suite.kernels) - {PEERS} <= set(benchmark_of(name).kernels) <= {*OWN_KERNELS, "torch", "server"}


def test_uneven_lengths():
    one_long, _, near_k = (inputs.make_lengths(case, "cpu") for case in SUITES["uneven"].cases[:3])
    assert sorted(one_long.tolist()) == [4096] * 127 + [2**20]
    assert 1848 <= near_k.min() < 2048 < near_k.max() < 2248


def test_each_target_can_be_read_from_the_summary():
    def worst(suite):
        cases, kernels, *_ = SUITES[suite]
        times = [{"ours": 10.0 if case.scores == "bell" else 40.0, "torch": 20.0, "peers": 15.0} for case in cases]
        rows = [
            Measurement(suite, case, {name: each[name] for name in kernels}, case.rows * case.cols * 2, 0)
            for case, each in zip(cases, times, strict=True)
        ]
        results = Results("H100", "torch", "Peers: some.", 2**32, rows)
        assert ("Ours / the floor |" in to_markdown(results)) == (suite == "long")
        return {each.title: (len(each.ratios), each.ratios[each.worst]) for each in summarize(results, rows)}

    assert worst("uneven")["Best peer / ours, uneven"] == (6, 0.375)
    assert worst("corners") == {"Other scores / bell-shaped ones": (4, 4.0), "torch.topk / ours": (8, 0.5)}
    assert worst("long") == {"Ours / the floor, in cases that move over 120 MB": (19, 320.0)}


def test_peers_are_found_on_the_path_and_the_others_named(tmp_path, monkeypatch):
    (tmp_path / "peer_libs").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(peers, "find_top_k_peers", peers.find_top_k_peers.__wrapped__)
    found, _, skipped = peers.describe_top_k_peers(None).partition("Skipped")
    assert "sglang" in found and "deepselect16" in found and "gvr2" in found + skipped


@pytest.mark.usefixtures("eager_graphs")
@pytest.mark.parametrize("kernel", ["ours", "ordered", "allocating", "paged"])
def test_our_kernels_pass_what_their_names_say(kernel, monkeypatch):
    calls = []

    def top_k(*arguments, real=dsa_indexer.top_k, **options):
        calls.append((options["deterministic"], "out" in options, "page_table" in options))
        return real(*arguments, **options)

    monkeypatch.setattr(dsa_indexer, "top_k", top_k)
    *_, row = measure(Task("main", TINY, [kernel, "torch"], device="cpu"))
    assert row.times == {kernel: 2.0, "torch": 2.0}
    assert set(calls) == {(kernel == "ordered", kernel != "allocating", kernel == "paged")}


def test_every_timed_call_of_a_changing_case_has_a_new_shape(monkeypatch):
    shapes = []

    def note_shape(scores, lengths, k, out):
        (launch,) = TOP_K_KERNELS["ordered"](scores, lengths, k, out)
        return [lambda: (shapes.append(scores.shape), launch())]

    monkeypatch.setitem(TOP_K_KERNELS, "ours", note_shape)
    monkeypatch.setitem(TOP_K_KERNELS, "paged", note_shape)
    monkeypatch.setattr(clocks, "HOST_CALLS", 5)
    case = TopKCase("eager", 8, 100, 4, changing=True)
    *_, row = measure(Task("host", case, ["ours", "paged", "torch"], "host", rounds=3, device="cpu"))
    assert row.time("ours") and row.time("paged") and row.times["torch"] == "-"
    timed = shapes[4:-4]  # each kernel is launched twice to check it, before and after
    assert len(set(timed)) == len(timed) == 2 * 3 * 5


def test_the_host_suites_never_run_out_of_new_shapes():
    wanted = {}
    for suite in SUITES.values():
        for case in suite.cases:
            if case.changing:
                size = case.rows, case.cols // (getattr(case, "page_size", None) or 1)
                wanted[size] = wanted.get(size, 0) + len(suite.kernels) * suite.rounds * clocks.HOST_CALLS
    assert wanted
    for size, count in wanted.items():
        assert len(set(itertools.islice(changing_shapes.__wrapped__(*size), count))) == count, size


def test_contenders_take_turns_and_get_their_medians(monkeypatch):
    now = types.SimpleNamespace(seconds=0)
    turns = []

    def launch(name, *durations):
        durations = iter(durations)

        def run():
            turns.append(name)
            now.seconds += next(durations)

        return [run]

    monkeypatch.setattr(clocks, "HOST_CALLS", 1)
    monkeypatch.setattr(clocks, "time", types.SimpleNamespace(perf_counter=lambda: now.seconds))
    assert clocks.time_host_in_turn([launch("a", 9, 1, 2), launch("b", 4, 5, 90)], 3) == [2e6, 5e6]
    assert [sorted(turns[first : first + 2]) for first in (0, 2, 4)] == [["a", "b"]] * 3


def test_only_right_answers_are_timed_and_a_crash_stops_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "_MAX_CRASHES", 1)
    monkeypatch.setattr(workers, "job_count", lambda jobs: 1)
    monkeypatch.setattr(workers, "prepare", len)  # or one more process would die
    peers_file = tmp_path / "peers.py"
    peers_file.write_text(PEERS_FILE)
    tasks = [
        Task("host", TINY, kernels, "host", 1, peers_file, "cpu")
        for kernels in (
            ["paged", "wrong", "tires", "absent", "refuses", "dies", "right", "torch"],
            ["dies", "dies_late", "ours"],
        )
    ]
    first, second = workers.run_tasks(tasks, [], search_seconds=0)
    words = {name: time for name, time in first.times.items() if isinstance(time, str)}
    assert words == {"wrong": "WRONG", "tires": "WRONG", "absent": "-", "refuses": "ERROR", "dies": "CRASH"}
    assert list(first.times) == tasks[0].kernels
    assert (second.times["dies"], second.times["dies_late"]) == ("SKIPPED", "CRASH")
    assert second.time("ours") and second.moved_bytes == 2 * (70 + 4) * 4


def test_a_run_loads_without_the_fields_that_have_defaults(tmp_path):
    case = '{"group": "decode", "rows": 1, "cols": 64, "k": 8}'
    row = f'{{"suite": "host", "case": {case}, "times": {{"ours": 9.5}}, "moved_bytes": 1, "scratch_bytes": 0}}'
    saved = tmp_path / "run.json"
    saved.write_text(f'{{"gpu": "H100", "software": "", "peers": "", "bytes_per_us": 1.0, "rows": [{row}]}}')
    assert "| decode 1x64 k8 full bell |  9.5 |" in to_markdown(Results.load(saved))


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
