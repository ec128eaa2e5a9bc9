"""The replay command from end to end, with real worker processes."""

import json
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

from dsa_indexer import capture
from dsa_indexer.cli import main

DATA = Path(__file__).parents[1] / "data"
FAULTY = runpy.run_path(str(DATA / "faulty_kernels.py"))
K = FAULTY["K"]


@pytest.fixture
def replay(capsys, monkeypatch):
    monkeypatch.syspath_prepend(DATA)

    def run(*arguments):
        code = main(["replay", "--json", *map(str, arguments)])
        return code, [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return run


def test_the_built_in_example(capsys):
    assert main(["replay", "--device", "cpu"]) == 0
    report = capsys.readouterr().out
    assert re.match(r"built-in example: EXACT: 3 run.*\n  ran on +the torch reference on the CPU\n  time +\d", report)
    assert re.findall(r"^  (\w+)", report, re.MULTILINE) == ["ran", "time", "operator", "input"]
    assert "operator  index" in report


def test_the_built_in_example_gives_another_kernel_scores(replay):
    code, (verdict,) = replay("--kernel", "dsa_indexer.compat.cudnn:indexer_top_k_wrapper", "--device", "cpu")
    assert (code, verdict["operator"]) == (0, "top_k") and verdict["input"].startswith("float32 4 x 32768, k 2048")


def test_a_bad_file_does_not_stop_the_others_and_nothing_is_captured(tmp_path, monkeypatch, replay):
    monkeypatch.setenv("DSA_INDEXER_CAPTURE_DIR", str(tmp_path / "captures"))
    (tmp_path / "a.pt").write_bytes(b"PK")
    torch.save(torch.randn(3, 40), tmp_path / "b.pt")
    capture.Recorder(tmp_path).save(torch.randn(0, 4), torch.zeros(0, dtype=torch.int32), 2)
    np.save(tmp_path / ".lengths.npy", np.array([40, 2, 50], np.int16))
    flags = ("-k", 5, "--seq-lens", tmp_path / ".lengths.npy", "--repeat", 7, "--device", "cpu")
    code, verdicts = replay(tmp_path, DATA / "capture-v1.safetensors", *flags)
    assert code == 2
    assert [(verdict["status"], verdict["runs"]) for verdict in verdicts] == [("refused", 0)] + [("exact", 7)] * 3
    assert [finding["row"] for finding in verdicts[1]["findings"][:2]] == [2, 1]
    assert not (tmp_path / "captures").exists()


def test_every_kind_of_fault_is_caught_and_the_rest_still_runs(tmp_path, replay):
    expected = {
        K.DROPS_THE_BEST: ("wrong", "run 1: row 2: the chosen scores are not the largest"),
        K.SKIPS_A_SLOT: ("wrong", "run 1: row 0: a valid slot holds no column of the window"),
        K.OVERRUNS_SCRATCH: ("wrong", "run 1: a store landed 8 bytes past the end of the kernel's int32 [10] buffer"),
        K.WRITES_ITS_INPUT: ("wrong", "run 1: the input scores was written to"),
        K.FAILS_LATER: ("wrong", "run 3: row 1: a column is chosen twice"),
        K.RETURNS_FLOATS: (
            "wrong",
            "run 1: the indices are torch.float32 [4, 14] on cpu, not torch.int32 [4, 14] on cpu",
        ),
        K.RAISES: ("crashed", "run 1: RuntimeError: out of candidates"),
        K.STORES_WILDLY: ("crashed", "run 1: the process was killed by signal 11 (Segmentation fault)"),
        K.SOUND: ("exact", None),
        K.HANGS: ("hung", "run 1: no answer in 5 s"),
    }
    scores = torch.randn(4, 50)
    scores[2, 7] = FAULTY["POISON_SCORE"]
    for k in expected:
        capture.Recorder(tmp_path, keep=99).save(scores, None, int(k))
    code, verdicts = replay(tmp_path, "--kernel", "faulty_kernels:top_k", "--timeout", 5, "--device", "cpu")
    assert code == 1
    assert [(verdict["status"], verdict["reason"]) for verdict in verdicts] == list(expected.values())
    assert all(verdict["findings"] and verdict["ran_on"] == "faulty_kernels:top_k on the CPU" for verdict in verdicts)


def test_a_failure_is_plotted_and_cut_down_to_its_row(tmp_path, replay):
    scores = torch.randn(30, 64)[:, 3:53]
    scores[17, 7] = FAULTY["POISON_SCORE"]
    path = capture.Recorder(tmp_path).save(scores, None, int(K.DROPS_THE_BEST))
    outputs = ("--shrink", tmp_path / "small.safetensors", "--plot", tmp_path / "row.svg")
    code, (verdict,) = replay(path, "--kernel", "faulty_kernels:top_k", *outputs, "--device", "cpu")
    assert (code, verdict["row"]) == (1, 17)
    small = capture.load(tmp_path / "small.safetensors")["scores"]
    assert torch.equal(small, scores[17:18]) and small.data_ptr() % 256 == scores[17].data_ptr() % 256
    assert "Row 17" in (tmp_path / "row.svg").read_text()
    assert [each.stat().st_mode & 0o777 for each in tmp_path.iterdir()] == [0o600] * 3


def test_a_kernel_that_cannot_be_imported_is_bad_input(replay):
    code, (verdict,) = replay("--kernel", "faulty_kernels:absent", "--device", "cpu")
    assert code == 2 and verdict["reason"].startswith("cannot import --kernel faulty_kernels:absent: AttributeError")


def test_a_lack_of_memory_is_not_the_kernels_crash(tmp_path, replay):
    for k in K.STARVES_THE_CHECKER, K.IS_KILLED:
        capture.Recorder(tmp_path).save(torch.randn(4, 50), None, int(k))
    code, (starved, killed) = replay(tmp_path, "--kernel", "faulty_kernels:top_k", "--device", "cpu")
    assert (code, starved["status"], killed["status"]) == (3, "error", "error")
    assert re.match("check of run 1: .*can't allocate memory", starved["reason"])
    assert killed["reason"].endswith("probably for lack of memory")


@pytest.mark.parametrize("bug", [ValueError, TypeError, RuntimeError])
@pytest.mark.parametrize("paths", [[], [str(DATA / "capture-v1.safetensors")]])
def test_the_librarys_own_error_is_not_bad_input(monkeypatch, capsys, bug, paths):
    def fail(*_):
        raise bug("ours")

    monkeypatch.setattr(torch, "stack", fail)
    assert main(["replay", *paths]) == 3
    assert "Traceback" in capsys.readouterr().err
