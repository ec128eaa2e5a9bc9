"""The benchmark's search for the worst scores, and its pool of workers. The CPU reference stands in for the kernel."""

import contextlib
import functools
import inspect
import itertools
import shlex
import types

import pytest
import torch

from dsa_indexer.gate.cases.top_k.patterns import PATTERNS
from dsa_indexer.ops.device import Target
from dsa_indexer.ops.top_k.launch import bucket
from scripts.benchmark import clocks, command, workers
from scripts.benchmark.results import Measurement, Results
from scripts.benchmark.table import to_markdown
from scripts.benchmark.tasks import Task
from scripts.benchmark.top_k import inputs, search
from scripts.benchmark.top_k.suites import TopKCase


class InThisProcess:
    """Stands in for a worker's process."""

    def send(self, function, *arguments):
        returned = function(*arguments)
        self.answers = returned if inspect.isgenerator(returned) else iter([returned])

    def receive(self, timeout):
        return next(self.answers)


@pytest.fixture
def on_the_cpu(monkeypatch, eager_graphs):
    """The whole command in this process, on small shapes, where each case takes a second."""
    monkeypatch.setattr(workers, "Child", lambda: contextlib.nullcontext(InThisProcess()))
    monkeypatch.setattr(workers, "time", types.SimpleNamespace(monotonic=itertools.count().__next__))
    monkeypatch.setattr(workers, "warm_configs", list)
    monkeypatch.setattr(clocks, "GRAPH_LAUNCHES", 1)
    monkeypatch.setattr(clocks, "copy_bandwidth", lambda: 3e6)
    monkeypatch.setattr(search, "_SHAPES", 10)
    monkeypatch.setattr(search, "_MOST_COLS", 2**13)
    monkeypatch.setattr(search, "_MOST_SCORES", 2**14)
    for name, answer in {"is_available": True, "current_device": 0, "get_device_name": "H100"}.items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    monkeypatch.setattr(command, "target_of", lambda device: Target("sm_90a", 132, 16))
    monkeypatch.setattr(command, "Task", functools.partial(Task, device="cpu"))


def test_a_worker_times_the_peers_that_it_compiled_and_the_first_all_the_rest(on_the_cpu, monkeypatch):
    sent = []

    def send(worker, function, work):
        sent.append((worker, work))
        worker.answers = iter([Measurement("any", None, {"ours": 1.0, "peer": 1.0}, 0, 0)])

    monkeypatch.setattr(InThisProcess, "send", send)
    monkeypatch.setattr(workers, "job_count", lambda jobs: 2)
    tasks = [Task("main", TopKCase("tiny", rows, 70, 4), ["ours", "peer"]) for rows in (1, 2, 3)]
    tasks += [tasks[1]._replace(suite="layouts", kernels=["ours"]), tasks[1]._replace(suite="search")]
    assert len(list(workers.run_tasks(tasks, [], search_seconds=9))) == 5
    (first, first_share), (second, second_share), *timed = sent
    assert (first_share, second_share) == ([tasks[0], tasks[2]], [tasks[1]])
    assert timed == list(zip([first, second, first, first, first], tasks, strict=True))


def test_a_seed_fixes_the_cases():
    assert search.at_random(1) == search.at_random(1) != search.at_random(2)


def test_the_first_cases_reach_every_family_and_kind_of_scores_and_follow_their_twins():
    cases = search.at_random(0).cases[:3000]
    assert len({(case.dtype, bucket(case.k)) for case in cases}) == 12
    assert {case.scores for case in cases} == {*PATTERNS, *inputs.gate_rows()}
    assert max(case.cols for case in cases) > 2**23 and max(case.rows for case in cases) > 2**13
    for before, case in itertools.pairwise(cases):
        assert case.k < case.cols and case.rows * case.cols <= 2**27
        assert case.scores == "bell" or case._replace(scores="") == before._replace(scores="")


def test_the_search_ends_in_time_and_its_command_repeats_a_case(on_the_cpu, tmp_path, capsys):
    saved = str(tmp_path / "run.json")
    assert command.main(["--suite", "search", "--seed", "3", "--seconds", "12.5", "--json", saved]) == 0
    rows = Results.load(tmp_path / "run.json").rows
    assert [row.case for row in rows] == search.at_random(3).cases[:12]
    assert all(row.time("ours") and row.time("torch") for row in rows)
    line = next(line for line in capsys.readouterr().out.splitlines() if "--repeat" in line)
    assert command.main([*shlex.split(line)[3:], "--json", saved]) == 0
    assert [row.case for row in Results.load(tmp_path / "run.json").rows] == [row.case for row in rows[:2]]


def test_the_report_has_the_worst_by_each_measure():
    bell = TopKCase("float32", 4, 4096, 64)
    times = {"bell": (10.0, 50.0), "runs": (40.0, 80.0), "nans.2": (20.0, 15.0), "ramp": ("WRONG", 50.0)}
    times |= {f"other{number}": (11.0, 50.0) for number in range(30)}
    rows = [
        Measurement("search", bell._replace(scores=scores), {"ours": ours, "torch": topk}, 1000, 0)
        for scores, (ours, topk) in times.items()
    ]
    results = Results("H100", "torch", "Peers: none.", 3e6, rows)
    lines = [" ".join(line.split()) for line in to_markdown(results).splitlines()]
    assert [line for line in lines if line.startswith("| float32")][:2] == [
        "| float32 4x4096 k64 full runs | 40.0 | 80.0 | 4.00 | 2.00 |",
        "| float32 4x4096 k64 full nans.2 | 20.0 | 15.0 | 2.00 | 0.75 |",
    ]
    assert sum(line.startswith("| float32") for line in lines) == 10
    repeated = [search.repeating(shlex.split(line)[-1]).cases for line in lines if "--repeat" in line]
    assert repeated == [[bell, rows[1].case], [bell, rows[2].case]]
    assert results.faults() == ["ours is WRONG on float32 4x4096 k64 full ramp"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("runs", "takes a name like"),
        ("float64 1x100 k5 full runs", "takes a name like"),
        ("float32 0x100 k5 full runs", "takes a name like"),
        ("float32 1x100 k5 full nans.9", "no scores are called 'nans.9'"),
        ("float32 1x100 k100 full runs", "k must be"),
    ],
)
def test_a_bad_name_is_explained(name, cause, capsys):
    assert command.main(["--repeat", name]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("arguments", ["--seconds 0", "--seconds nan", "--suite hostile --repeat x"])
def test_bad_arguments(arguments):
    with pytest.raises(SystemExit, match="2"):
        command.main(arguments.split())
