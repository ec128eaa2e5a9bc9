"""The fused kernels: when they are chosen, and proof that each rare path is taken. `check` runs their gate."""

from collections import Counter

import pytest
import torch
from score_calls import packed

from dsa_indexer import TopKResult, index
from dsa_indexer.gate.cases.index.draw import sampled
from dsa_indexer.gate.cases.top_k.patterns import PATTERNS
from dsa_indexer.kernels.score.config import FP8
from dsa_indexer.ops.calls import IndexCall
from dsa_indexer.ops.index.launch import IndexVariant, describe_index, fused_variant, launch_index, shrunken_fused
from dsa_indexer.ops.index.reference import find_index_fault, scored
from dsa_indexer.ops.results import new_result
from dsa_indexer.ops.score.launch import score_variants
from dsa_indexer.ops.top_k.reference import order_keys

DEVICE, K, COLS = "cuda", 2048, 2**17
SHIPPED = fused_variant(score_variants(FP8, 128, 64, "packed", "sm_90a")[0], K)


@pytest.fixture(autouse=True)
def on_sm90(arch):
    if arch != "sm_90a":
        pytest.skip("the fused kernels are for SM90")


@pytest.mark.parametrize(("rows", "cols", "chosen"), [(256, COLS, True), (128, COLS, False), (1024, 2**15, False)])
def test_index_takes_them_for_wide_calls_of_several_chunks(rows, cols, chosen):
    arguments = packed(DEVICE, rows=rows, cols=cols)
    call = IndexCall(**arguments, k=K, deterministic=True)
    assert ("fused" in describe_index(call)) == chosen
    assert find_index_fault(call, index(**arguments, k=K, return_values=True)) is None


def giving(scores, ties="first"):
    """A packed batch of one request for each row of `scores`, which its key scales are."""
    rows, cols = scores.shape
    ones = torch.ones(rows * cols, 128, dtype=torch.float8_e4m3fn, device=DEVICE)
    weights, ends = torch.eye(64, device=DEVICE)[:rows] / 128, cols * torch.arange(1, rows + 1, device=DEVICE)
    queries, scales = ones[: rows * 64].view(rows, 64, 128), scores.flatten().to(DEVICE)
    return IndexCall(queries, ones, weights, ends, K, scales, starts=ends - cols, deterministic=True, ties=ties)


def paths_taken(call, config):
    """Checks the result, and counts the rows on each path from the thresholds and counts that stay in the scratch."""
    rows, cols = len(call.queries), len(call.keys)
    result = new_result(call.queries, rows, K)
    workspace = torch.empty(rows, config.list_bytes(cols) // 4, dtype=torch.int32, device=DEVICE)
    launch_index(call, result, workspace.view(torch.uint8), IndexVariant(fused=config))
    assert find_index_fault(call, result) is None

    key, tie_key, count = workspace[:, :3].T[..., None]
    column, keys = torch.arange(cols, device=DEVICE), order_keys(scored(call).scores)
    ties_pass = (column & -config.scorer.tile_keys) ^ (2**31 - 1) * (call.ties == "first") >= tie_key
    inside = (column >= call.starts[:, None]) & (column < call.seq_lens[:, None])
    passed = (inside & ((keys > key) | ((keys == key) & ties_pass))).sum(1)
    paths = Counter()
    for passing, listed in zip(passed.tolist(), count.flatten().tolist(), strict=True):
        path = "too_few" if passing < K else "too_many" if passing > config.capacity else "listed"
        assert listed == (passing if path == "listed" else K), "a rescored row's list is its winners"
        paths[path] += 1
    return paths


@pytest.mark.parametrize("ties", ["first", "last"])
@pytest.mark.parametrize("name", PATTERNS)
def test_no_pattern_misleads_the_sample(name, ties):
    assert paths_taken(giving(PATTERNS[name](torch.randn(2, COLS), K), ties), SHIPPED) == {"listed": 2}


@pytest.mark.parametrize("score", [torch.nan, torch.inf, -torch.inf, 0.0, -0.0, -1.0])
def test_nor_does_any_plateau(score):
    assert paths_taken(giving(torch.full((2, COLS), score), "last"), SHIPPED) == {"listed": 2}


def test_scores_built_against_the_sample_are_scored_again():
    """The first row is high in just the sampled columns, and the second low."""
    bias = 20 * sampled(3 * COLS).view(3, COLS) * torch.tensor([[1], [-1], [0]])
    assert paths_taken(giving(torch.randn(3, COLS) + bias), SHIPPED) == {"too_few": 1, "too_many": 1, "listed": 1}


def test_ordinary_rows_take_every_path_of_a_shrunken_variant():
    call = IndexCall(**packed(DEVICE, rows=70, cols=20_000), k=K, deterministic=True)
    assert set(paths_taken(call, shrunken_fused(SHIPPED))) == {"too_few", "too_many", "listed"}


def test_no_kernel_overwrites_lists_that_are_still_read(back_to_back):
    """Each kernel may start before the one ahead of it has ended, and all of them share one scratch."""
    calls = [IndexCall(**packed(DEVICE, rows=96, cols=20_000), k=K, deterministic=True) for _ in range(2)]
    workspace = torch.empty(32 * SHIPPED.list_bytes(20_000), dtype=torch.uint8, device=DEVICE)
    results = [TopKResult(new_result(workspace, 96, K).indices) for _ in range(6)]

    def step(number):
        return lambda: launch_index(calls[number % 2], results[number], workspace, IndexVariant(fused=SHIPPED))

    step(0)()
    results[0].indices.zero_()
    back_to_back(*map(step, range(6)))
    assert [find_index_fault(calls[number % 2], result) for number, result in enumerate(results)] == [None] * 6
