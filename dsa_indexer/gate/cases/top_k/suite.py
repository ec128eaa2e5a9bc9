"""The cases of `top_k`, the families of binaries that they go through, and how a call is launched and judged."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from dsa_indexer.gate.cases.top_k import geometry, known_faults, options
from dsa_indexer.gate.cases.top_k.distributions import DISTRIBUTIONS, at_every_length
from dsa_indexer.gate.cases.top_k.draw import TopKDraw
from dsa_indexer.gate.suite import Case, Driver, Form, Launch, Suite, Trial
from dsa_indexer.kernels.top_k.config import ITEM_BYTES, TopKConfig
from dsa_indexer.ops.calls import TopKCall
from dsa_indexer.ops.results import TopKOutputs
from dsa_indexer.ops.top_k.api import TOP_K
from dsa_indexer.ops.top_k.launch import MAX_K, bucket, launch_top_k, shrunken_top_k, top_k_variants

CASES = (
    Case(known_faults.padding_lanes, dtypes=("float32",), repeats=100),
    Case(known_faults.fp16_overflow, dtypes=("float32", "bfloat16"), sanitized=1),
    Case(known_faults.nothing_found, sanitized=4),
    Case(known_faults.packed_batch, dtypes=("float32",)),
    Case(known_faults.wrapped_grid),
    *(Case(partial(at_every_length, scores), scores.__name__) for scores in DISTRIBUTIONS),
    Case(geometry.bins_at_capacity),
    Case(geometry.lengths_at_capacity),
    Case(geometry.untrusted_lengths, sanitized=4),
    Case(geometry.speculative_decode),
    Case(geometry.short_rows_in_wide_buffer),
    Case(geometry.uneven_rows, sanitized=1),
    Case(geometry.brimful_rows, sanitized=4),
    Case(geometry.degenerate_shapes, sanitized=7),
    Case(geometry.unaligned_windows, sanitized=7),
    Case(geometry.windows_at_a_step, sanitized=1),
    Case(geometry.table_bounds),
    Case(geometry.odd_strides),
    Case(geometry.stale_state, sanitized=0),
    Case(geometry.long_rows),
    Case(geometry.runs_of_equal_scores, dtypes=("bfloat16",), repeats=25, sanitized=1),
    Case(options.random_calls),
    Case(options.option_requests, sanitized=5),
    Case(options.option_relative, sanitized=4),
    Case(options.option_masked, sanitized=4),
    Case(options.option_mix, sanitized=0),
    Case(options.wrapping_pages, racechecked=0),
    Case(options.wrapping_offsets, sanitized=3, racechecked=0),
)

_RACECHECKED_SCORES = 2**17  # of one call, over all its launches


class TopKDriver(Driver):
    """Launches each call on every config, and judges it by `top_k`'s checker."""

    operator = TOP_K

    def __init__(self, case: Case, configs: Sequence[TopKConfig], device: str, small: bool) -> None:
        if small:  # on the host, or most of a sanitizer's time would go to torch's kernels
            draw = TopKDraw([shrunken_top_k(config) for config in configs], "cpu", seed=case.name)
        else:
            draw = TopKDraw(configs, device, seed=case.name)
        super().__init__(case, draw, device)
        self.configs = configs

    def launches(self, trial: Trial, form: Form) -> list[Launch]:
        return [Launch(config, self.some_outputs(form)) for config in self.configs for _ in range(self.case.repeats)]

    def sanitized_launches(self, number: int, trial: Trial, sparingly: bool) -> Iterator[tuple[Form, Launch]]:
        """Launch every config. Racecheck's time grows with every score, so it gets fewer the larger a call is."""
        (form,) = trial.forms
        rows, cols = form.call.scores.shape
        configs = self.configs
        if sparingly and rows * cols > 2 * _RACECHECKED_SCORES:
            configs = configs[:1]  # the one of highest occupancy
        elif sparingly:
            affordable = max(1, _RACECHECKED_SCORES // max(rows * cols, 1))
            configs = self.random.sample(configs, min(len(configs), affordable))
        for config in configs:
            # A shrunken cluster gets three blocks for a row, unless it has so many that it gives each block one.
            few_blocks = sparingly and config == shrunken_top_k(config) and 0 < rows < 64
            yield form, Launch(config, self.some_outputs(form), sms=4 * rows if few_blocks else None)

    def run(self, call: TopKCall, result: TopKOutputs, workspace: Tensor | None, launch: Launch) -> None:
        if launch.sms:
            launch_top_k(call, result, config=launch.variant, sms=launch.sms)
        else:
            TOP_K.run(call, result, launch.variant)

    def expect(self, trial: Trial, form: Form) -> TopKOutputs:
        return TOP_K.reference(form.call)

    def find_fault(self, call: TopKCall, result: TopKOutputs, expected: TopKOutputs, launch: Launch) -> object:
        return TOP_K.find_fault(call, result, expected)

    def label(self, launch: Launch) -> str:
        return top_k_label(launch.variant)


class TopKFamily(NamedTuple):
    """The binaries that serve one dtype and one bucket of k."""

    dtype: str
    max_k: int

    def __str__(self) -> str:
        return f"{self.dtype}-k{self.max_k}"

    def serves(self, k: int) -> bool:
        return bucket(k) == self.max_k

    def configs(self, arch: str, like: str | None = None) -> list[TopKConfig]:
        """List each variant as it ships, and shrunken so that small rows take its rare paths."""
        variants = top_k_variants(self.dtype, self.max_k, arch, like)
        return list(dict.fromkeys([*variants, *map(shrunken_top_k, variants)]))

    def cases(self) -> list[Case]:
        return [case for case in CASES if case.suits(self.dtype)]

    def driver(self, case: Case, configs: Sequence[TopKConfig], device: str, small: bool) -> TopKDriver:
        return TopKDriver(case, configs, device, small)


def top_k_label(config: TopKConfig) -> str:
    """Name a config for the report. A shrunken one has the label of the variant that it was made from."""
    return f"{config.label} (shrunken)" if config == shrunken_top_k(config) else config.label


_BUCKETS = sorted({bucket(k) for k in range(1, MAX_K + 1)})
FAMILIES = tuple(TopKFamily(dtype, max_k) for dtype in ITEM_BYTES for max_k in _BUCKETS)
# Every dtype and every bucket for a third of the compiles, with the known faults at their own k.
SAMPLE = (
    TopKFamily("float32", 512),
    TopKFamily("float16", 1024),
    TopKFamily("float32", 2048),
    TopKFamily("bfloat16", 4096),
)
TOP_K_SUITE = Suite("cutlass_top_k", FAMILIES, SAMPLE)
