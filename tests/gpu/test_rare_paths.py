"""The kernel's rare paths are really taken. `counts_paths` counts the rows that take each."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from pdl_kernels import write_late

from dsa_indexer.gate.cases.top_k.draw import TopKDraw
from dsa_indexer.gate.cases.top_k.patterns import PATTERNS
from dsa_indexer.gate.cases.top_k.suite import CASES, TopKFamily
from dsa_indexer.kernels.top_k.config import PATHS
from dsa_indexer.ops.calls import TopKCall
from dsa_indexer.ops.results import TopKResult
from dsa_indexer.ops.top_k.launch import SPILL_BYTES, launch_top_k, shrunken_top_k, top_k_variants
from dsa_indexer.ops.top_k.reference import find_top_k_fault, top_k_reference


def run_counting(call, config):
    """The result, and how many rows took each path."""
    workspace = torch.zeros(SPILL_BYTES // 4, dtype=torch.int32, device="cuda")
    result = TopKResult(torch.full((len(call.scores), call.k), -7, dtype=torch.int32, device="cuda"))
    launch_top_k(call, result, replace(config, counts_paths=True), workspace=workspace.view(torch.uint8))
    return result, Counter(dict(zip(PATHS, workspace[: len(PATHS)].tolist(), strict=True)))


def variant(dtype, k, arch, threads, clustered):
    configs = [c for c in top_k_variants(dtype, k, arch) if (c.threads, c.clustered) == (threads, clustered)]
    return configs[0] if configs else pytest.skip(f"{arch} has no clusters")


@pytest.mark.parametrize(("threads", "clustered"), [(256, False), (512, True)])
def test_the_gate_takes_every_path_of_a_shrunken_variant(threads, clustered, arch):
    config, taken = shrunken_top_k(variant("float32", 512, arch, threads, clustered)), Counter()
    for case in (case for case in CASES if case.name in ("ordinary", "periodic", "long_rows")):
        for call in case.build(TopKDraw(TopKFamily("float32", 512).configs(arch), "cuda", case.name)):
            result, counts = run_counting(call, config)
            assert find_top_k_fault(call, result) is None
            taken += counts
    assert set(taken) == set(PATHS) if clustered else set(taken) >= set(PATHS) - {"shared", "stale_window"}


@pytest.mark.parametrize("clustered", [False, True])
def test_runs_of_equal_scores_take_every_path_of_a_shipped_variant(clustered, arch):
    """Each row samples other chunks of the same scores. A replay samples the same ones."""
    config = variant("bfloat16", 2048, arch, 512, clustered)
    row = torch.randn(1, 2**14, device="cuda").bfloat16().repeat_interleave(32, dim=1)
    rows = 64 if clustered else 4096
    call = TopKCall(row.expand(rows, -1), None, 2048, deterministic=True)
    result, taken = run_counting(call, config)
    assert (result.indices == top_k_reference(call._replace(scores=row)).indices).all()
    assert taken["first_guess"] == rows and taken["overflow"] > 0 and taken["spill"] > 0
    assert taken["further_guess"] < rows / 16, "the sample's clumps make the first guess cautious"
    assert run_counting(call, config)[1]["further_guess"] == taken["further_guess"]


def test_clumps_of_unequal_scores_take_further_guesses(arch):
    config, row = variant("float32", 2048, arch, 512, False), torch.randn(1, 2**17, device="cuda")
    row += 3 * torch.randn(1, 2**12, device="cuda").repeat_interleave(32, dim=1)
    call = TopKCall(row.expand(4096, -1), None, 2048, deterministic=True)
    result, taken = run_counting(call, config)
    assert (result.indices == top_k_reference(call._replace(scores=row)).indices).all()
    assert 0 < taken["further_guess"] < 4096


def test_a_block_mask_takes_one_read(arch):
    call = TopKCall(PATTERNS["block-mask"](torch.randn(128, 2**18, device="cuda"), 2048).bfloat16(), None, 2048)
    result, taken = run_counting(call, variant("bfloat16", 2048, arch, 512, False))
    assert find_top_k_fault(call, result) is None
    assert taken["further_guess"] <= 1 and taken["overflow"] == 0


@pytest.mark.parametrize(
    ("long_rows", "shared"), [([], 0), ([40], 1), ([0, 26, 99], 3), (range(8, 16), 8), (range(23, 128, 26), 0)], ids=str
)
def test_a_cluster_shares_just_the_rows_that_are_far_longer_than_its_others(long_rows, shared, arch):
    """The rows are dealt out to 26 clusters."""
    scores, lengths = torch.randn(1, 2**20, device="cuda").expand(128, -1), torch.full((128,), 30_000, device="cuda")
    lengths[list(long_rows)] = 2**20
    call, workspace = TopKCall(scores, lengths, 2048), torch.zeros(SPILL_BYTES, dtype=torch.uint8, device="cuda")
    result = TopKResult(torch.empty(128, 2048, dtype=torch.int32, device="cuda"))
    config = replace(variant("float32", 2048, arch, 512, True), counts_paths=True)
    launch_top_k(call, result, config, sms=132, workspace=workspace)
    assert find_top_k_fault(call, result) is None
    assert workspace.view(torch.int32)[PATHS.index("shared")] == shared


def test_ordinary_rows_need_one_guess(arch):
    call = TopKCall(torch.randn(256, 2**17, device="cuda").bfloat16(), None, 2048)
    result, taken = run_counting(call, variant("bfloat16", 2048, arch, 512, False))
    assert find_top_k_fault(call, result) is None
    assert taken["first_guess"] == 256 and taken["further_guess"] <= 1 and taken["overflow"] == 0


@pytest.mark.parametrize(("cols", "clustered"), [(4000, False), (8192, False), (2**16, False), (2**17, True)])
@pytest.mark.parametrize("late", ["seq_lens", "starts"])
def test_a_window_that_the_kernel_before_writes_last_is_read_again(cols, clustered, late, arch):
    config = replace(variant("float32", 512, arch, 512, clustered), counts_paths=True)
    if not config.looks_early(cols):
        pytest.skip(f"{arch} starts no kernel early")
    rows, workspace = 6, torch.zeros(SPILL_BYTES, dtype=torch.uint8, device="cuda")
    true = torch.tensor([512, 0, 5, 300, 301, 500], dtype=torch.int32, device="cuda")
    written = torch.zeros_like(true)
    call = TopKCall(torch.randn(rows, cols, device="cuda"), None, 300)._replace(**{late: written})
    result = TopKResult(torch.empty(rows, 300, dtype=torch.int32, device="cuda"))

    def step():
        write_late(true[:, None], written[:, None])
        launch_top_k(call, result, config, workspace=workspace)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    workspace.zero_()
    for stale in -1, 0, 400, cols // 2, 2**31 - 1:
        written.fill_(stale)
        result.indices.fill_(-7)
        graph.replay()
        assert written.tolist() == [512, 0, 5, 300, 301, 500] and find_top_k_fault(call, result) is None
    assert workspace.view(torch.int32)[PATHS.index("stale_window")] > 0
