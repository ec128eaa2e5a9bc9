"""Runs a case through kernel variants and judges every launch."""

import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from dsa_indexer.capture.layout import Layout, rebuild, surroundings
from dsa_indexer.capture.recording import map_tensors
from dsa_indexer.gate.cases import CASES, DTYPES, Case
from dsa_indexer.gate.draw import Draw
from dsa_indexer.gate.suite import Suite
from dsa_indexer.harness.guarded import Guard
from dsa_indexer.ops.results import TopKResult
from dsa_indexer.ops.top_k import dispatch, launch, plan, reference
from dsa_indexer.ops.top_k.call import Call
from dsa_indexer.ops.top_k.plan import Config
from dsa_indexer.ops.top_k.validation import validate
from dsa_indexer.ops.top_k.verify import find_fault

_SPARING_SCORES = 2**17


class Family(NamedTuple):
    """The binaries that serve one dtype and one bucket of k. They can all run the same calls."""

    dtype: str
    max_k: int

    def __str__(self) -> str:
        return f"{self.dtype}-k{self.max_k}"

    def serves(self, k: int) -> bool:
        return plan.bucket(k) == self.max_k

    def configs(self, arch: str, like: str | None = None) -> list[Config]:
        """Each variant as it ships, and shrunken so that small rows take its rare paths."""
        variants = plan.variants(self.dtype, self.max_k, arch, like)
        return list(dict.fromkeys([*variants, *map(plan.shrunken, variants)]))


def families(dtypes: Iterable[str] = DTYPES, ks: Iterable[int] = range(1, plan.MAX_K + 1)) -> list[Family]:
    """Those that serve these dtypes and values of k."""
    buckets = sorted(set(map(plan.bucket, ks)))
    return [Family(dtype, max_k) for dtype in dtypes for max_k in buckets]


# Every dtype and every bucket for a third of the compiles, with the founding faults at their own k.
SAMPLE = (Family("float32", 512), Family("float16", 1024), Family("float32", 2048), Family("bfloat16", 4096))


def cases(family: Family) -> list[Case]:
    return [case for case in CASES if family.dtype in case.dtypes]


def run_case(case: Case, configs: Sequence[Config], device: str) -> list[str]:
    """The first fault of each config on each call."""
    draw = Draw(configs, device, seed=case.name)
    return [
        f"call {number} ({describe(call)}) on {fault}"
        for number, call in enumerate(case.build(draw))
        for fault in run_call(call, configs, draw.random, case.repeats)
    ]


def launch_case(case: Case, configs: Sequence[Config], device: str, sparingly: bool = False) -> None:
    """The part of a case that a sanitizer watches: its first calls, sized for the shrunken configs.

    The inputs are built on the host, or most of the time would go to torch's kernels. The outputs have no guard bands,
    which would hide a stray store from memcheck. `sparingly` is for a tool whose time grows with every score.
    """
    draw = Draw(list(map(plan.shrunken, configs)), "cpu", seed=case.name)
    for on_host in itertools.islice(case.build(draw), case.sanitized_calls):
        call = map_tensors(on_host, lambda tensor: _moved(tensor, device))
        rows, new = len(call.scores), call.scores.new_empty
        result = TopKResult(new((rows, call.k), dtype=torch.int32), new((rows, call.k)), new(rows, dtype=torch.int32))
        for config in _affordable(configs, call.scores.numel(), draw.random) if sparingly else configs:
            # A shrunken cluster re-reads, and then each block reads every other's histogram. It gets three blocks.
            sms = 4 * rows if sparingly and config == plan.shrunken(config) else None
            _launch(call, result if draw.random.random() < 0.5 else TopKResult(result.indices), config, sms)
        result.indices.cpu()  # waits, and raises if a launch has died


def run_call(call: Call, configs: Sequence[Config], chance: random.Random, repeats: int = 1) -> Iterator[str]:
    """The first fault of each config. `chance` decides which launches also write values and counts."""
    validate(call)
    expected = reference.top_k(call)
    for config in configs:
        launches = (_judge(call, config, expected, chance) for _ in range(repeats))
        if fault := next(filter(None, launches), None):
            yield f"{config.label}{' (shrunken)' if config == plan.shrunken(config) else ''}: {fault}"


def describe(call: Call) -> str:
    rows, cols = call.scores.shape
    options = (
        name if isinstance(value, torch.Tensor) else f"{name}={value}"
        for name, default in Call._field_defaults.items()
        if (value := getattr(call, name)) is not None and (default is None or value != default)
    )
    return ", ".join([f"{rows}x{cols}", f"k={call.k}", *options])


def _affordable(configs: Sequence[Config], scores: int, chance: random.Random) -> Sequence[Config]:
    """The larger a call, the fewer variants take it. The largest go to the first, the one of highest occupancy."""
    if scores > 2 * _SPARING_SCORES:
        return configs[:1]
    return chance.sample(configs, min(len(configs), max(1, _SPARING_SCORES // max(scores, 1))))


def _judge(call: Call, config: Config, expected: TopKResult, chance: random.Random) -> str | None:
    guard = Guard(call)
    result = guard.outputs(values=chance.random() < 0.5, counts=chance.random() < 0.5)
    _launch(call, result, config)
    fault = guard.find_damage() or find_fault(call, result, expected)
    return str(fault) if fault else None


def _launch(call: Call, result: TopKResult, config: Config, sms: int | None = None) -> None:
    if call.scores.is_cuda:
        launch.launch(call, result, config, sms)
    else:
        dispatch.run(call, result)


def _moved(tensor: torch.Tensor, device: str) -> torch.Tensor:
    """It keeps its strides, its alignment and what lies around it."""
    return rebuild(*surroundings(tensor), Layout.of(tensor), torch.device(device))


SUITE = Suite("cutlass_top_k", families(), SAMPLE, cases, run_case, launch_case)
