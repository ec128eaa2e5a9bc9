"""Real binaries across real processes. Each cold cache here costs one compile."""

import os
import random
import subprocess
import sys

import torch

import dsa_indexer
from dsa_indexer.jit import cache
from dsa_indexer.ops.calls import TopKCall
from dsa_indexer.ops.top_k.launch import top_k_variants
from dsa_indexer.ops.top_k.reference import find_top_k_fault
from dsa_indexer.warming import warm

PRELUDE = """
import torch, dsa_indexer
from dsa_indexer.ops.calls import TopKCall
from dsa_indexer.ops.top_k.reference import find_top_k_fault

def select():
    scores = torch.randn(8, 1000, device="cuda")
    assert find_top_k_fault(TopKCall(scores, None, 100), dsa_indexer.top_k(scores, None, 100)) is None
"""

MISS_DURING_CAPTURE = """
scores, graph = torch.zeros(8, 1000, device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    result = dsa_indexer.top_k(scores, None, 100)
scores.normal_()
result.indices.fill_(-7)
graph.replay()
assert find_top_k_fault(TopKCall(scores, None, 100), result) is None
"""

FIRST_CALL_AFTER_FORK = """
import multiprocessing
child = multiprocessing.get_context("fork").Process(target=select)
child.start()
child.join()
assert child.exitcode == 0
"""


def run_ranks(script, folder, ranks=1, no_compile=""):
    """What each process wrote to stderr."""
    environment = os.environ | {"DSA_INDEXER_CACHE_DIR": str(folder), "DSA_INDEXER_NO_COMPILE": no_compile}
    command = [sys.executable, "-c", PRELUDE + script]
    processes = [subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) for _ in range(ranks)]
    logs = [process.communicate()[1] for process in processes]
    assert [process.returncode for process in processes] == [0] * ranks, "\n".join(logs)
    return logs


def test_eight_ranks_share_a_cold_cache_and_a_restart_compiles_nothing(tmp_path):
    assert any("compiling" in log for log in run_ranks("select()", tmp_path, ranks=8))
    assert len(list(tmp_path.glob("*.o"))) == 1
    assert "compiling" not in run_ranks(FIRST_CALL_AFTER_FORK, tmp_path, no_compile="1")[0]


def test_a_miss_during_graph_capture_works(tmp_path):
    assert "compiling" in run_ranks(MISS_DURING_CAPTURE, tmp_path)[0]


def test_after_warming_200_random_shapes_load_a_small_fixed_set(arch, monkeypatch):
    warm([512, 2048], progress=False)
    monkeypatch.setenv("DSA_INDEXER_NO_COMPILE", "1")
    monkeypatch.setattr(cache, "_loaded", {})
    chance = random.Random(0)
    for _ in range(200):
        cols, k = int(2 ** chance.uniform(0, 20)), chance.choice([chance.randint(1, 512), chance.randint(1025, 2048)])
        rows = int(min(2**22 // cols, 4096) ** chance.random())
        scores = torch.randn(rows, cols, device="cuda")
        assert find_top_k_fault(TopKCall(scores, None, k), dsa_indexer.top_k(scores, None, k)) is None
    assert set(cache._loaded) <= {*top_k_variants("float32", 512, arch), *top_k_variants("float32", 2048, arch)}
    assert len(cache._loaded) <= 16
