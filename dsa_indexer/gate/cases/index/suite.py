"""The cases of `index`, the families of binaries that they go through, and how a call is launched and judged."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsa_indexer.capture.layout import Layout
from dsa_indexer.gate.cases.index import calls, pruning
from dsa_indexer.gate.cases.index.draw import IndexDraw
from dsa_indexer.gate.cases.score import geometry, layouts, mxfp4, values
from dsa_indexer.gate.cases.score.suite import ScoreFamily, scorers_for
from dsa_indexer.gate.cases.top_k.distributions import DISTRIBUTIONS
from dsa_indexer.gate.cases.top_k.suite import TopKFamily, top_k_label
from dsa_indexer.gate.suite import Case, Driver, Form, Launch, Suite, Trial
from dsa_indexer.kernels.score.config import FP8, MXFP4, ScoreConfig, WideningConfig
from dsa_indexer.ops.calls import IndexCall, TopKCall, scoring_of, shape_of
from dsa_indexer.ops.index.api import INDEX
from dsa_indexer.ops.index.chunks import SCRATCH_BYTES
from dsa_indexer.ops.index.launch import IndexVariant, launch_index, plan_of
from dsa_indexer.ops.index.reference import scored
from dsa_indexer.ops.index.variants import fused_variants, shrunken_fused
from dsa_indexer.ops.results import TopKOutputs
from dsa_indexer.ops.score.launch import score_variants
from dsa_indexer.ops.score.widening import widened_bytes
from dsa_indexer.ops.top_k.api import TOP_K
from dsa_indexer.ops.top_k.launch import bucket
from dsa_indexer.ops.windows import bounds

_OF_SCORE = (
    values.nan_inputs,
    geometry.draft_tokens,
    geometry.no_work,
    geometry.untrusted_lengths,
    layouts.missing_pages,
    layouts.index_strides,
    layouts.query_strides,
    layouts.absent_factors,
)
# Racecheck sees races within a block, where only the fused kernels are new. So few cases give it a call.
_case = partial(Case, sanitized=0, racechecked=0)
CASES = (
    *(_case(partial(calls.through_scales, scores), scores.__name__) for scores in DISTRIBUTIONS),
    *(_case(partial(calls.as_scored, build), build.__name__, max_launches=3) for build in _OF_SCORE),
    _case(calls.misleading_threshold, sanitized=1),
    _case(calls.against_the_sample, sanitized=3, racechecked=1),
    _case(calls.windows_around_k, sanitized=2),
    _case(calls.stored_beside_fused, sanitized=4, racechecked=1),
    _case(calls.requests_across_chunks, sanitized=2),
    _case(calls.runs_across_chunks, sanitized=2),
    _case(calls.option_chunks, sanitized=2),
    _case(calls.option_masked, sanitized=2, racechecked=1),
    _case(calls.wrapping_pages, max_launches=3, sanitized=1),
    _case(calls.wrapping_offsets, max_launches=3, sanitized=1),
    _case(calls.stale_schedule, method="graphs"),
    _case(calls.creeping_memory, method="memory", max_launches=1, large=True),
)
_ALSO_IN_MXFP4 = (calls.against_the_sample, calls.stored_beside_fused, calls.runs_across_chunks, calls.option_masked)
_OF_MXFP4 = (
    *(mxfp4.converted(case) for case in CASES if case.build in _ALSO_IN_MXFP4),
    mxfp4.converted(_case(calls.widened_ahead, sanitized=2)),
)
_OF_PRUNING = (
    _case(pruning.trained_heads, sanitized=3, racechecked=1),
    _case(pruning.outlier_channels, sanitized=1),
    _case(pruning.winners_by_a_dropped_head, sanitized=1),
    _case(pruning.winners_by_the_last_bit, sanitized=1),
    _case(pruning.weights_of_one_sign, sanitized=2),
    _case(pruning.unbounded_scales, sanitized=1),
    _case(pruning.nan_in_a_dropped_head, sanitized=1),
    _case(pruning.cancelling_heads, sanitized=1),
    _case(pruning.misleading_probes, sanitized=1),
    _case(pruning.disjoint_survivors, sanitized=2),
    _case(pruning.ragged_bands, sanitized=2),
)
# In these the bound must bite, or they would test nothing.
_MUST_SKIP = (pruning.trained_heads, pruning.winners_by_a_dropped_head, pruning.winners_by_the_last_bit)


class IndexDriver(Driver):
    """Launches each call in chunks and fused, and judges it by `top_k`'s checker on what the scorer gives alone."""

    operator = INDEX

    def __init__(self, case: Case, draw: IndexDraw, device: str) -> None:
        super().__init__(case, draw, device)
        self._parts = itertools.cycle((2, 1, 6, 23))  # a launch's workspace holds only that part of the rows
        self._skipped: Tensor | None = None  # by the last launch, in each row

    def launches(self, trial: Trial, form: Form) -> list[Launch]:
        """Launch every variant. A case that limits its launches gets one fused, one pruned and others by chance."""
        chunked, fused = self._variants(form.call)
        self.random.shuffle(chunked)
        self.random.shuffle(fused)
        pruned = self._pruned(fused)
        variants = [*[*fused[:1], *chunked, *fused[1:]][: self.case.max_launches], *pruned[: self.case.max_launches]]
        self.random.shuffle(variants)  # so that each meets every size of workspace
        return [self._launch(form, variant, next(self._parts)) for variant in variants]

    def repeated_launches(self, trial: Trial, form: Form) -> list[Launch]:
        """Launch the first variant without a workspace, then it and two others in chunks."""
        chunked, fused = self._variants(form.call)
        return [
            Launch(chunked[0], self.some_outputs(form)),
            self._launch(form, chunked[0], parts=4),
            self._launch(form, chunked[-1], parts=2),
            self._launch(form, (fused or chunked)[-1], parts=2),
            *(self._launch(form, variant, parts=2) for variant in self._pruned(fused)[-1:]),
        ]

    def sanitized_launches(self, number: int, trial: Trial, sparingly: bool) -> Iterator[tuple[Form, Launch]]:
        """Launch the first variant of each kind with the indices alone, and the last with every output.

        Racecheck gets only the fused ones, or else one other, and in a single chunk.
        """
        (form,) = trial.forms
        every_output = {name: Layout.dense(shape) for name, (shape, _) in INDEX.outputs(form.call).items()}
        indices_alone = {"out": every_output["out"]}
        chunked, fused = self._variants(form.call)
        pairs = [(chunked[0], indices_alone), (chunked[-1], every_output)]
        fused_pairs = [(fused[0], indices_alone), (fused[-1], every_output)] if fused else []
        pruned = self._pruned(fused)[:2] if self.case in _OF_PRUNING or not sparingly else []
        if pruned:
            fused_pairs = [(variant, every_output) for variant in pruned] + fused_pairs * (self.case not in _OF_PRUNING)
        pairs = (fused_pairs or pairs[:1]) if sparingly else pairs + fused_pairs
        for variant, outputs in pairs:
            nbytes = _workspace_bytes(form.call, variant, parts=1 if sparingly or variant.forced_screen else 5)
            yield form, Launch(variant, outputs, Layout.dense([nbytes]))

    def run(self, call: IndexCall, result: TopKOutputs, workspace: Tensor | None, launch: Launch) -> None:
        if launch.variant.forced_screen and self.case.method == "launches":
            self._skipped = result.indices.new_full([len(call.queries)], -1)
        launch_index(call, result, workspace, launch.variant, self._skipped if launch.variant.forced_screen else None)

    def expect(self, trial: Trial, form: Form) -> tuple[TopKCall, TopKOutputs]:
        """Score the call with one of the configs, which all give the same bits, and select with the reference."""
        scorer = scorers_for(scoring_of(form.call), self.draw.configs)[0]
        selection = scored(form.call, scorer)
        return selection, TOP_K.reference(selection)

    def find_fault(
        self, call: IndexCall, result: TopKOutputs, expected: tuple[TopKCall, TopKOutputs], launch: Launch
    ) -> object:
        selection, answer = expected
        return TOP_K.find_fault(selection, result, answer) or self._find_unpruned(call, launch.variant)

    def _find_unpruned(self, call: IndexCall, variant: IndexVariant) -> str | None:
        """Say so if a launch that was forced to prune has not. Rows that name requests may lie in mixed bands."""
        if not variant.forced_screen or self._skipped is None or not call.queries.is_cuda:
            return None
        start, end = bounds(call, *shape_of(call), call.queries.device)
        is_long = end - start > max(variant.longest, call.k)
        if scoring_of(call).requests is None and not torch.equal(self._skipped >= 0, is_long):
            return "the rows that were screened are not those with a list"
        if self.case.build in _MUST_SKIP and not self._skipped.max() > 0:
            return "the bound has ruled no key out"
        return None

    def label(self, launch: Launch) -> str:
        variant = launch.variant
        kernels = "the planned kernels"
        if variant.selector:
            kernels = f"{variant.scorer.label} and {top_k_label(variant.selector)}"
        if variant.fused:
            size = " (shrunken)" if variant.fused.always_folds else ""
            kernels += f", then {variant.fused.label}{size} past {variant.longest} columns"
        if variant.forced_screen:
            kernels += f", pruned from screen {variant.forced_screen} on"
        return f"{kernels}, in a workspace of {launch.workspace.extent} bytes" if launch.workspace else kernels

    def _variants(self, call: IndexCall) -> tuple[list[IndexVariant], list[IndexVariant]]:
        """List the variants that score in chunks, and the fused ones.

        Each config of `top_k` follows one of the scorer's, in turn. The plan's own choice comes first, unless it would
        need binaries that are not the family's.

        The fused ones take every window of over k, or else those above the median, so that `top_k` has rows too.
        """
        scorers = scorers_for(scoring_of(call), self.draw.configs)
        pairs = zip(itertools.cycle(scorers), self.draw.selectors, strict=False)
        chunked = [IndexVariant(scorer=scorer, selector=selector) for scorer, selector in pairs]
        if not scorers[0].like and bucket(call.k) == self.draw.scores.max_k:
            chunked.insert(0, IndexVariant())
        fused = [config for config in self.draw.fused if config.scorer.layout == scorers[0].layout]
        start, end = bounds(call, *shape_of(call), call.queries.device)
        median = int((end - start).median()) if len(start) else 0
        lines = (median,) if self.case.name == "stored_beside_fused" else (0, 0, median)
        return chunked, [
            IndexVariant(scorers[0], self.random.choice(self.draw.selectors), config, self.random.choice(lines))
            for config in fused
        ]

    def _pruned(self, fused: list[IndexVariant]) -> list[IndexVariant]:
        """Force each of the fused variants that can prune to do so, once with each of its screens first."""
        screens = [(variant, len(variant.fused.screens)) for variant in fused if variant.fused]
        return [variant._replace(forced_screen=1 + first) for variant, count in screens for first in range(count)]

    def _launch(self, form: Form, variant: IndexVariant, parts: int) -> Launch:
        nbytes = _workspace_bytes(form.call, variant, parts)
        workspace = Layout((nbytes,), (1,), alignment=self.random.choice((0, 16)))
        return Launch(variant, self.some_outputs(form), workspace)


