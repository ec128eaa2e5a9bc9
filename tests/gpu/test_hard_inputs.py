"""Every case of the gate through every variant, as it ships and shrunken. `check` runs the other families."""

import pytest

from dsa_indexer.gate.top_k.cases import CASES
from dsa_indexer.gate.top_k.runner import SAMPLE, run_case
from dsa_indexer.ops.top_k.launch import shrunken_top_k, top_k_variants

PAIRS = [(family, case) for family in SAMPLE for case in CASES if family.dtype in case.dtypes]


@pytest.mark.usefixtures("all_variants")
@pytest.mark.parametrize(("family", "case"), PAIRS, ids=[f"{family}-{case.name}" for family, case in PAIRS])
def test_hard_input(family, case, arch):
    faults = run_case(case, family.configs(arch), "cuda")
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("case", [case for case in CASES if "bfloat16" in case.dtypes], ids=lambda case: case.name)
def test_hard_input_on_the_code_of_older_gpus(case, arch):
    """bf16 has the most instructions of its own there. `check --as-arch` runs every variant."""
    (config,) = top_k_variants("bfloat16", 4096, arch, like="sm_86")
    faults = run_case(case, [config, shrunken_top_k(config)], "cuda")
    assert not faults, "\n".join(faults)
