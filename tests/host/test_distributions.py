"""The catalogue of scores that the gate and the benchmark share."""

import pytest
import torch

from dsa_indexer.gate.cases.top_k.distributions import DISTRIBUTIONS
from dsa_indexer.gate.cases.top_k.draw import TopKDraw
from dsa_indexer.gate.cases.top_k.patterns import PATTERNS
from dsa_indexer.gate.cases.top_k.suite import CASES, SAMPLE, TopKDriver
from dsa_indexer.gate.runner import sanitize_case
from dsa_indexer.kernels.top_k.config import ITEM_BYTES
from dsa_indexer.ops.top_k.launch import top_k_variants
from scripts.benchmark.score.inputs import make_answers, make_inputs
from scripts.benchmark.score.suites import decode
from scripts.benchmark.top_k import inputs
from scripts.benchmark.top_k.suites import TopKCase


def test_a_sanitizer_meets_every_pattern(monkeypatch):
    marks, seen = {name: 1000.0 + number for number, name in enumerate(PATTERNS) if name != "bell"}, set()
    for name, mark in marks.items():
        monkeypatch.setitem(PATTERNS, name, lambda noise, k, mark=mark: torch.full_like(noise, mark))
    monkeypatch.setattr(TopKDriver, "run", lambda self, call, *_: seen.update(call.scores[:, 50].tolist()))
    for case in CASES:
        if case.name in (distribution.__name__ for distribution in DISTRIBUTIONS):
            sanitize_case(SAMPLE[0], case, SAMPLE[0].configs("sm_90a"), "cpu", "racecheck")
    assert [name for name, mark in marks.items() if mark not in seen] == []


@pytest.mark.parametrize("dtype", ITEM_BYTES)
@pytest.mark.parametrize(("n", "k"), [(2, 1), (13, 12), (1025, 7)])
def test_every_distribution_fits_any_row_and_reaches_the_benchmark(dtype, n, k):
    draw = TopKDraw(top_k_variants(dtype, k, "sm_90a"), "cpu", "")
    rows = [row for distribution in DISTRIBUTIONS for row in distribution(draw, n, k)]
    assert {(row.shape, row.dtype) for row in rows} == {((n,), draw.dtype)}
    assert len(inputs.gate_rows()) == len(rows)
    for kind in (*PATTERNS, *inputs.gate_rows()):
        scores = inputs.make_scores(TopKCase("", 3, n, k, scores=kind, dtype=dtype), "cpu")
        assert (scores.shape, scores.dtype, scores.stride()) == ((3, n), draw.dtype, (n, 1)), kind


def test_a_row_of_the_gate_follows_torchs_seed():
    def scores():
        return inputs.make_scores(TopKCase("", 2, 100, 9, scores="nans.2"), "cpu").isnan()

    torch.manual_seed(0)
    first, second = scores(), scores()
    torch.manual_seed(0)
    assert torch.equal(scores(), first) and not torch.equal(first, second)
    assert first.sum(1).tolist() == [9, 9]


def test_a_block_mask_leaves_half_of_k_in_whole_runs():
    torch.manual_seed(0)
    left = PATTERNS["block-mask"](torch.randn(64, 2**15), 2048).isfinite()
    assert left.view(64, -1, 32).sum(2).unique().tolist() == [0, 32]
    assert left.sum() / 64 == pytest.approx(1024, rel=0.1)
    assert len(left.unique(dim=0)) == 64


def test_index_scores_each_request_as_a_pattern():
    made = make_inputs(decode(2, 1, 256, 4)._replace(keys="rising", k=8), "cpu")
    ramp = PATTERNS["ramp"](torch.empty(1, 256), 8)[0].double()
    answers = make_answers(made, 2)
    assert len(answers) == 2
    for answer in answers:
        torch.testing.assert_close(answer.scores / answer.scores[-1], ramp)
