"""Says what is unusual about a call of `index`: about its scoring, and about the choice among its scores."""

from torch.nn.functional import pad

from dsa_indexer.ops.calls import IndexCall, TopKCall, scoring_of, shape_of
from dsa_indexer.ops.index.reference import scored, take_rows
from dsa_indexer.ops.windows import bounds
from dsa_indexer.replay.findings import most, no_table_row, rows_with
from dsa_indexer.replay.score import explain as scoring
from dsa_indexer.replay.top_k.explain import take_census
from dsa_indexer.replay.verdict import Finding

_MAX_SCORED = 2**20  # a few seconds of a CPU
_MAX_HELD = 2**24


def summarize(call: IndexCall) -> str:
    return f"k {call.k}, {scoring.summarize(call)}"


def explain(call: IndexCall) -> list[Finding]:
    """Ties need the scores. In a large call they are counted in the last rows, which are a prefill's longest."""
    rows, cols = shape_of(scoring_of(call))
    if rows == 0:
        return []
    start, end = bounds(call, rows, cols, call.queries.device)
    width = max(int(end.max()), 1)
    first = max(rows - max(min(_MAX_SCORED // width, _MAX_HELD // max(cols, 1)), 1), 0)
    selection = scored(take_rows(call, slice(first, rows)))
    tied = take_census(selection._replace(scores=selection.scores[:, :width])).tied
    findings = [
        *scoring.explain(scoring_of(call)),
        no_table_row("page_table", call, rows),
        rows_with("short", end - start < call.k, "a window shorter than k"),
        most("ties", pad(tied, (first, 0)), "ties at the cutoff" + (f" (counted from row {first})" if first else "")),
    ]
    return [finding for finding in findings if finding]


def selection_from(call: IndexCall, row: int) -> tuple[TopKCall, int]:
    return scored(take_rows(call, slice(row, row + 1))), row
