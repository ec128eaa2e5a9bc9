import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from score_calls import packed
from server_calls import served

import dsa_indexer
from dsa_indexer import capture
from dsa_indexer.capture.layout import Layout
from dsa_indexer.gate.cases.top_k import known_faults
from dsa_indexer.gate.cases.top_k.draw import TopKDraw
from dsa_indexer.gate.cases.top_k.suite import TopKFamily
from dsa_indexer.ops.calls import ScoreCall, ScoreResult
from dsa_indexer.ops.score.api import SCORE
from dsa_indexer.ops.score.launch import score_variants

ROOT = Path(__file__).parents[2]
FAULTY = runpy.run_path(str(ROOT / "tests/data/faulty_kernels.py"))
K = FAULTY["K"]
THROUGH_FAULTY = ("--kernel", "faulty_kernels:top_k")

DYING_JOB = """
import contextlib, sys, torch, faulty_kernels
from dsa_indexer import capture
recorder, scores = capture.Recorder(sys.argv[1], keep=1), torch.randn(4, 50, device="cuda")
for k in map(int, sys.argv[2:]):
    recorder.save(scores, None, k)
    with contextlib.suppress(RuntimeError):
        faulty_kernels.top_k(scores, None, k)
torch.cuda.synchronize()
"""


def python(*arguments):
    path = os.pathsep.join([str(ROOT), str(ROOT / "tests/data"), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    return done


def replay(*arguments):
    done = python("-m", "dsa_indexer", "replay", "--json", *arguments)
    return done.returncode, [json.loads(line) for line in done.stdout.splitlines()]


def test_a_padded_offset_view_round_trips_bit_for_bit(tmp_path):
    buffer = torch.randint(256, (40, 3001 * 4), dtype=torch.uint8, device="cuda").view(torch.float32)
    scores, lengths = buffer[1:34, 3:2900], torch.randint(-5, 3000, (33,), dtype=torch.int32, device="cuda")
    with capture.Recorder(tmp_path):
        result = dsa_indexer.top_k(scores, lengths, 705, deterministic=True)
    (path,) = tmp_path.iterdir()
    loaded = capture.load(path, "cuda")

    def with_padding(view):
        return view.as_strided((32 * 3001 + 2897 + 128,), (1,), view.storage_offset() - 64).view(torch.int32)

    assert Layout.of(loaded["scores"]) == Layout.of(scores)
    assert torch.equal(with_padding(loaded["scores"]), with_padding(scores))
    assert torch.equal(dsa_indexer.top_k(**loaded).indices, result.indices)
    code, (verdict,) = replay(path)
    assert code == 0 and torch.cuda.get_device_name() in verdict["ran_on"]
    assert f"strides (3001, 1), address {scores.data_ptr() % 256} mod 256" in verdict["input"]


def test_score_and_index_replay_from_a_few_pages_past_4_gib(tmp_path):
    table = [[4200, -1, *range(14)], [*range(4190, 4206)]]
    arguments = served(table, [1000, 900], pages=4202, page_stride=2**20, device="cuda")
    with capture.Recorder(tmp_path):
        scores = dsa_indexer.score(**arguments)
        dsa_indexer.score(**arguments, out=torch.empty_like(scores))
        result = dsa_indexer.index(**arguments, k=512, deterministic=True)
    scoring, _, indexing = sorted(tmp_path.iterdir())
    assert indexing.stat().st_size < 300_000
    assert torch.equal(dsa_indexer.score(**capture.load(scoring, "cuda")), scores)
    assert torch.equal(dsa_indexer.index(**capture.load(indexing, "cuda", max_gb=1)).indices, result.indices)
    del arguments
    torch.cuda.empty_cache()
    code, verdicts = replay(tmp_path, "--repeat", 1)
    assert (code, [verdict["operator"] for verdict in verdicts]) == (0, ["score", "score", "index"])
    assert all(verdict["captured"]["gpu"] == torch.cuda.get_device_name() for verdict in verdicts)
    assert "far_keys" in [finding["kind"] for finding in verdicts[2]["findings"]]


@pytest.mark.parametrize(
    ("case", "shape", "cause"),
    [
        (known_faults.padding_lanes, "633 x 768, k 512", "few_finite"),
        (known_faults.fp16_overflow, "862 x 4310, k 2048", "beyond_fp16"),
    ],
)
def test_the_known_faults_replay_100_times_clean(tmp_path, case, shape, cause):
    family = TopKFamily("float32", 2048)
    call = next(case(TopKDraw(family.configs("sm_90a"), "cuda", seed="replay")))
    code, (verdict,) = replay(capture.Recorder(tmp_path).save(**call._asdict()), "--repeat", 100)
    assert (code, verdict["status"], verdict["runs"]) == (0, "exact", 100)
    assert shape in verdict["input"] and cause in [finding["kind"] for finding in verdict["findings"]]


@pytest.mark.parametrize("like", [None, "sm_80"])
@pytest.mark.parametrize("live_heads", [1, 3, 64])
@pytest.mark.parametrize("factor", [1e30, 1e19, 4e18, 1e-20, 1e-22, 1e-24])
def test_the_checker_allows_for_what_tensor_cores_make_of_overflow_and_underflow(arch, like, live_heads, factor):
    """With all heads, nearly every overflow ends in NaN. With few, each dot product shows."""
    call = ScoreCall(**packed("cuda", rows=16, cols=500, dtype=torch.bfloat16))
    call.queries.mul_(factor)[:, live_heads:] = 0
    call.keys.mul_(factor)
    result = ScoreResult(torch.empty(16, 500, device="cuda"))
    SCORE.run(call, result, like and score_variants("bfloat16", 128, 64, "packed", arch, like=like)[0])
    assert SCORE.find_fault(call, result, SCORE.reference(call)) is None


def test_wrong_and_crashing_kernels_are_caught_and_explained(tmp_path):
    scores = torch.randn(4, 50, device="cuda")
    scores[2, 7] = FAULTY["POISON_SCORE"]
    for k in K.DROPS_THE_BEST, K.OVERRUNS_SCRATCH, K.STORES_WILDLY, K.SOUND:
        capture.Recorder(tmp_path).save(scores, None, int(k))
    code, (wrong, overrun, crashed, sound) = replay(tmp_path, *THROUGH_FAULTY)
    assert code == 1
    assert (wrong["status"], wrong["row"]) == ("wrong", 2) and "not the largest" in wrong["reason"]
    assert overrun["status"] == "wrong" and "8 bytes past the end" in overrun["reason"]
    assert crashed["status"] == "crashed" and "illegal memory access" in crashed["reason"] and crashed["findings"]
    assert sound["status"] == "exact"


def test_the_culprit_outlives_a_dead_context(tmp_path):
    job = python("-c", DYING_JOB, tmp_path, int(K.SOUND), int(K.STORES_WILDLY), int(K.SOUND), int(K.SOUND))
    assert job.returncode != 0 and "illegal memory access" in job.stderr and "call 3 was not saved" in job.stderr
    assert [capture.load(path)["k"] for path in tmp_path.iterdir()] == [K.STORES_WILDLY]


def test_graph_capture_is_skipped_with_one_warning(tmp_path, caplog):
    scores, graph = torch.randn(4, 3000, device="cuda"), torch.cuda.CUDAGraph()
    expected = dsa_indexer.top_k(scores, None, 512, deterministic=True).indices
    with capture.Recorder(tmp_path), torch.cuda.graph(graph):
        results = [dsa_indexer.top_k(scores, None, 512, deterministic=True) for _ in range(2)]
    graph.replay()
    assert all(torch.equal(result.indices, expected) for result in results)
    assert not list(tmp_path.iterdir()) and caplog.text.count("CUDA graph") == 1


def test_the_built_in_example_is_clean_under_the_sanitizer():
    code, (verdict,) = replay("--sanitize", "--repeat", 1)
    assert (code, verdict["sanitizers"]) == (0, {"memcheck": "clean"})


def test_the_sanitizer_finds_what_leaves_the_answer_right(tmp_path):
    path = capture.Recorder(tmp_path).save(torch.randn(4, 50, device="cuda"), None, int(K.READS_PAST_THE_END))
    code, (verdict,) = replay(path, *THROUGH_FAULTY, "--sanitize", "--repeat", 1)
    assert (code, verdict["status"], verdict["runs"]) == (1, "unsafe", 1)
    assert "Invalid __global__ read" in verdict["sanitizers"]["memcheck"]
