"""Boils a suite down to a few ratios."""

import itertools
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

from . import search
from .indexing import suites as indexing
from .results import Results, Row
from .scoring import suites as scoring

_LARGE_BYTES = 120e6  # well beyond L2

Ratios = dict[str, float]  # by case


class Measure(NamedTuple):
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


def summarize(results: Results, rows: list[Row]) -> list[Measure]:
    """Those measures for which the suite's rows have figures."""
    suite = rows[0].suite
    of_operator = _of_index if suite in indexing.SUITES else _of_score if suite in scoring.SUITES else _of_top_k
    return [measure for measure in of_operator(results, rows) if measure.ratios]


def _of_index(results: Results, rows: list[Row]) -> list[Measure]:
    measures = [
        *_leads(rows),
        Measure("Two calls / ours", _over_ours(rows, "two_calls"), higher_is_better=True),
        Measure("Fused / ours", _over_ours(rows, "fused")),
        Measure("Ordered / ours", _over_ours(rows, "ordered")),
        Measure("Other scores / bell-shaped ones", _over_plain(rows, keys="bell")),
    ]
    return measures + (_growths(rows, "requests", "tokens", "cols") if rows[0].suite == "index-scaling" else [])


def _of_score(results: Results, rows: list[Row]) -> list[Measure]:
    if scoring.SUITES[rows[0].suite].clock != "graph":
        return []
    measures = [*_leads(rows), *(Measure(f"{name} / ours", _over_ours(rows, name)) for name in scoring.LIKES)]
    for group in dict.fromkeys(row.case.group for row in rows):
        own = [row for row in rows if row.case.group == group]
        measures.append(Measure(f"Ours / the floor, {group}", _over_floor(results, own)))
    if rows[0].suite in ("score-shapes", "score-scaling"):
        measures += _growths(rows, "requests", "tokens", "cols")
    return measures


def _of_top_k(results: Results, rows: list[Row]) -> list[Measure]:
    of_scores = [
        Measure("Other scores / bell-shaped ones", _over_plain(rows, scores="bell")),
        Measure("torch.topk / ours", _over_ours(rows, "torch"), higher_is_better=True),
    ]
    if rows[0].suite in (search.NAME, "corners"):
        return of_scores
    large = [row for row in rows if row.moved_bytes > _LARGE_BYTES]
    measures = [
        *_leads(rows),
        Measure("Ours / the floor, in cases that move over 120 MB", _over_floor(results, large)),
        Measure("Ordered / ours", _over_ours(rows, "ordered")),
        Measure("Paged / ours", _over_ours(rows, "paged")),
        *of_scores,
        Measure("Odd offsets and strides / aligned rows", _over_plain(rows, layout="aligned")),
    ]
    if rows[0].suite in ("shapes", "scaling"):
        measures += _growths(rows, "rows", "cols", "k")
    return measures


def _over_floor(results: Results, rows: list[Row]) -> Ratios:
    return {row.case.name: ours / results.floor(row) for row in rows if (ours := row.time("ours"))}


def _growths(rows: list[Row], *sizes: str) -> list[Measure]:
    return [Measure(f"Growth in time / growth in {size}", _steps(rows, size)) for size in sizes]


def _leads(rows: list[Row]) -> Iterator[Measure]:
    groups = dict.fromkeys(row.case.group for row in rows)
    for group in (None, *groups):
        leads = {row.case.name: row.lead for row in rows if row.lead and group in (None, row.case.group)}
        yield Measure(f"Best peer / ours, {group or 'all cases'}", leads, higher_is_better=True)
    over_cudnn = _over_ours(rows, "cudnn")
    yield Measure("cuDNN / ours", over_cudnn, higher_is_better=True)


def _over_ours(rows: list[Row], kernel: str) -> Ratios:
    return {row.case.name: time / ours for row in rows if (time := row.time(kernel)) and (ours := row.time("ours"))}


def _over_plain(rows: list[Row], **plain: Any) -> Ratios:
    """Our time on each case over our time on its twin, which has the `plain` property instead."""
    times = {row.case._replace(group=""): row.time("ours") for row in rows}
    ratios = {}
    for row in rows:
        twin = row.case._replace(**plain)
        if twin != row.case and (time := row.time("ours")) and (base := times.get(twin._replace(group=""))):
            ratios[row.case.name] = time / base
    return ratios


def _steps(rows: list[Row], size: str) -> Ratios:
    """From each case to the next larger one in that size alone. A ratio above 1 is a cliff."""
    series: dict[Any, list[tuple[int, float, str]]] = {}
    for row in rows:
        if time := row.time("ours"):
            others = tuple(value for field, value in row.case._asdict().items() if field != size)
            series.setdefault(others, []).append((getattr(row.case, size), time, row.case.name))
    return {
        name: time / earlier / (larger / smaller)
        for points in series.values()
        for (smaller, earlier, _), (larger, time, name) in itertools.pairwise(sorted(points))
    }
