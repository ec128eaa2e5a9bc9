"""The ratios to which each operator's report boils a suite down."""

import itertools
import statistics
from typing import Any, NamedTuple

from .results import Measurement, Results

Ratios = dict[str, float]  # by the name of the case


class Comparison(NamedTuple):
    """One ratio of times, over the cases that have it."""

    title: str
    ratios: Ratios
    higher_is_better: bool = False

    @property
    def mean(self) -> float:
        return statistics.geometric_mean(self.ratios.values())

    @property
    def worst(self) -> str:
        return self.worst_first[0]

    @property
    def worst_first(self) -> list[str]:
        return sorted(self.ratios, key=self.ratios.__getitem__, reverse=not self.higher_is_better)


def leads(rows: list[Measurement]) -> list[Comparison]:
    """Compare ours with the best peer, over all cases and in each group, and with cuDNN."""
    comparisons = []
    for group in (None, *dict.fromkeys(row.case.group for row in rows)):
        ratios = {row.case.name: row.lead for row in rows if row.lead and group in (None, row.case.group)}
        comparisons.append(Comparison(f"Best peer / ours, {group or 'all cases'}", ratios, higher_is_better=True))
    return [*comparisons, Comparison("cuDNN / ours", over_ours(rows, "cudnn"), higher_is_better=True)]


def growths(rows: list[Measurement], *sizes: str) -> list[Comparison]:
    """Compare each case with the next smaller one in a single size. A ratio above 1 is a cliff."""
    return [Comparison(f"Growth in time / growth in {size}", _steps(rows, size)) for size in sizes]


def over_ours(rows: list[Measurement], kernel: str) -> Ratios:
    """Divide a kernel's time by ours."""
    return {row.case.name: time / ours for row in rows if (time := row.time(kernel)) and (ours := row.time("ours"))}


def over_floor(results: Results, rows: list[Measurement]) -> Ratios:
    """Divide our time by the floor."""
    return {row.case.name: ours / results.floor(row) for row in rows if (ours := row.time("ours"))}


def over_plain(rows: list[Measurement], **plain: Any) -> Ratios:
    """Divide our time on each case by our time on its twin, in any group, which has the `plain` property instead."""
    times = {row.case._replace(group=""): row.time("ours") for row in rows}
    ratios = {}
    for row in rows:
        twin = row.case._replace(**plain)
        time = row.time("ours")
        twins_time = times.get(twin._replace(group=""))
        if twin != row.case and time and twins_time:
            ratios[row.case.name] = time / twins_time
    return ratios


def _steps(rows: list[Measurement], size: str) -> Ratios:
    series: dict[Any, list[tuple[int, float, str]]] = {}
    for row in rows:
        if time := row.time("ours"):
            others = tuple(value for field, value in row.case._asdict().items() if field != size)
            series.setdefault(others, []).append((getattr(row.case, size), time, row.case.name))
    return {
        name: (time / earlier) / (larger / smaller)
        for points in series.values()
        for (smaller, earlier, _), (larger, time, name) in itertools.pairwise(sorted(points))
    }
