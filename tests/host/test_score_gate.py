"""`score`'s gate on the CPU reference: every case passes, and each kind of planted fault fails its case."""

import functools

import pytest
import torch

from dsa_indexer.gate import runner
from dsa_indexer.gate.cases.score import large, suite
from dsa_indexer.gate.cases.score.draw import ScoreDraw
from dsa_indexer.gate.cases.score.suite import CASES, FAMILIES, MXFP4_CASES, SAMPLE, ScoreFamily
from dsa_indexer.kernels.score.config import DIMS, FP8, KEY_DTYPES, MXFP4
from dsa_indexer.ops.calls import ScoreResult, shape_of
from dsa_indexer.ops.score.api import SCORE
from dsa_indexer.ops.score.reference import expected_scores, find_score_fault, write_scores
from dsa_indexer.ops.windows import bounds

BY_NAME = {case.name: case for case in CASES}


def run_score(call, out, masks, config=None, sms=None):
    """The reference, in the kernel's place."""
    return write_scores(call, out.fill_(-torch.inf) if masks else out)


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setattr(suite, "launch_score", run_score)
    monkeypatch.setattr(large, "FAR_ROW_STRIDE", 1001)
    monkeypatch.setattr(large, "FAR_PAGE_STRIDE", 2**15)


def faults_of(name):
    case = BY_NAME[name]
    family = ScoreFamily(FP8 if case.suits(FP8) else "bfloat16", 64, 6)
    return runner.run_case(family, case, family.configs("sm_90a"), "cpu", small=True)


@pytest.mark.parametrize("name", BY_NAME)
def test_the_reference_passes(name):
    assert faults_of(name) == []


@pytest.mark.parametrize("case", MXFP4_CASES, ids=lambda case: case.name)
def test_the_reference_passes_on_mxfp4_keys(case):
    family = ScoreFamily(MXFP4, 64, 6)
    assert runner.run_case(family, case, family.configs("sm_90a"), "cpu", small=True) == []


def test_the_families_cover_every_dtype_dim_and_shape_of_block():
    assert {(family.dtype, family.dim) for family in FAMILIES} == {(each, dim) for each in KEY_DTYPES for dim in DIMS}
    assert {family.heads for family in FAMILIES} >= {1, 4, 6, 16, 32, 48, 64}

    def shapes(families):
        return {(each.width, each.warpgroups) for family in families for each in family.configs("sm_90a")}

    assert shapes(FAMILIES) >= {(width, 4) for width in (16, 32, 64, 128)} | {(64, 2), (128, 2)}
    assert {case.name for family in SAMPLE for case in family.cases()} == {*BY_NAME, "every_code", "spread_exponents"}


def on_inputs(change):
    return lambda call, out, masks, **_: run_score(change(call), out, masks)


def on_scores(change):
    return lambda call, out, masks, config, sms: change(run_score(call, out, masks), call, config, sms)


def without_nan(tensor):
    return tensor.float().nan_to_num().to(tensor.dtype)


def with_table(change):
    return on_inputs(lambda call: call if call.key_table is None else call._replace(key_table=change(call)))


def padded_with_zeros(call):
    pad = torch.nn.functional.pad
    return call._replace(queries=pad(call.queries, (0, 0, 0, 1)), weights=pad(call.weights, (0, 1)))


def without_subnormals(call):
    bits = call.keys.view(torch.uint8)
    return call._replace(keys=bits.masked_fill(bits & 0x78 == 0, 0).view(call.keys.dtype))


def nudge(out):
    out.copy_(out.where(out.isinf() | (out.abs() < 1e-9), out.nextafter(torch.zeros(()))))


def store_past_the_end(out, *_):
    out.as_strided((1,), (1,), out.storage_offset() + (len(out) - 1) * out.stride(0) + out.shape[1]).zero_()


def always_masks(call, out, **_):
    run_score(call, out, True)


def never_masks(call, out, **_):
    run_score(call, out, False)


