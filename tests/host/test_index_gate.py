"""`index`'s gate on the CPU: every case passes, and each kind of planted fault fails its case."""

import functools

import pytest
import torch

from dsa_indexer.gate import runner
from dsa_indexer.gate.cases import SUITES
from dsa_indexer.gate.cases.index import suite
from dsa_indexer.kernels.index.config import IndexConfig
from dsa_indexer.kernels.score.config import ScoreConfig, WideningConfig
from dsa_indexer.kernels.top_k.config import TopKConfig
from dsa_indexer.ops.calls import scoring_of, selection_of, shape_of
from dsa_indexer.ops.index import launch
from dsa_indexer.ops.index.launch import plan_of
from dsa_indexer.ops.index.reference import fill_rows, take_rows
from dsa_indexer.ops.results import rows_of
from dsa_indexer.ops.score.reference import write_scores
from dsa_indexer.ops.top_k.reference import fill_reference, top_k_windows
from dsa_indexer.ops.windows import bounds

FAMILY = suite.SAMPLE[-1]
CASES = {case.name: case for case in FAMILY.cases()}
CONFIGS = FAMILY.configs("sm_90a")


def faults_of(name):
    """Since the CPU runs no variant, two of top_k's will do."""
    scorers = [config for config in CONFIGS if type(config) is ScoreConfig]
    selectors = [config for config in CONFIGS if type(config) is TopKConfig]
    return runner.run_case(FAMILY, CASES[name], scorers + selectors[:2], "cpu", small=True)


@pytest.mark.parametrize("name", CASES)
def test_the_reference_passes(name):
    assert faults_of(name) == []


@pytest.mark.parametrize("case", suite.FAMILIES[-1].cases(), ids=lambda case: case.name)
def test_the_cases_of_pruning_are_valid_and_force_every_screen(case, monkeypatch):
    screens = []

    def plan_only(call, result, workspace, variant, skipped):
        suite.INDEX.validate(call)
        if plan_of(call, workspace.nbytes, variant).span:
            screens.append(variant.forced_screen)

    family = suite.SAMPLE[0]
    monkeypatch.setattr(suite, "launch_index", plan_only)
    runner.sanitize_case(family, case, family.configs("sm_90a"), "cpu", "memcheck")
    assert set(screens) == {1, 2}


def test_its_sample_adds_only_the_fused_and_widening_binaries_to_the_other_samples():
    def binaries(*names):
        return {each for name in names for family in SUITES[name].sample for each in family.configs("sm_90a")}

    needed = {each for family in suite.SAMPLE for each in family.configs("sm_90a")}
    assert {type(each) for each in needed - binaries("top_k", "score")} == {IndexConfig, WideningConfig}


def keeping(*names):
    """A chunk that takes these from the start of the call, and not from its own rows."""

    def fill(call, result, rows, scratch):
        first = take_rows(call, slice(0, rows.stop - rows.start))
        part = take_rows(call, rows)._replace(**{name: getattr(first, name) for name in names})
        fill_rows(part, rows_of(result, rows), slice(0, len(part.queries)), scratch)

    return fill


def scoring_from(least):
    """A scorer that skips the windows of under `least(k)` columns."""

    def fill(call, result, rows, scratch):
        part = take_rows(call, rows)
        scores = scratch[: len(part.queries)]
        before, selection = scores.clone(), selection_of(part, scores)
        start, end = top_k_windows(selection)
        skipped = end - start < least(call.k)
        write_scores(scoring_of(part), scores)[skipped] = before[skipped]
        fill_reference(selection, rows_of(result, rows))

    return fill


def storing_past_the_scores(call, result, rows, scratch):
    fill_rows(call, result, rows, scratch)
    scratch.as_strided((1,), (1,), scratch.storage_offset() + len(scratch) * scratch.stride(0)).zero_()


PLANTED = {
    **{name: ("requests_across_chunks", keeping(name)) for name in ("seq_lens", "key_table", "page_table", "offsets")},
    "starts": ("sorted_rows", keeping("starts")),
    "skips a window of k + 1": ("windows_around_k", scoring_from(lambda k: k + 2)),
    "skips although values are wanted": ("windows_around_k", scoring_from(lambda k: k + 1)),
    "requests": ("option_chunks", keeping("requests")),
    "runs of requests": ("runs_across_chunks", keeping("requests")),
    "skips although masked scores are dropped": ("option_masked", scoring_from(lambda k: k + 1)),
    "stores past the scratch": ("ordinary", storing_past_the_scores),
}


@pytest.mark.parametrize(("case", "faulty"), PLANTED.values(), ids=PLANTED)
def test_a_planted_fault_is_caught(case, faulty, monkeypatch):
    monkeypatch.setattr(launch, "fill_rows", faulty)
    assert faults_of(case)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("name", "argument"), [("wrapping_pages", "page_table"), ("wrapping_offsets", "offsets")])
def test_reading_only_the_low_half_is_caught_in_chunks_and_fused(name, argument, fused, monkeypatch):
    def low_half(call, result, workspace, variant, skipped):
        if bool(variant.fused) == fused:
            call = call._replace(**{argument: getattr(call, argument).int()})
        launch.launch_index(call, result)

    monkeypatch.setattr(suite, "launch_index", low_half)
    monkeypatch.setattr(runner, "_MAX_FAULTS", 1)
    (fault,) = runner.run_case(FAMILY, CASES[name], CONFIGS, "cpu", small=True)
    assert any(config.label in fault for config in CONFIGS if type(config) is IndexConfig) == fused


def test_one_case_gives_both_top_k_and_the_fused_kernels_rows_at_the_line_between_them(monkeypatch):
    offsets = []

    def measure(call, result, workspace, variant, skipped):
        if variant.fused:
            start, end = bounds(call, *shape_of(call), "cpu")
            offsets.append(set((end - start - plan_of(call, workspace.nbytes, variant).longest).tolist()))

    monkeypatch.setattr(suite, "launch_index", measure)
    runner.sanitize_case(FAMILY, CASES["stored_beside_fused"], CONFIGS, "cpu", "memcheck")
    assert offsets and all(each >= {-1, 0, 1} for each in offsets)


def test_lengths_that_are_fixed_at_capture_are_caught(monkeypatch):
    def frozen(step, device):
        return functools.partial(step.func, step.args[0]._replace(seq_lens=step.args[0].seq_lens + 0), *step.args[1:])

    monkeypatch.setattr(runner, "_capture", frozen)
    assert faults_of("stale_schedule")[0].startswith("replay 1 ")


def test_memory_that_creeps_is_caught(monkeypatch):
    monkeypatch.setattr(torch.cuda, "memory_reserved", functools.partial(next, iter(range(10**6))))
    assert "from (0, 1) to (0, 63)" in faults_of("creeping_memory")[0]


@pytest.mark.parametrize(("tool", "launches", "fused"), [("memcheck", 80, 40), ("racecheck", 6, 6)])
def test_the_sanitizers_watch_few_launches(tool, launches, fused, monkeypatch):
    plans = []

    def plan_only(call, result, workspace, variant, skipped):
        plans.append(plan_of(call, workspace.nbytes, variant))  # raises if the workspace is too small

    monkeypatch.setattr(suite, "launch_index", plan_only)
    for case in CASES.values():
        if case.trials_under(tool):
            runner.sanitize_case(FAMILY, case, CONFIGS, "cpu", tool)
    assert (len(plans), sum(bool(each.fused) for each in plans)) == (launches, fused)
