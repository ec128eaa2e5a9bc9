"""What the tables say about the suites of `top_k`."""

from ..results import Measurement, Results
from ..summary import Comparison, growths, leads, over_floor, over_ours, over_plain
from ..tasks import SEARCH

_LARGE_BYTES = 120e6  # well beyond L2


def top_k_legend(results: Results) -> str:
    return (
        "Microseconds per launch. The floor is one read of the live scores and one write of the indices at the "
        f"measured {results.bandwidth}. A dash: no kernel for that case. "
        "`ours` and `paged` have `deterministic=False`, and `ordered` has `deterministic=True`."
    )


def summarize_top_k(results: Results, rows: list[Measurement]) -> list[Comparison]:
    suite = rows[0].suite
    of_scores = [
        Comparison("Other scores / bell-shaped ones", over_plain(rows, scores="bell")),
        Comparison("torch.topk / ours", over_ours(rows, "torch"), higher_is_better=True),
    ]
    if suite in (SEARCH, "corners"):
        return of_scores
    large = [row for row in rows if row.moved_bytes > _LARGE_BYTES]
    comparisons = [
        *leads(rows),
        Comparison("Ours / the floor, in cases that move over 120 MB", over_floor(results, large)),
        Comparison("Ordered / ours", over_ours(rows, "ordered")),
        Comparison("Paged / ours", over_ours(rows, "paged")),
        *of_scores,
        Comparison("Odd offsets and strides / aligned rows", over_plain(rows, layout="aligned")),
    ]
    if suite in ("shapes", "scaling"):
        comparisons += growths(rows, "rows", "cols", "k")
    return comparisons
