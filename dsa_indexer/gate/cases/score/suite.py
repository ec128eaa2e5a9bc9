"""The cases of `score`, the families of binaries that they go through, and how a call is launched and judged."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_indexer.capture.layout import Layout
from dsa_indexer.gate.cases.score import columns, geometry, large, layouts, mxfp4, values
from dsa_indexer.gate.cases.score.draw import ScoreDraw
from dsa_indexer.gate.suite import Case, Driver, Form, Launch, Suite, Trial
from dsa_indexer.harness.guarded import poison_value
from dsa_indexer.kernels.score.config import DIMS, FP8, KEY_DTYPES, MAX_HEADS, MXFP4, ScoreConfig
from dsa_indexer.ops.calls import ScoreCall, ScoreResult, result_shape
from dsa_indexer.ops.score.api import SCORE
from dsa_indexer.ops.score.launch import (
    MXFP4_DTYPE,
    gathering_variant,
    launch_score,
    layout_of,
    score_variants,
)
from dsa_indexer.ops.score.reference import ExpectedScores, expected_scores, find_score_fault
from dsa_indexer.ops.score.validation import PAGE_SIZES

_case = partial(Case, racechecked=1)
CASES = (
    _case(values.normal_inputs),
    _case(values.head_counts),
    _case(values.relu),
    _case(values.nan_inputs),
    _case(values.infinite_keys, dtypes=("bfloat16", "float16")),
    _case(values.every_fp8_value, dtypes=(FP8,), sanitized=1),
    _case(values.misleading_order, sanitized=1),
    _case(values.hard_scores),
    _case(geometry.odd_widths, sanitized=3),
    _case(geometry.draft_tokens),
    _case(geometry.no_work),
    _case(geometry.causal_edges),
    _case(geometry.two_requests_in_a_tile, sanitized=3),
    _case(geometry.lone_row),
    _case(geometry.untrusted_lengths),
    _case(geometry.ring_laps, racechecked=2),
    _case(geometry.many_waves, sanitized=1),
    _case(geometry.batch_invariance),
    _case(layouts.cache_layout),
    _case(layouts.page_sizes),
    _case(layouts.stale_pages),
    _case(layouts.missing_pages),
    _case(layouts.degenerate_caches, sanitized=3),
    _case(layouts.alignment),
    _case(layouts.query_strides),
    _case(layouts.index_strides),
    _case(layouts.weight_formats),
    _case(layouts.absent_factors, sanitized=1),
    _case(layouts.option_requests, sanitized=6),
    _case(layouts.runs_of_requests, sanitized=3),
    _case(layouts.option_relative),
    _case(columns.columns_keep_their_bits, sanitized=1),
    _case(columns.wild_columns),
    _case(columns.columns_on_missing_pages, sanitized=5),
    _case(columns.column_counts, sanitized=5),
    _case(large.small_shares, large=True),
    _case(large.aligned_shares, large=True),
    _case(large.stale_schedule, method="graphs", large=True, sanitized=4),
    _case(large.creeping_memory, method="memory", large=True),
    _case(large.far_keys, large=True),
    _case(large.far_rows, large=True),
)
# MXFP4 changes only how keys reach the tensor cores, so it repeats the cases that are about that.
_ALSO_IN_MXFP4 = (
    values.normal_inputs,
    values.nan_inputs,
    geometry.odd_widths,
    geometry.draft_tokens,
    geometry.no_work,
    geometry.causal_edges,
    geometry.untrusted_lengths,
    geometry.ring_laps,
    layouts.page_sizes,
    layouts.stale_pages,
    layouts.missing_pages,
    layouts.runs_of_requests,
    columns.columns_keep_their_bits,
    columns.columns_on_missing_pages,
    columns.column_counts,
)
MXFP4_CASES = (
    _case(mxfp4.every_code, racechecked=0),
    _case(mxfp4.spread_exponents, racechecked=0),
    *(mxfp4.converted(case) for case in CASES if case.build in _ALSO_IN_MXFP4),
)


class ScoreDriver(Driver):
    """Launches each call on the configs of its keys' layout, and judges it against fp64."""

    operator = SCORE
    draw: ScoreDraw

    def launches(self, trial: Trial, form: Form) -> list[Launch]:
        """Launch each config on the whole GPU and on a few SMs. Only one of the two writes the -inf."""
        launches = []
        for config in scorers_for(form.call, self.draw.configs):
            masks = self.random.random() < 0.5
            few_sms = trial.few_sms or self.random.randint(1, 3)
            launches.append(Launch(config, self.some_outputs(form), masks=masks))
            launches.append(Launch(config, self.some_outputs(form), sms=few_sms, masks=not masks))
        return launches

    def repeated_launches(self, trial: Trial, form: Form) -> list[Launch]:
        return [launch for launch in self.launches(trial, form) if launch.sms is None]

    def sanitized_launches(self, number: int, trial: Trial, sparingly: bool) -> Iterator[tuple[Form, Launch]]:
        """Launch every form on each of its configs.

        Racecheck's time grows with every block and tile, so it gets two blocks, and one launch of a trial. It sees
        every config only in the first trial of the cases that reuse the pipeline's stages.
        """
        pairs = [(form, config) for form in trial.forms for config in scorers_for(form.call, self.draw.configs)]
        if sparingly and (number > 0 or self.case.name not in ("ring_laps", "column_counts")):
            pairs = [self.random.choice(pairs)]
        for form, config in pairs:
            rows, cols = result_shape(form.call)
            outputs = {"out": Layout((rows, cols), (form.out_stride or cols, 1))}
            sms = trial.few_sms or (2 if sparingly else self.random.choice((None, 3)))
            yield form, Launch(config, outputs, sms=sms, masks=not sparingly and self.random.random() < 0.5)

    def some_outputs(self, form: Form) -> dict[str, Layout]:
        """Lay out the scores, by chance with gaps between the rows and at an odd address."""
        rows, cols = result_shape(form.call)
        stride = form.out_stride or cols + self.random.choice((0, 0, 1, 7))
        return {"out": Layout((rows, cols), (stride, 1), self.random.choice((0, 4, 8)))}

    def run(self, call: ScoreCall, result: ScoreResult, workspace: Tensor | None, launch: Launch) -> None:
        out = result.scores[:, : result_shape(call)[1]]  # calls that grow share the outputs of the last
        launch_score(call, out, masks=launch.masks, config=launch.variant, sms=launch.sms)

    def expect(self, trial: Trial, form: Form) -> ExpectedScores:
        return expected_scores(form.call, trial.accuracy)

    def find_fault(self, call: ScoreCall, result: ScoreResult, expected: ExpectedScores, launch: Launch) -> object:
        outside = -math.inf if launch.masks else poison_value(torch.float32)
        return find_score_fault(call, result, expected, outside)

    def shared_bits(self, form: Form, result: ScoreResult, expected: ExpectedScores) -> Tensor:
        scores = result.scores[form.shared]
        # A NaN may have any payload, and -inf is also what a given column outside its window gets.
        ignored = ~expected.inside[form.shared] | scores.isnan() | scores.isneginf()
        return scores.view(torch.int32).masked_fill(ignored, 0)

    def label(self, launch: Launch) -> str:
        return f"{launch.variant.label}, {launch.sms or 'all'} SMs"


