"""`index` in torch, and its checker: that of `top_k`, with no tolerance, on the scores that `score` gives there."""

from collections.abc import Iterator

import torch
from torch import Tensor

from dsa_indexer.kernels.score.config import ScoreConfig
from dsa_indexer.ops.calls import IndexCall, TopKCall, scoring_of, selection_of, shape_of
from dsa_indexer.ops.operator import Fault
from dsa_indexer.ops.results import AnyResult, TopKOutputs, new_result, rows_of
from dsa_indexer.ops.score.launch import launch_score
from dsa_indexer.ops.score.reference import write_scores
from dsa_indexer.ops.top_k.reference import fill_reference, find_top_k_fault
from dsa_indexer.ops.windows import bounds, with_bounds

_PART_SCORES = 2**26


def index_reference(call: IndexCall) -> TopKOutputs:
    """Compute the one answer that `deterministic=True` allows, with all its outputs."""
    result = new_result(call.queries, len(call.queries), call.k)
    for rows, selection in selections(call):
        fill_reference(selection, rows_of(result, rows))
    return result


def fill_rows(call: IndexCall, result: AnyResult, rows: slice, scratch: Tensor) -> None:
    """Fill some rows of `result` for CPU tensors, with their scores in the first rows of `scratch`."""
    part = call if rows.stop - rows.start == len(call.queries) else take_rows(call, rows)
    scores = write_scores(scoring_of(part), scratch[: len(part.queries)])
    fill_reference(selection_of(part, scores), rows_of(result, rows))


def find_index_fault(call: IndexCall, result: AnyResult, expected: AnyResult | None = None) -> Fault | None:
    """Return the first wrong row of `result`, or None. `expected` is `index_reference(call)`, if already at hand."""
    for rows, selection in selections(call):
        if fault := find_top_k_fault(selection, rows_of(result, rows), expected and rows_of(expected, rows)):
            return fault._replace(row=rows.start + fault.row)
    return None


def selections(call: IndexCall) -> Iterator[tuple[slice, TopKCall]]:
    """Score `call` a bounded number of rows at a time, and yield those rows with the `top_k` call on their scores."""
    rows, cols = shape_of(scoring_of(call))
    tables = (table.shape[1] for table in (call.key_table, call.page_table) if table is not None)
    step = max(1, _PART_SCORES // max(1, cols, *tables))
    for first in range(0, max(rows, 1), step):
        part = slice(first, min(first + step, rows))
        yield part, scored(call if rows <= step else take_rows(call, part))


def scored(call: IndexCall, config: ScoreConfig | None = None) -> TopKCall:
    """Score all of `call` by `config` or the planned variant, and return the `top_k` call on those scores."""
    scoring = scoring_of(call)
    scores = call.queries.new_full(shape_of(scoring), -torch.inf, dtype=torch.float32)
    if scores.is_cuda:
        launch_score(scoring, scores, config=config)
    else:
        write_scores(scoring, scores)
    return selection_of(call, scores)


def take_rows(call: IndexCall, part: slice) -> IndexCall:
    """Return some rows as a call of their own, in which each has its own window and tables."""
    (rows, cols), device = shape_of(scoring_of(call)), call.queries.device
    start, end = bounds(call, rows, cols, device)
    row = torch.arange(part.start, part.stop, device=device)
    tables = ("key_table", "page_table") if call.requests is None else ("requests",)
    by_row = {name: getattr(call, name) for name in ("weights", "offsets", *tables)}
    taken = {name: tensor[row // (rows // len(tensor))] for name, tensor in by_row.items() if tensor is not None}
    return with_bounds(call, start[part], end[part])._replace(queries=call.queries[part], **taken)
