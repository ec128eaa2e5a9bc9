"""Runs a case through `score`'s variants."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, get_args

import torch

from dsa_indexer.gate.launches import moved
from dsa_indexer.gate.score.cases import CASES, Case
from dsa_indexer.gate.score.draw import Draw
from dsa_indexer.gate.score.judging import configs_for
from dsa_indexer.gate.suite import Suite
from dsa_indexer.kernels.score.config import DIMS, FP8, KEY_ITEM_BYTES, MAX_HEADS, Layout, ScoreConfig
from dsa_indexer.ops.calls import shape_of
from dsa_indexer.ops.score.api import run_score_variant
from dsa_indexer.ops.score.launch import score_variants

_MAX_FAULTS = 12  # one bug may fail every launch


class Family(NamedTuple):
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
        variants = (score_variants(self.dtype, self.dim, self.heads, layout, arch, like) for layout in get_args(Layout))
        return list(itertools.chain(*variants))


# The two most served models, the block of two scoring warpgroups with padded heads, and several rows in a lane.
SAMPLE = (Family(FP8, 128, 64), Family(FP8, 128, 32), Family("bfloat16", 256, 48), Family("float16", 64, 4))
FAMILIES = (
    *SAMPLE,
    *(Family(FP8, 64, 1), Family(FP8, 128, 6), Family(FP8, 256, 16)),
    *(Family("bfloat16", 64, 2), Family("bfloat16", 128, 16), Family("bfloat16", 128, 64)),
    *(Family("float16", 128, 32), Family("float16", 256, 1)),
)
EVERY_FAMILY = [
    Family(dtype, dim, 1 << bits) for dtype in KEY_ITEM_BYTES for dim in DIMS for bits in range(MAX_HEADS.bit_length())
]
_WITH_LARGE_CASES = (SAMPLE[0], SAMPLE[-1])


def cases(family: Family) -> list[Case]:
    return [
        case._replace(heads=family.heads)
        for case in CASES
        if family.dtype in case.dtypes and (not case.large or family in _WITH_LARGE_CASES)
    ]


def run_case(case: Case, configs: Sequence[ScoreConfig], device: str) -> list[str]:
    draw = Draw(configs, case.heads, device, seed=case.name)
    faults = list(itertools.islice(case.judge(draw, case.build(draw)), _MAX_FAULTS))
    if case.large:
        torch.cuda.empty_cache()  # other processes share the GPU
    return faults


def launch_case(case: Case, configs: Sequence[ScoreConfig], device: str, sparingly: bool = False) -> None:
    """The part of a case that a sanitizer watches: its first trials, into outputs of exactly the right size.

    `sparingly` is for racecheck, whose time grows with every block and tile. It gets two blocks, and of most cases
    one launch.
    """
    draw = Draw(configs, case.heads, device, seed=case.name, small=True)
    trials = itertools.islice(case.build(draw), 1 if sparingly and not case.races else case.sanitized_trials)
    for number, trial in enumerate(trials):
        forms = [(form, configs_for(form.call, configs)) for form in trial.forms]
        if sparingly and (number or not case.races):
            form, own = draw.random.choice(forms)
            forms = [(form, [draw.random.choice(own)])]
        for form, own in forms:
            call, shape = moved(form.call, device), shape_of(form.call)
            out = torch.empty_strided(shape, (form.out_stride or shape[1], 1), device=device)
            for config in own:
                sms = trial.few_sms or (2 if sparingly else draw.random.choice((None, 3)))
                run_score_variant(call, out, not sparingly and draw.random.random() < 0.5, config, sms)
            if out.is_cuda:
                torch.cuda.synchronize()  # raises if a launch has died
    if case.large:
        torch.cuda.empty_cache()


SUITE = Suite("cutlass_score", FAMILIES, SAMPLE, cases, run_case, launch_case, EVERY_FAMILY)
