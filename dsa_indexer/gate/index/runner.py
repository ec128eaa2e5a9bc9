"""Runs a case through `index`. Its families pair those of the other samples, and add their fused kernels."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from dsa_indexer.gate.index.cases import CASES, Case
from dsa_indexer.gate.index.draw import Draw
from dsa_indexer.gate.index.judging import variants, workspace_bytes
from dsa_indexer.gate.launches import bare_outputs, moved
from dsa_indexer.gate.score import runner as score
from dsa_indexer.gate.suite import Suite
from dsa_indexer.gate.top_k import runner as top_k
from dsa_indexer.kernels.score.config import FP8
from dsa_indexer.ops.index.api import INDEX
from dsa_indexer.ops.index.launch import fused_variants, launch_index, shrunken_fused
from dsa_indexer.ops.results import TopKResult

_RACING = ("against_the_sample", "option_masked")


class Family(NamedTuple):
    """The binaries that serve one model and one bucket of k."""

    dtype: str
    dim: int
    heads: int
    max_k: int

    def __str__(self) -> str:
        return f"index-{self.dtype}-h{self.heads}-d{self.dim}-k{self.max_k}"

    def serves(self, k: int) -> bool:
        return top_k.Family("float32", self.max_k).serves(k)

    def configs(self, arch: str, like: str | None = None) -> list[Any]:
        scorers = score.Family(self.dtype, self.dim, self.heads).configs(arch, like)
        selectors = top_k.Family("float32", self.max_k).configs(arch, like)
        fused = fused_variants(scorers, self.max_k)
        return [*scorers, *selectors, *fused, *map(shrunken_fused, fused)]


SAMPLE = (Family(FP8, 128, 64, 2048), Family("float16", 64, 4, 512))
FAMILIES = (*SAMPLE, Family(FP8, 128, 32, 512), Family("bfloat16", 256, 48, 2048))


def cases(family: Family) -> list[Case]:
    return [case._replace(heads=family.heads) for case in CASES]


def run_case(case: Case, configs: Sequence[Any], device: str, small: bool = False) -> list[str]:
    draw = Draw(configs, case.heads, device, case.name, small)
    return list(case.judge(draw, case.build(draw)))


def launch_case(case: Case, configs: Sequence[Any], device: str, sparingly: bool = False) -> None:
    """The part of a case that a sanitizer watches: its first calls, in chunks, in a workspace of just the right size.

    `sparingly` is for racecheck. It sees races within a block, where only the fused kernels are `index`'s own. So a few
    cases give it one call, for those or else for one other variant.
    """
    draw = Draw(configs, case.heads, device, case.name, small=True)
    calls = int(case.name in _RACING) if sparingly else case.sanitized_calls
    for on_host in itertools.islice(case.build(draw), calls):
        call = moved(on_host, device)
        result, own = bare_outputs(INDEX, call), variants(draw, call)
        chunked, fused = [each for each in own if not each.fused], [each for each in own if each.fused]
        launches = [
            [(some[0], TopKResult(result.indices)), (some[-1], result)] if some else [] for some in (chunked, fused)
        ]
        for variant, outputs in (launches[1] or launches[0][:1]) if sparingly else itertools.chain(*launches):
            size = workspace_bytes(call, variant, 1 if sparingly else 5)
            launch_index(call, outputs, torch.empty(size, dtype=torch.uint8, device=device), variant)
        result.indices.cpu()  # waits, and raises if a launch has died


_ALL_KERNELS = "cutlass_"  # as the DSL names them
SUITE = Suite(_ALL_KERNELS, FAMILIES, SAMPLE, cases, run_case, launch_case)
