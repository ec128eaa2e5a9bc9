"""What the tables say about the suites of `score`."""

from ..results import Measurement, Results
from ..summary import Comparison, growths, leads, over_floor, over_ours
from ..tasks import LIKES


def score_legend(results: Results) -> str:
    return (
        "Microseconds per call of `score`, or in `score-error` the largest error against fp64 as a share of a "
        "row's largest score. A case is requests x rows of each x keys, then heads. The floor is the arithmetic at "
        f"cuBLAS's rate ({results.rates}), or one read of the keys and one write of the scores at {results.bandwidth}, "
        "whichever is longer. `ours` has `out=`, and `allocating` has not. A dash: no kernel for that case."
    )


def summarize_score(results: Results, rows: list[Measurement]) -> list[Comparison]:
    comparisons = leads(rows) + [Comparison(f"{kernel} / ours", over_ours(rows, kernel)) for kernel in LIKES]
    for group in dict.fromkeys(row.case.group for row in rows):
        own = [row for row in rows if row.case.group == group]
        comparisons.append(Comparison(f"Ours / the floor, {group}", over_floor(results, own)))
    if rows[0].suite in ("score-shapes", "score-scaling"):
        comparisons += growths(rows, "requests", "tokens", "cols")
    return comparisons
