"""The cases of candidate blocks, the families of binaries that they go through, and how a call is launched."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from dsa_indexer.capture.layout import Layout
from dsa_indexer.gate.cases.candidate_blocks import calls
from dsa_indexer.gate.cases.index import calls as index_calls
from dsa_indexer.gate.cases.index.draw import IndexDraw
from dsa_indexer.gate.cases.score import geometry, layouts
from dsa_indexer.gate.cases.score.mxfp4 import in_mxfp4
from dsa_indexer.gate.cases.score.suite import ScoreFamily, scorers_for
from dsa_indexer.gate.cases.top_k.suite import TopKFamily
from dsa_indexer.gate.suite import Case, Driver, Form, Launch, Suite, Trial, moved
from dsa_indexer.kernels.index.candidate_blocks.config import MAX_BLOCKS, blocks_configs
from dsa_indexer.kernels.score.config import FP8, MXFP4
from dsa_indexer.ops.calls import BlocksCall, scoring_of, without_blocks
from dsa_indexer.ops.index.candidate_blocks.api import INDEX_BLOCKS
from dsa_indexer.ops.index.candidate_blocks.launch import BlocksVariant, launch_blocks, plan_blocks
from dsa_indexer.ops.results import BlocksOutputs
from dsa_indexer.ops.top_k.launch import bucket, top_k_variants

_MAX_K = 512
_BORROWED = (
    geometry.draft_tokens,
    geometry.no_work,
    geometry.untrusted_lengths,
    layouts.index_strides,
    index_calls.requests_across_chunks,
    index_calls.runs_across_chunks,
    index_calls.option_chunks,
    index_calls.wrapping_pages,
    index_calls.wrapping_offsets,
)
_case = partial(Case, sanitized=1, racechecked=0)
CASES = (
    _case(calls.lengths_around_a_block, sanitized=5, racechecked=1),
    _case(calls.lengths_around_a_full_list, sanitized=3),
    _case(calls.odd_blocks),
    _case(calls.wild_lists, sanitized=6, racechecked=1),
    _case(calls.blocks_on_missing_pages, sanitized=2),
    *(_case(partial(calls.as_indexed, build), build.__name__) for build in _BORROWED),
    _case(calls.changing_lists, method="graphs"),
)


class BlocksDriver(Driver):
    """Launches each call on each of its scorers, whole and in chunks. Only one answer is right."""

    operator = INDEX_BLOCKS

    def __init__(self, case: Case, draw: IndexDraw, device: str) -> None:
        super().__init__(case, draw, device)
        self._parts = itertools.cycle((2, 6, 23))  # a launch's workspace holds only that part of the rows

    def trials(self) -> Iterator[Trial]:
        for trial in self.case.build(self.draw):
            converted = trial.changed(in_mxfp4) if self.draw.configs[0].mxfp4 else trial
            yield converted.changed(partial(moved, device=self.device))

    def launches(self, trial: Trial, form: Form) -> list[Launch]:
        launches = []
        for variant in self._variants(form.call):
            rows = math.ceil(len(form.call.queries) / next(self._parts))
            plan = plan_blocks(form.call, rescores=variant.rescores)._replace(chunk_rows=rows)
            workspaces = (None, Layout.dense([plan.scratch_bytes]))
            launches += [Launch(variant, self.some_outputs(form), workspace) for workspace in workspaces]
        return launches

    def _variants(self, call: BlocksCall) -> list[BlocksVariant]:
        scoring = scoring_of(without_blocks(call))
        (gatherer,) = scorers_for(scoring._replace(columns=call.queries), self.draw.configs)
        if call.candidate_blocks is not None:
            return [BlocksVariant(gatherer=gatherer)]
        scorers = scorers_for(scoring, self.draw.configs)
        return [BlocksVariant(scorer, gatherer, rescores) for scorer in scorers for rescores in (False, True)]

    def sanitized_launches(self, number: int, trial: Trial, sparingly: bool) -> Iterator[tuple[Form, Launch]]:
        """Launch each form in chunks, with every score kept and without. Racecheck gets it once, and whole."""
        for form in trial.forms:
            launches = self.launches(trial, form)
            yield from ((form, launch) for launch in (launches[:1] if sparingly else launches[1::2][-2:]))

    def some_outputs(self, form: Form) -> dict[str, Layout]:
        """Add the blocks of a call that writes them, by chance with gaps between the rows."""
        outputs = super().some_outputs(form)
        if slots := form.call.candidate_slots:
            stride = slots + self.random.choice((0, 3))
            outputs["candidate_out"] = Layout((len(form.call.queries), slots), (stride, 1))
        return outputs

    def run(self, call: BlocksCall, result: BlocksOutputs, workspace: Tensor | None, launch: Launch) -> None:
        launch_blocks(call, result, workspace, launch.variant)

    def expect(self, trial: Trial, form: Form) -> BlocksOutputs:
        return self.operator.reference(form.call)

    def find_fault(self, call: BlocksCall, result: BlocksOutputs, expected: BlocksOutputs, launch: Launch) -> object:
        return self.operator.find_fault(call, result, expected)

    def label(self, launch: Launch) -> str:
        scorer, gatherer, rescores = launch.variant
        label = (scorer or gatherer).label + (", keeping only the maxima" if rescores else "")
        return label + (f", in a workspace of {launch.workspace.extent} bytes" if launch.workspace else "")


class BlocksFamily(NamedTuple):
    """A family of `score`, its binaries for blocks, and those of `top_k` that choose the keys and the blocks."""

    dtype: str
    dim: int
    heads: int

    def __str__(self) -> str:
        return f"blocks-{self.dtype}-h{self.heads}-d{self.dim}"

    def serves(self, k: int) -> bool:
        return bucket(k) == _MAX_K

    def configs(self, arch: str, like: str | None = None) -> list[Any]:
        """List the configs. Only the scorers have a code path of their own for another GPU."""
        selectors = TopKFamily("float32", _MAX_K).configs(arch)
        selectors += [config for slots in (2048, MAX_BLOCKS) for config in top_k_variants("float32", slots, arch)]
        scorers = ScoreFamily(*self).configs(arch, like)
        own = [scorer for scorer in scorers if scorer.key_dtype == self.dtype]
        return [*scorers, *selectors, *blocks_configs(arch, own)]

    def cases(self) -> Sequence[Case]:
        return CASES

    def driver(self, case: Case, configs: Sequence[Any], device: str, small: bool) -> BlocksDriver:
        return BlocksDriver(case, IndexDraw(configs, self.heads, device, case.name, small), device)


SAMPLE = (BlocksFamily(FP8, 128, 32),)
FAMILIES = (*SAMPLE, BlocksFamily(MXFP4, 128, 32), BlocksFamily("float16", 64, 4))
BLOCKS_SUITE = Suite("cutlass_", FAMILIES, SAMPLE)
