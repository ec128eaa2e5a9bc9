"""The results as Markdown that also reads well in a terminal."""

import shlex

from . import search
from .indexing import suites as indexing
from .results import Results, Row, Time
from .scoring import suites as scoring
from .summary import Measure, summarize

_SHOWN = 10  # of the search's cases, by each measure


def to_markdown(results: Results) -> str:
    parts, suites = [f"{results.gpu}; {results.software}. {results.peers}"], results.by_suite()
    bandwidth = f"{results.bytes_per_us / 1e6:.2f} TB/s"
    rates = ", ".join(f"{rate / 1e6:.0f} TFLOP/s in {name}" for name, rate in (results.flops_per_us or {}).items())
    of_keys = scoring.SUITES | indexing.SUITES
    if suites.keys() - of_keys.keys():
        parts += [
            "Microseconds per launch. The floor is one read of the live scores and one write of the indices at the "
            f"measured {bandwidth}. A dash: no kernel for that case.",
            "`ours` and `paged` have `deterministic=False`, and `ordered` has `deterministic=True`.",
        ]
    if suites.keys() & scoring.SUITES.keys():
        parts.append(
            "Microseconds per call of `score`, or in `score-error` the largest error against fp64 as a share of a "
            "row's largest score. A case is requests x rows of each x keys, then heads. The floor is the arithmetic at "
            f"cuBLAS's rate ({rates}), or one read of the keys and one write of the scores at {bandwidth}, whichever "
            "is longer. `ours` has `out=`, and `allocating` has not. A dash: no kernel for that case."
        )
    if suites.keys() & indexing.SUITES.keys():
        parts.append(
            "Microseconds per call of `index`. A case is requests x rows of each x keys, then heads. The floor is the "
            f"arithmetic at cuBLAS's rate ({rates}), or one read of the keys at {bandwidth}, whichever is longer. "
            "`ours` has `deterministic=False`, and `ordered` True. `two_calls` is `score` and then `top_k`. `today` is "
            "DeepGEMM's scoring, or cuDNN's for training, and then the fastest peer's top-k."
        )
    for suite, rows in suites.items():
        clock = of_keys[suite].clock if suite in of_keys else "graph"
        measures = summarize(results, rows)
        parts.append(f"### {suite}")
        if suite == search.NAME:
            parts += _findings(rows, measures)
        else:
            parts.append(_times(results, rows) if clock == "graph" else _plain(rows, clock))
        if measures:
            lines = [
                [each.title, f"{each.mean:.2f}", f"{each.ratios[each.worst]:.2f}", each.worst] for each in measures
            ]
            parts.append(_table(["Measure", "Geometric mean", "Worst", "Worst case"], lines))
    return "\n\n".join(parts) + "\n"


def _times(results: Results, rows: list[Row]) -> str:
    columns = {"Case": [row.case.name for row in rows], "Floor": [_cell(results.floor(row)) for row in rows]}
    columns |= {kernel: [_cell(row.times[kernel]) for row in rows] for kernel in rows[0].times}
    if any(row.lead for row in rows):
        columns["Best peer / ours"] = [f"{row.lead:.2f}" if row.lead else "" for row in rows]
    if rows[0].suite == "long":
        ours = [row.time("ours") for row in rows]
        columns["Ours / the floor"] = [
            f"{time / results.floor(row):.2f}" if time else "" for time, row in zip(ours, rows, strict=True)
        ]
    if rows[0].suite in ("scaling", "index-scaling"):
        columns["Scratch, MiB"] = [_cell(row.scratch_bytes / 2**20) for row in rows]
    return _table(list(columns), [list(line) for line in zip(*columns.values(), strict=True)])


def _findings(rows: list[Row], measures: list[Measure]) -> list[str]:
    """The worst cases by each measure, and the commands that repeat the very worst."""
    times = {row.case.name: [_cell(time) for time in row.times.values()] for row in rows}
    names = dict.fromkeys(name for each in measures for name in each.worst_first[:_SHOWN])
    lines = [[name, *times[name], *(_cell(each.ratios.get(name, ""), ".2f") for each in measures)] for name in names]
    worst = dict.fromkeys(each.worst for each in measures)
    return [
        f"The worst of {len(rows)} cases. `--json` saves them all.",
        _table(["Case", *rows[0].times, *(each.title for each in measures)], lines),
        *(f"    python -m scripts.benchmark --repeat {shlex.quote(name)}" for name in worst),
    ]


def _plain(rows: list[Row], clock: str) -> str:
    """Figures that have no floor."""
    style = ".1e" if clock == "error" else ".1f"
    lines = [[row.case.name, *(_cell(figure, style) for figure in row.times.values())] for row in rows]
    return _table(["Case", *rows[0].times], lines)


def _cell(time: Time, style: str = ".1f") -> str:
    return time if isinstance(time, str) else format(time, style)


def _table(header: list[str], lines: list[list[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(header, *lines, strict=True))
    rule = ["-" * first, *("-" * (width - 1) + ":" for width in widths)]
    padded = ([name.ljust(first), *map(str.rjust, cells, widths)] for name, *cells in (header, rule, *lines))
    return "\n".join(f"| {' | '.join(cells)} |" for cells in padded)
