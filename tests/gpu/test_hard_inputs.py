"""Every case of the gate through every variant, as it ships and shrunken. `check` runs the other families."""

import pytest

from dsa_indexer.gate.top_k.cases import CASES
from dsa_indexer.gate.top_k.runner import SAMPLE, run_case

PAIRS = [(family, case) for family in SAMPLE for case in CASES if family.dtype in case.dtypes]


@pytest.mark.usefixtures("all_variants")
@pytest.mark.parametrize(("family", "case"), PAIRS, ids=[f"{family}-{case.name}" for family, case in PAIRS])
def test_hard_input(family, case, arch):
    faults = run_case(case, family.configs(arch), "cuda")
    assert not faults, "\n".join(faults)