PLANTED = {
    "stores past the last row": ("odd_widths", on_scores(store_past_the_end), "past the end of out"),
    "masks a caller's buffer": ("no_work", always_masks, "outside the window"),
    "does not mask its own": ("no_work", never_masks, "outside the window"),
    "drops a NaN key": ("nan_inputs", on_inputs(lambda call: call._replace(keys=without_nan(call.keys))), "not nan"),
    "pads heads with zeros": ("infinite_keys", on_inputs(padded_with_zeros), "is nan"),
    "flushes subnormal FP8": ("every_fp8_value", on_inputs(without_subnormals), "within 0 "),
    "drops the weights' signs": (
        "relu",
        on_inputs(lambda call: call._replace(weights=call.weights.abs())),
        "within 0 ",
    ),
    "cuts entries to 32 bits": ("missing_pages", with_table(lambda call: call.key_table.int()), "not -inf"),
    "reads another request's pages": ("stale_pages", with_table(lambda call: call.key_table.roll(1, 0)), "column"),
    "cuts lengths to 32 bits": (
        "untrusted_lengths",
        on_inputs(lambda call: call if call.seq_lens is None else call._replace(seq_lens=call.seq_lens.int())),
        "column",
    ),
    "is 0.2% off": (
        "hard_scores",
        on_inputs(lambda call: call._replace(key_scales=call.key_scales * 1.002)),
        "within 0 ",
    ),
    "rounds otherwise in a batch": (
        "batch_invariance",
        on_scores(lambda out, *_: len(out) > 1 and nudge(out)),
        "differ in their bits",
    ),
    "rounds otherwise in one page size": (
        "page_sizes",
        on_scores(lambda out, call, *_: call.keys.shape[-2] == 2 and nudge(out)),
        "differ in their bits",
    ),
    "rounds otherwise on few SMs": (
        "ring_laps",
        on_scores(lambda out, call, config, sms: sms and nudge(out)),
        "differ in their bits",
    ),
}


@pytest.mark.parametrize(("name", "kernel", "words"), PLANTED.values(), ids=PLANTED)
def test_a_planted_fault_is_caught(name, kernel, words, monkeypatch):
    monkeypatch.setattr(suite, "launch_score", kernel)
    faults = faults_of(name)
    assert faults and words in faults[0]


def test_a_schedule_that_is_fixed_at_capture_is_caught(monkeypatch):
    def frozen(step, device):
        call, *rest = step.args
        return functools.partial(step.func, call._replace(seq_lens=call.seq_lens.clone()), *rest)

    monkeypatch.setattr(runner, "_capture", frozen)
    faults = faults_of("stale_schedule")
    assert faults and faults[0].startswith("replay 1 ")


def test_memory_that_creeps_is_caught(monkeypatch):
    monkeypatch.setattr(torch.cuda, "memory_reserved", functools.partial(next, iter(range(10**6))))
    assert "from (0, 1) to (0, 63)" in faults_of("creeping_memory")[0]


@pytest.mark.parametrize(("dtype", "bound"), [(FP8, 1e-3), ("bfloat16", 1e-4)])
def test_the_contracts_bound_is_a_share_of_the_rows_largest_score(dtype, bound):
    call = ScoreDraw(ScoreFamily(dtype, 64, 4).configs("sm_90a"), 4, "cpu", "bound").call([200, 190], 200, normal=True)
    result, expected = ScoreResult(torch.empty(2, 200)), expected_scores(call, "contract")
    SCORE.run(call, result, None)
    error = bound * result.scores[1, :190].abs().max()
    result.scores[1, 7] += 0.9 * error
    assert find_score_fault(call, result, expected) is None
    result.scores[1, 7] += 0.2 * error
    assert str(find_score_fault(call, result, expected)).startswith("row 1: column 7 ")


@pytest.mark.parametrize("family", [SAMPLE[0], SAMPLE[-1]], ids=str)
def test_racecheck_sees_every_case_and_variant_but_few_tiles(family, monkeypatch):
    configs, seen = family.configs("sm_90a"), []
    monkeypatch.setattr(suite, "launch_score", lambda call, out, masks, config, sms: seen.append((call, config, sms)))
    for case in family.cases():
        before = len(seen)
        runner.sanitize_case(family, case, configs, "cpu", "racecheck")
        assert len(seen) - before == 1 or case.name in ("ring_laps", "column_counts")
    assert {config for _, config, _ in seen} == set(configs) and max(sms for *_, sms in seen) <= 2
    for call, config, _ in seen:
        start, end = bounds(call, *shape_of(call), torch.device("cpu"))
        assert (end - start).sum() <= 48 * 64 * config.warpgroups * config.query_tile_rows
