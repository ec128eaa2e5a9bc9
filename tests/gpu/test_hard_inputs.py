"""Every case of the gate through every variant, as it ships and shrunken. `check` runs the other families."""

import pytest

from dsa_indexer.gate.cases.top_k.suite import SAMPLE, TopKFamily
from dsa_indexer.gate.runner import run_case
from dsa_indexer.ops.top_k.launch import shrunken_top_k, top_k_variants

PAIRS = [(family, case) for family in SAMPLE for case in family.cases()]
OLDER = TopKFamily("bfloat16", 4096)


@pytest.mark.usefixtures("all_variants")
@pytest.mark.parametrize(("family", "case"), PAIRS, ids=[f"{family}-{case.name}" for family, case in PAIRS])
def test_hard_input(family, case, arch):
    faults = run_case(family, case, family.configs(arch), "cuda")
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("case", OLDER.cases(), ids=lambda case: case.name)
def test_hard_input_on_the_code_of_older_gpus(case, arch):
    """bf16 has the most instructions of its own there. `check --as-arch` runs every variant."""
    (config,) = top_k_variants(OLDER.dtype, OLDER.max_k, arch, like="sm_86")
    faults = run_case(OLDER, case, [config, shrunken_top_k(config)], "cuda")
    assert not faults, "\n".join(faults)
