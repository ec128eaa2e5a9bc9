"""The list of hard inputs. `dsa-indexer check` and the tests both run this one."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from dsa_indexer.gate.score import geometry, judging, large, layouts, options, values
from dsa_indexer.gate.score.draw import Draw
from dsa_indexer.gate.score.trials import Trial
from dsa_indexer.kernels.score.config import FP8, KEY_ITEM_BYTES


class Case(NamedTuple):
    build: Callable[[Draw], Iterator[Trial]]
    judge: judging.Judge = judging.launch_each
    dtypes: tuple[str, ...] = tuple(KEY_ITEM_BYTES)
    large: bool = False  # only two families run it
    sanitized_trials: int = 2  # how many of its trials memcheck and synccheck watch
    races: bool = False  # racecheck watches those too, and the first on every variant
    heads: int = 0  # the family's, which its configs have rounded up
    aliases: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        """Also the seed."""
        return self.build.__name__


CASES = (
    Case(values.normal_inputs),
    Case(values.head_counts),
    Case(values.relu),
    Case(values.nan_inputs),
    Case(values.infinite_keys, dtypes=("bfloat16", "float16")),
    Case(values.every_fp8_value, dtypes=(FP8,), sanitized_trials=1),
    Case(values.misleading_order, sanitized_trials=1),
    Case(values.hard_scores),
    Case(geometry.odd_widths, sanitized_trials=3),
    Case(geometry.draft_tokens),
    Case(geometry.no_work),
    Case(geometry.causal_edges),
    Case(geometry.two_requests_in_a_tile, sanitized_trials=3),
    Case(geometry.lone_row),
    Case(geometry.untrusted_lengths),
    Case(geometry.ring_laps, races=True),
    Case(geometry.many_waves, sanitized_trials=1),
    Case(geometry.batch_invariance),
    Case(layouts.cache_layout),
    Case(layouts.page_sizes),
    Case(layouts.stale_pages),
    Case(layouts.missing_pages),
    Case(layouts.degenerate_caches, sanitized_trials=3),
    Case(layouts.alignment),
    Case(layouts.query_strides),
    Case(layouts.index_strides),
    Case(layouts.weight_formats),
    Case(layouts.absent_factors, sanitized_trials=1),
    Case(large.stale_schedule, judging.replay_graphs, large=True, sanitized_trials=4),
    Case(large.creeping_memory, judging.watch_memory, large=True),
    Case(large.far_keys, large=True),
    Case(large.far_rows, large=True),
    Case(options.option_requests, sanitized_trials=6),
    Case(options.option_relative),
)
