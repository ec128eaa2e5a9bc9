"""A program written against version 0.1.0 keeps working: its names, arguments, flags, variables, op and captures."""

import hashlib
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import dsa_indexer
from dsa_indexer import cli
from dsa_indexer.jit import cache
from dsa_indexer.ops.top_k.launch import top_k_variants
from scripts.benchmark import command as benchmark

ROOT = Path(__file__).parents[2]

COMMAND_LINES = [
    "replay",
    "replay a b --repeat 2 --kernel m:f --device cpu --timeout 1.5 --sanitize --tool memcheck --tool racecheck",
    "replay --device cuda --tool synccheck --tool initcheck --json --plot a.png --row 1 --shrink a.safetensors",
    "replay --top-k 4 --seq-lens 9 --starts a.npy --next-n 2 --compress-ratio 4 --lengths-are ends --max-gb 0.5",
    "replay -k 4 --lengths-are counts --key seq_lens=ke --key k=arg_2 --dtype bfloat16 --return-values",
    "check",
    "check --require-arch sm_100 --sanitize --captures crashes --junit gate.xml --cases padding_lanes --quick",
    "check --sanitize memcheck racecheck synccheck --dtype float32 bfloat16 float16 --k 5 2048 --jobs 2 --timeout 1.5",
    "warm --k 512 2048 --k 7 --dtype float32 bfloat16 float16 --arch sm_90a sm_100a sm_103a sm_120a --jobs 2",
    "cache",
    "cache list",
    "cache clear",
]


def test_a_result_has_three_fields():
    assert dsa_indexer.TopKResult._fields == ("indices", "values", "counts")


@pytest.mark.parametrize("line", COMMAND_LINES)
def test_a_released_command_line_is_accepted(line):
    assert cli._parser().parse_args(shlex.split(line)).command == line.split()[0]


def test_the_benchmarks_released_command_line_is_accepted():
    suites = ["main", "shapes", "layouts", "scaling", "paging", "hostile", "host"]
    files = "--peers-from p.py --load a.json --json b.json --markdown a.md --plot a.png --compare c.json"
    line = f"--suite {' '.join(suites)} --cases small --kernels ours ordered {files} --tolerance 0.2"
    assert benchmark._parser().parse_args(line.split()).suite == suites


def test_the_capture_variables(tmp_path):
    settings = {"DIR": str(tmp_path), "KEEP": "2", "MAX_GB": "0.0001"}
    environment = os.environ | {f"DSA_INDEXER_CAPTURE_{name}": value for name, value in settings.items()}
    script = "import torch, dsa_indexer\nfor cols in 5, 6, 7, 10**5: dsa_indexer.top_k(torch.zeros(1, cols), None, 2)"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=environment, check=True)
    assert [dsa_indexer.capture.load(path)["scores"].shape[1] for path in sorted(tmp_path.iterdir())] == [6, 7]


@pytest.mark.parametrize(("variable", "below"), [("DSA_INDEXER_CACHE_DIR", ""), ("XDG_CACHE_HOME", "dsa_indexer")])
def test_the_cache_variables(variable, below, tmp_path, monkeypatch):
    monkeypatch.delenv("DSA_INDEXER_CACHE_DIR", raising=False)
    monkeypatch.setenv(variable, str(tmp_path))
    monkeypatch.setenv("DSA_INDEXER_NO_COMPILE", "1")
    monkeypatch.setattr(cache, "_loaded", {})
    with pytest.raises(RuntimeError, match=f"DSA_INDEXER_NO_COMPILE is set, and {tmp_path / below}/float32"):
        cache.load(top_k_variants("float32", 512, "sm_90a")[0])


def test_a_version_1_capture_opens_whole(device):
    path = ROOT / "tests/data/capture-v1.safetensors"
    assert hashlib.sha256(path.read_bytes()).hexdigest()[:16] == "97433c26e48f4520", "this file is never written again"
    arguments = dsa_indexer.capture.load(path, device)
    scalars = {"k": 4, "next_n": 1, "compress_ratio": 1, "deterministic": True, "ties": "first"}
    assert {name: arguments[name] for name in scalars} == scalars
    scores = arguments["scores"]
    assert (scores.shape, scores.stride(), scores.data_ptr() % 256) == ((3, 10), (16, 1), 76)
    assert (arguments["seq_lens"].tolist(), arguments["starts"].tolist()) == ([10, 4, -1], [0, 2, 0])
    result = dsa_indexer.top_k(**arguments)
    assert result.indices is arguments["out"] and result.values is arguments["out_values"]
    assert result.indices.tolist() == [[6, 7, 8, 9], [2, 3, -1, -1], [-1, -1, -1, -1]]
    assert result.values[1].tolist() == [12, 13, -torch.inf, -torch.inf]