def _workspace_bytes(call: IndexCall, variant: IndexVariant, parts: int) -> int:
    """Size a workspace that holds just one of so many equal parts of the rows, or else widened keys too."""
    if variant == IndexVariant() and widened_bytes(call):
        return SCRATCH_BYTES // 2
    plan = plan_of(call, variant=variant)
    return plan.spill_bytes + math.ceil(plan.rows / parts) * 4 * plan.pitch


class IndexFamily(NamedTuple):
    """The binaries that serve one model and one bucket of k: a family of `score`, one of `top_k`, and the fused."""

    dtype: str
    dim: int
    heads: int
    max_k: int
    only_prunes: bool = False  # it runs just the cases of pruning

    def __str__(self) -> str:
        return f"index-{self.dtype}-h{self.heads}-d{self.dim}-k{self.max_k}"

    def serves(self, k: int) -> bool:
        return bucket(k) == self.max_k

    def configs(self, arch: str, like: str | None = None) -> list[Any]:
        scorers = self._scorers(arch, like)
        selectors = TopKFamily("float32", self.max_k).configs(arch, like)
        fused = fused_variants(scorers, self.max_k)
        if self.only_prunes:
            return [*(config for config in fused if config.pruning), *selectors, *scorers]
        if self.dtype == MXFP4:
            widened = [*score_variants(FP8, self.dim, self.heads, "packed", arch), WideningConfig(self.dim, arch)]
            return [*fused, *selectors, *scorers, *widened * (not scorers[0].like)]  # only the plan's choice widens
        return [*fused, *map(shrunken_fused, fused), *selectors, *scorers]  # from the slowest to compile

    def cases(self) -> Sequence[Case]:
        if self.dtype == MXFP4:
            return _OF_MXFP4
        is_pruned = any(config.pruning for config in fused_variants(self._scorers("sm_90a", None), self.max_k))
        return CASES * (not self.only_prunes) + _OF_PRUNING * is_pruned

    def driver(self, case: Case, configs: Sequence[Any], device: str, small: bool) -> IndexDriver:
        return IndexDriver(case, IndexDraw(configs, self.heads, device, case.name, small), device)

    def _scorers(self, arch: str, like: str | None) -> list[ScoreConfig]:
        model = ScoreFamily(self.dtype, self.dim, self.heads)
        return [config for config in model.configs(arch, like) if not config.gathers and config.key_dtype == self.dtype]


# These pair families of the other operators' samples, so that only the fused kernels are compiled for them.
SAMPLE = (IndexFamily(FP8, 128, 64, 2048), IndexFamily(MXFP4, 128, 32, 512), IndexFamily("float16", 64, 4, 512))
FAMILIES = (
    *SAMPLE,
    IndexFamily(FP8, 128, 32, 512),
    IndexFamily("bfloat16", 256, 48, 2048),
    IndexFamily("bfloat16", 128, 64, 512, only_prunes=True),
    IndexFamily("float16", 128, 32, 512, only_prunes=True),
)
INDEX_SUITE = Suite("cutlass_", FAMILIES, SAMPLE)  # the DSL starts every kernel's name so
