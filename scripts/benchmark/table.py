"""The results as Markdown that also reads well in a terminal."""

from .results import Results, Row, Time
from .summary import summarize


def to_markdown(results: Results) -> str:
    parts = [
        f"{results.gpu}; {results.software}. {results.peers}",
        f"Microseconds per launch. The floor is one read of the live scores and one write of the indices at the "
        f"measured {results.bytes_per_us / 1e6:.2f} TB/s. A dash: no kernel for that case.",
        "`ours` and `paged` have `deterministic=False`, and `ordered` has `deterministic=True`.",
    ]
    for suite, rows in results.by_suite().items():
        parts += [f"### {suite}", _times(results, rows)]
        if measures := summarize(results, rows):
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
    if rows[0].suite == "scaling":
        columns["Scratch, MiB"] = [_cell(row.scratch_bytes / 2**20) for row in rows]
    return _table(list(columns), [list(line) for line in zip(*columns.values(), strict=True)])


def _cell(time: Time) -> str:
    return time if isinstance(time, str) else f"{time:.1f}"


def _table(header: list[str], lines: list[list[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(header, *lines, strict=True))
    rule = ["-" * first, *("-" * (width - 1) + ":" for width in widths)]
    padded = ([name.ljust(first), *map(str.rjust, cells, widths)] for name, *cells in (header, rule, *lines))
    return "\n".join(f"| {' | '.join(cells)} |" for cells in padded)
