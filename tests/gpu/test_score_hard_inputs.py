"""The gate's cases for `score` on one small model. `check` runs the other families, and the large cases."""

import pytest

from dsa_indexer.gate.score.runner import SAMPLE, cases, run_case

FAMILY = SAMPLE[-1]


@pytest.mark.parametrize("case", [case for case in cases(FAMILY) if not case.large], ids=lambda case: case.name)
def test_hard_input(case, arch):
    faults = run_case(case, FAMILY.configs(arch), "cuda")
    assert not faults, "\n".join(faults)
