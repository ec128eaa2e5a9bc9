"""The list of hard inputs. `dsa-indexer check` and the tests both run this one."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from dsa_indexer.gate.top_k import geometry, known_faults, options, sweep
from dsa_indexer.gate.top_k.distributions import DISTRIBUTIONS, Distribution
from dsa_indexer.gate.top_k.draw import Draw
from dsa_indexer.gate.top_k.styles import pack, tour
from dsa_indexer.kernels.top_k.config import ITEM_BYTES
from dsa_indexer.ops.calls import TopKCall

DTYPES = tuple(ITEM_BYTES)


class Case(NamedTuple):
    name: str  # also the seed
    build: Callable[[Draw], Iterator[TopKCall]]
    dtypes: tuple[str, ...] = DTYPES
    repeats: int = 1  # launches of each call, for faults that strike only now and then
    sanitized_calls: int = 2  # how many of its calls run under a sanitizer, which is slow
    aliases: tuple[str, ...] = ()  # names that it was released under, and that still select it


def _at_every_length(distribution: Distribution, draw: Draw) -> Iterator[TopKCall]:
    """The fewer of the lengths a call takes, the fewer rows it has, and the larger the clusters that they get."""
    plain, windowed, paged, ragged = tour(draw)
    for (style, k), step in ((plain, 99), (windowed, 1), (plain, 1), (windowed, 99), (paged, 4), (ragged, 2)):
        yield pack(draw, [row for n in draw.row_lengths(k)[::-step] for row in distribution(draw, n, k)], k, style)


def _known_fault(number: int, build: Callable[[Draw], Iterator[TopKCall]], **options: Any) -> Case:
    return Case(build.__name__, build, aliases=(f"founding_{number}_{build.__name__}",), **options)


CASES = (
    _known_fault(1, known_faults.padding_lanes, dtypes=("float32",), repeats=100),
    _known_fault(2, known_faults.fp16_overflow, dtypes=("float32", "bfloat16"), sanitized_calls=1),
    _known_fault(3, known_faults.nothing_found, sanitized_calls=4),
    _known_fault(4, known_faults.packed_batch, dtypes=("float32",)),
    _known_fault(5, known_faults.wrapped_grid),
    *(Case(scores.__name__, functools.partial(_at_every_length, scores)) for scores in DISTRIBUTIONS),
    Case("bins_at_capacity", geometry.bins_at_capacity),
    Case("lengths_at_capacity", geometry.lengths_at_capacity),
    Case("untrusted_lengths", geometry.untrusted_lengths, sanitized_calls=4),
    Case("speculative_decode", geometry.speculative_decode),
    Case("short_rows_in_wide_buffer", geometry.short_rows_in_wide_buffer),
    Case("uneven_rows", geometry.uneven_rows, sanitized_calls=1),
    Case("brimful_rows", geometry.brimful_rows, sanitized_calls=4),
    Case("degenerate_shapes", geometry.degenerate_shapes, sanitized_calls=7),
    Case("unaligned_windows", geometry.unaligned_windows, sanitized_calls=7),
    Case("windows_at_a_step", geometry.windows_at_a_step, sanitized_calls=1),
    Case("table_bounds", geometry.table_bounds),
    Case("odd_strides", geometry.odd_strides),
    Case("stale_state", geometry.stale_state, sanitized_calls=0),
    Case("long_rows", geometry.long_rows),
    Case("runs_of_equal_scores", geometry.runs_of_equal_scores, dtypes=("bfloat16",), repeats=25, sanitized_calls=1),
    Case("random_calls", sweep.random_calls),
    Case("option_requests", options.option_requests, sanitized_calls=5),
    Case("option_relative", options.option_relative, sanitized_calls=4),
    Case("option_masked", options.option_masked, sanitized_calls=4),
    Case("option_mix", options.option_mix, sanitized_calls=0),
)
