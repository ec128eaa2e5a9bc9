"""Seeded random calls, and sizes past what 32 bits can index."""

import pytest
import torch

from dsa_indexer import TopKResult, top_k
from dsa_indexer.gate.cases.top_k.draw import TopKDraw
from dsa_indexer.gate.cases.top_k.options import random_calls
from dsa_indexer.gate.cases.top_k.suite import SAMPLE
from dsa_indexer.gate.runner import describe, run_case
from dsa_indexer.gate.suite import Case
from dsa_indexer.ops.calls import TopKCall
from dsa_indexer.ops.top_k.launch import launch_top_k
from dsa_indexer.ops.top_k.reference import find_top_k_fault

pytestmark = pytest.mark.usefixtures("all_variants")


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("family", SAMPLE, ids=str)
def test_random_calls_on_every_variant(family, seed, arch):
    faults = run_case(family, Case(random_calls, f"{family} {seed}"), family.configs(arch), "cuda")
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("family", SAMPLE, ids=str)
def test_random_calls_on_the_planned_variant(family, arch):
    for call in random_calls(TopKDraw(family.configs(arch), "cuda", seed=str(family))):
        result = top_k(**call._asdict(), return_values=True, return_counts=True)
        assert find_top_k_fault(call, result) is None, describe(call)


def test_more_than_65535_rows_that_all_need_a_selection(arch):
    call = TopKCall(torch.randn(70_001, 100, device="cuda"), None, 33)
    assert run_case(SAMPLE[0], Case(lambda draw: [call]), SAMPLE[0].configs(arch), "cuda") == []


def test_offsets_past_32_bits(arch):
    """One test, so that parallel workers hold its 17 GB once."""
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB of free GPU memory")
    memory = torch.empty(2**32 + 2**23, dtype=torch.int32, device="cuda")
    for family in SAMPLE:
        for config in family.configs(arch):
            check_distant_rows(memory, config)
    check_huge_dense_output(memory)
    del memory
    torch.cuda.empty_cache()


def check_distant_rows(memory, config):
    """Five rows 2^30 elements apart, in the input and in both outputs."""
    rows, cols, k = 5, 150_001, config.max_k
    floats = memory.view(getattr(torch, config.dtype))
    scores = floats.as_strided((rows, cols), (2**30 + 3, 1))
    indices = memory.as_strided((rows, k), (2**30 + 1, 1), 2**20)
    values = floats.as_strided((rows, k), (2**30 + 5, 1), 2**22)
    scores.copy_(torch.randn(rows, cols, device="cuda"))
    indices.fill_(-7)
    values.fill_(7)
    lengths = torch.tensor([cols, 5000, cols, 700, cols], device="cuda")
    launch_top_k(TopKCall(scores, lengths, k), TopKResult(indices, values), config=config)
    fault = find_top_k_fault(
        TopKCall(scores.contiguous(), lengths, k), TopKResult(indices.contiguous(), values.contiguous())
    )
    assert fault is None, config.label


def check_huge_dense_output(memory):
    rows, k = 2**20 + 3, 4096
    out = memory[: rows * k].view(rows, k).fill_(-7)
    top_k(torch.randn(3, device="cuda").expand(rows, 3), None, k, deterministic=True, out=out)
    expected = torch.tensor([0, 1, 2] + [-1] * (k - 3), dtype=torch.int32, device="cuda")
    assert all((part == expected).all() for part in out.split(2**16))
