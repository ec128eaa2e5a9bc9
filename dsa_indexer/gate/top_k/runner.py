"""Runs a case through `top_k`'s variants."""

import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from dsa_indexer.gate.launches import bare_outputs, describe, judge_variants, moved
from dsa_indexer.gate.suite import Suite
from dsa_indexer.gate.top_k.cases import CASES, DTYPES, Case
from dsa_indexer.gate.top_k.draw import Draw
from dsa_indexer.kernels.top_k.config import TopKConfig
from dsa_indexer.ops.calls import TopKCall
from dsa_indexer.ops.results import AnyResult, TopKResult
from dsa_indexer.ops.top_k.api import TOP_K, dispatch_top_k
from dsa_indexer.ops.top_k.launch import MAX_K, bucket, launch_top_k, shrunken_top_k, top_k_variants

_SPARING_SCORES = 2**17


class Family(NamedTuple):
    """The binaries that serve one dtype and one bucket of k. They can all run the same calls."""

    dtype: str
    max_k: int

    def __str__(self) -> str:
        return f"{self.dtype}-k{self.max_k}"

    def serves(self, k: int) -> bool:
        return bucket(k) == self.max_k

    def configs(self, arch: str, like: str | None = None) -> list[TopKConfig]:
        """Each variant as it ships, and shrunken so that small rows take its rare paths."""
        variants = top_k_variants(self.dtype, self.max_k, arch, like)
        return list(dict.fromkeys([*variants, *map(shrunken_top_k, variants)]))


def families(dtypes: Iterable[str] = DTYPES, ks: Iterable[int] = range(1, MAX_K + 1)) -> list[Family]:
    """Those that serve these dtypes and values of k."""
    buckets = sorted(set(map(bucket, ks)))
    return [Family(dtype, max_k) for dtype in dtypes for max_k in buckets]


# Every dtype and every bucket for a third of the compiles, with the known faults at their own k.
SAMPLE = (Family("float32", 512), Family("float16", 1024), Family("float32", 2048), Family("bfloat16", 4096))


def cases(family: Family) -> list[Case]:
    return [case for case in CASES if family.dtype in case.dtypes]


def run_case(case: Case, configs: Sequence[TopKConfig], device: str) -> list[str]:
    """The first fault of each config on each call."""
    draw = Draw(configs, device, seed=case.name)
    return [
        f"call {number} ({describe(call)}) on {fault}"
        for number, call in enumerate(case.build(draw))
        for fault in run_call(call, configs, draw.random, case.repeats)
    ]


def launch_case(case: Case, configs: Sequence[TopKConfig], device: str, sparingly: bool = False) -> None:
    """The part of a case that a sanitizer watches: its first calls, sized for the shrunken configs.

    The inputs are built on the host, or most of the time would go to torch's kernels. `sparingly` is for a tool whose
    time grows with every score.
    """
    draw = Draw(list(map(shrunken_top_k, configs)), "cpu", seed=case.name)
    for on_host in itertools.islice(case.build(draw), case.sanitized_calls):
        call = moved(on_host, device)
        result = bare_outputs(TOP_K, call)
        for config in _affordable(configs, call.scores.numel(), draw.random) if sparingly else configs:
            # A shrunken cluster gets three blocks for a row, unless it has so many that it gives each block one.
            few_blocks = sparingly and config == shrunken_top_k(config) and len(call.scores) < 64
            sms = 4 * len(call.scores) if few_blocks else None
            _launch(call, result if draw.random.random() < 0.5 else TopKResult(result.indices), config, sms)
        result.indices.cpu()  # waits, and raises if a launch has died


def run_call(call: TopKCall, configs: Sequence[TopKConfig], chance: random.Random, repeats: int = 1) -> Iterator[str]:
    """The first fault of each config. `chance` decides which launches also write the optional outputs."""
    for config, fault in judge_variants(TOP_K, call, configs, chance, repeats):
        yield f"{config.label}{' (shrunken)' if config == shrunken_top_k(config) else ''}: {fault}"


def _affordable(configs: Sequence[TopKConfig], scores: int, chance: random.Random) -> Sequence[TopKConfig]:
    """The larger a call, the fewer variants take it. The largest go to the first, the one of highest occupancy."""
    if scores > 2 * _SPARING_SCORES:
        return configs[:1]
    return chance.sample(configs, min(len(configs), max(1, _SPARING_SCORES // max(scores, 1))))


def _launch(call: TopKCall, result: AnyResult, config: TopKConfig, sms: int | None) -> None:
    if call.scores.is_cuda:
        launch_top_k(call, result, config, sms)
    else:
        dispatch_top_k(call, result)


SUITE = Suite("cutlass_top_k", families(), SAMPLE, cases, run_case, launch_case)
