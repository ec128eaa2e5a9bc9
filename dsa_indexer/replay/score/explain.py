"""Says what is unusual about queries, keys and their table. It computes no score, which may take a CPU hours."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from dsa_indexer.capture import pages
from dsa_indexer.ops.calls import ScoreCall, shape_of
from dsa_indexer.ops.operator import AnyCall
from dsa_indexer.ops.paging import table_rows
from dsa_indexer.ops.windows import bounds
from dsa_indexer.replay.findings import clamped, dtype_and_shape, most, no_table_row, options, placement, rows_with
from dsa_indexer.replay.verdict import Finding

_FAR_BYTES = 2**31  # from here on, an offset in a signed 32-bit integer wraps
_CHUNK_ITEMS = 2**22


def summarize(call: AnyCall) -> str:
    """Also for `index`."""
    keys, used = f"keys {dtype_and_shape(call.keys)}", ""
    if call.key_table is not None:
        used = f" ({len(pages.named_pages(call))} pages in use)"
    return ", ".join([f"queries {dtype_and_shape(call.queries)}", keys + used, placement(call.keys), *options(call)])


def explain(call: ScoreCall) -> list[Finding]:
    rows, cols = shape_of(call)
    if rows == 0:
        return []
    start, end = bounds(call, rows, cols, call.queries.device)
    named = pages.named_pages(call).long()
    bad_queries = _not_finite(call.queries).any(1)
    if call.weights is not None:
        bad_queries |= _not_finite(call.weights)
    bad_keys = _not_finite(pages.Selection(call.keys, named).on_host())
    if call.key_scales is not None:
        bad_keys |= ~call.key_scales[named].isfinite()
    is_far = named * call.keys.stride(0) * call.keys.itemsize >= _FAR_BYTES
    far_keys = is_far if call.key_table is None else is_far[:, None].expand_as(bad_keys)

    def count(marked: Tensor) -> Tensor:
        return _count_in_windows(call, named, marked, start, end)

    findings = [
        clamped(call, start, end),
        no_table_row("key_table", call, rows),
        rows_with("empty", start == end, "an empty window"),
        most("no_page", end - start - count(torch.ones_like(bad_keys)), "columns whose table entry names no page"),
        most("far_keys", count(far_keys), "keys that lie 2 GiB or more into the cache"),
        rows_with("bad_query", bad_queries, "NaN or an infinity in a query or weight"),
        most("bad_keys", count(bad_keys), "keys or scales that hold NaN or an infinity"),
    ]
    return [finding for finding in findings if finding]


def _not_finite(vectors: Tensor) -> Tensor:
    """For each vector. FP8 has to be widened for it."""
    step = max(_CHUNK_ITEMS // vectors.shape[1:].numel(), 1)
    return torch.cat([~chunk.float().isfinite().all(-1) for chunk in vectors.split(step)])


def _count_in_windows(call: ScoreCall, named: Tensor, marked: Tensor, start: Tensor, end: Tensor) -> Tensor:
    """How many keys of each row's window are `marked`, which has a flag for each key of the `named` pages."""
    edges = torch.stack([start, end])
    if call.key_table is None:
        before = pad(marked.cumsum(0), (1, 0))[torch.searchsorted(named, edges)]
    else:
        # A blank page follows the named ones. It stands for all other entries, and for those past the table's edges.
        within_page = pad(marked.cumsum(1, dtype=torch.int32), (1, 0, 0, 1))
        page = pad(pages.renumber(call.key_table, named, len(call.keys)), (0, 1, 0, 1), value=-1)
        page = page.where((page >= 0) & (page < len(named)), len(named))
        earlier_pages = pad(within_page[page, -1].cumsum(1, dtype=torch.int32), (1, 0))
        request, page_size = table_rows(call.key_table, call.requests, len(start)), call.keys.shape[1]
        entry = edges // page_size
        before = earlier_pages[request, entry] + within_page[page[request, entry], edges % page_size]
    return before[1] - before[0]