class ScoreFamily(NamedTuple):
    """The binaries that serve one model, whatever the layout of its keys."""

    dtype: str
    dim: int
    heads: int

    def __str__(self) -> str:
        return f"score-{self.dtype}-h{self.heads}-d{self.dim}"

    def serves(self, k: int) -> bool:
        return True

    def configs(self, arch: str, like: str | None = None) -> list[ScoreConfig]:
        like = None if like == arch else like
        key_layouts = dict.fromkeys(layout_of(page_size) for page_size in (None, *reversed(PAGE_SIZES)))
        model = (self.dtype, self.dim, self.heads)
        configs = [config for layout in key_layouts for config in score_variants(*model, layout, arch, like)]
        configs += [gathering_variant(*model, layout, arch, like) for layout in key_layouts]
        if self.dtype == MXFP4:  # its cases compare with the same keys in FP8
            configs += score_variants(FP8, self.dim, self.heads, "packed", arch, like)
        return list(dict.fromkeys(configs))

    def cases(self) -> Sequence[Case]:
        if self.dtype == MXFP4:
            return MXFP4_CASES
        return [case for case in CASES if case.suits(self.dtype) and (self in _WITH_LARGE_CASES or not case.large)]

    def driver(self, case: Case, configs: Sequence[ScoreConfig], device: str, small: bool) -> ScoreDriver:
        return ScoreDriver(case, ScoreDraw(configs, self.heads, device, case.name, small), device)


def scorers_for(call: ScoreCall, configs: Sequence[ScoreConfig]) -> list[ScoreConfig]:
    """Pick the configs that read the dtype and the layout of the call's keys, at given columns if it has any."""
    is_mxfp4 = call.keys.dtype is MXFP4_DTYPE
    configs = [config for config in configs if config.mxfp4 == is_mxfp4]
    if call.columns is not None:
        return [config for config in configs if config.gathers and config.paged == (call.key_table is not None)]
    layout = layout_of(None if call.key_table is None else call.keys.shape[1])
    return [config for config in configs if config.layout == layout and not config.gathers]


# The two most served models, MXFP4, the block of two math warpgroups with padded heads, and several rows in a lane.
SAMPLE = (
    ScoreFamily(FP8, 128, 64),
    ScoreFamily(FP8, 128, 32),
    ScoreFamily(MXFP4, 128, 32),
    ScoreFamily("bfloat16", 256, 48),
    ScoreFamily("float16", 64, 4),
)
_WITH_LARGE_CASES = (SAMPLE[0], SAMPLE[-1])
FAMILIES = (
    *SAMPLE,
    ScoreFamily(FP8, 64, 1),
    ScoreFamily(FP8, 128, 6),
    ScoreFamily(FP8, 256, 16),
    ScoreFamily(MXFP4, 64, 1),
    ScoreFamily(MXFP4, 256, 16),
    ScoreFamily("bfloat16", 64, 2),
    ScoreFamily("bfloat16", 128, 16),
    ScoreFamily("bfloat16", 128, 64),
    ScoreFamily("float16", 128, 32),
    ScoreFamily("float16", 256, 1),
)
EVERY_FAMILY = [
    ScoreFamily(dtype, dim, 1 << bits) for dtype in KEY_DTYPES for dim in DIMS for bits in range(MAX_HEADS.bit_length())
]
SCORE_SUITE = Suite("cutlass_score", FAMILIES, SAMPLE, EVERY_FAMILY)
