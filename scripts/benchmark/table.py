"""The results as Markdown that also reads well in a terminal."""

import shlex

from .operators import SUITES, benchmark_of
from .results import Figure, Measurement, Results
from .summary import Comparison
from .tasks import GPU_CLOCKS, SEARCH, SEARCHES, Clock

_SHOWN = 10  # of the search's cases, by each comparison
_HOST_LEGEND = (
    "The host's microseconds for one eager call, without the wait for the GPU. `ours` has `out=`, and `allocating` has "
    "not. In a `changing` case every call has a shape that is new to the process, up to the one named."
)


def to_markdown(results: Results) -> str:
    """Write the machine, a legend for each operator or clock that was used, and each suite's tables."""
    suites = results.by_suite()
    legends = [_HOST_LEGEND if _clock_of(suite) == "host" else benchmark_of(suite).legend(results) for suite in suites]
    parts = [f"{results.gpu}; {results.software}. {results.peers}", *dict.fromkeys(legends)]
    for suite, rows in suites.items():
        comparisons = summarize(results, rows)
        parts.append(f"### {suite}")
        if suite in SEARCHES:
            parts += _findings(rows, comparisons)
        elif _clock_of(suite) in GPU_CLOCKS:
            parts.append(_times(results, rows))
        else:
            parts.append(_figures(rows, ".1e" if _clock_of(suite) == "error" else ".1f"))
        if comparisons:
            lines = [
                [each.title, f"{each.mean:.2f}", f"{each.ratios[each.worst]:.2f}", each.worst] for each in comparisons
            ]
            parts.append(_table(["Measure", "Geometric mean", "Worst", "Worst case"], lines))
    return "\n\n".join(parts) + "\n"


def summarize(results: Results, rows: list[Measurement]) -> list[Comparison]:
    """Return those comparisons of the GPU's times for which one suite's rows have figures."""
    suite = rows[0].suite
    if _clock_of(suite) not in GPU_CLOCKS:
        return []
    return [each for each in benchmark_of(suite).summarize(results, rows) if each.ratios]


def _clock_of(suite: str) -> Clock:
    return SUITES[suite].clock if suite in SUITES else "graph"


def _times(results: Results, rows: list[Measurement]) -> str:
    """Tabulate the GPU's times beside their floors."""
    columns = {"Case": [row.case.name for row in rows], "Floor": [_cell(results.floor(row)) for row in rows]}
    if not any(row.moved_bytes for row in rows):  # a server's layer does more than we can count
        del columns["Floor"]
    columns |= {kernel: [_cell(row.times[kernel]) for row in rows] for kernel in rows[0].times}
    if any(row.lead for row in rows):
        columns["Best peer / ours"] = [f"{row.lead:.2f}" if row.lead else "" for row in rows]
    if rows[0].suite == "long":
        columns["Ours / the floor"] = [
            f"{time / results.floor(row):.2f}" if (time := row.time("ours")) else "" for row in rows
        ]
    if rows[0].suite in ("scaling", "index-scaling", "index-eager", "backward", "backward-scaling"):
        columns["Scratch, MiB"] = [_cell(row.scratch_bytes / 2**20) for row in rows]
    return _table(list(columns), [list(line) for line in zip(*columns.values(), strict=True)])


def _figures(rows: list[Measurement], style: str) -> str:
    """Tabulate figures that have no floor."""
    lines = [[row.case.name, *(_cell(figure, style) for figure in row.times.values())] for row in rows]
    return _table(["Case", *rows[0].times], lines)


def _findings(rows: list[Measurement], comparisons: list[Comparison]) -> list[str]:
    """Tabulate the search's worst cases by each comparison, and give the commands that repeat the very worst."""
    times = {row.case.name: [_cell(time) for time in row.times.values()] for row in rows}
    names = dict.fromkeys(name for each in comparisons for name in each.worst_first[:_SHOWN])
    lines = [[name, *times[name], *(_cell(each.ratios.get(name, ""), ".2f") for each in comparisons)] for name in names]
    worst = dict.fromkeys(each.worst for each in comparisons)
    return [
        f"The worst of {len(rows)} cases. `--json` saves them all.",
        _table(["Case", *rows[0].times, *(each.title for each in comparisons)], lines),
        *(f"    python -m scripts.benchmark {_repeating(rows[0].suite, name)}" for name in worst),
    ]


def _repeating(suite: str, name: str) -> str:
    """Give the flags that repeat a case of a search."""
    if suite == SEARCH:
        return f"--repeat {shlex.quote(name)}"
    return f"--suite {suite} --cases {shlex.quote(name + '$')}  # and the same --seed"


def _cell(figure: Figure, style: str = ".1f") -> str:
    return figure if isinstance(figure, str) else format(figure, style)


def _table(header: list[str], lines: list[list[str]]) -> str:
    """Lay out a Markdown table, with the first column flush left and the others flush right."""
    first, *widths = (max(map(len, column)) for column in zip(header, *lines, strict=True))
    rule = ["-" * first, *("-" * (width - 1) + ":" for width in widths)]
    padded = ([name.ljust(first), *map(str.rjust, cells, widths)] for name, *cells in (header, rule, *lines))
    return "\n".join(f"| {' | '.join(cells)} |" for cells in padded)
