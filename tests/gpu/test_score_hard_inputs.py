"""The gate's cases for `score` on one small model. `check` runs the other families, and the large cases."""

import pytest
import torch

from dsa_indexer import score
from dsa_indexer.capture.layout import Layout
from dsa_indexer.gate.cases.score import geometry
from dsa_indexer.gate.cases.score.draw import ScoreDraw
from dsa_indexer.gate.cases.score.suite import SAMPLE
from dsa_indexer.gate.runner import run_case
from dsa_indexer.gate.suite import moved
from dsa_indexer.harness.guarded import Guard
from dsa_indexer.ops.score.api import SCORE
from dsa_indexer.ops.score.launch import launch_score
from dsa_indexer.ops.windows import bounds

FAMILY = SAMPLE[-1]


@pytest.mark.parametrize("case", [case for case in FAMILY.cases() if not case.large], ids=lambda case: case.name)
def test_hard_input(case, arch):
    faults = run_case(FAMILY, case, FAMILY.configs(arch), "cuda")
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("build", [geometry.causal_edges, geometry.untrusted_lengths])
@pytest.mark.parametrize("width", [67, 500])
def test_windows_go_to_the_front_of_their_rows_and_are_cut_to_the_width(build, width, arch):
    configs, place = FAMILY.configs(arch), torch.arange(width, device="cuda")
    for trial in build(ScoreDraw(configs, FAMILY.heads, "cuda", seed="from_start")):
        for form in trial.forms:
            call = moved(form.call, "cuda")
            scores, guard = score(**call._asdict()), Guard(call, SCORE)
            start, end = bounds(call, *scores.shape, scores.device)
            column = start[:, None] + place
            expected = scores.gather(1, column.clamp(max=scores.shape[1] - 1)).where(column < end[:, None], -7.5)
            out = guard.allocate("out", Layout((len(scores), width), (width + 3, 1)), torch.float32).fill_(-7.5)
            launch_score(call, out, from_start=True)
            assert guard.find_damage() is None
            torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)
