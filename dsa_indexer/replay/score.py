"""Replay of `score`: says what is unusual about the queries, the keys and their table.

It computes no score, which may take a CPU hours.
"""

import functools
import struct

import torch
from torch import Tensor
from torch.nn.functional import pad

from dsa_indexer.capture import pages
from dsa_indexer.harness.guarded import POISON
from dsa_indexer.ops.calls import ScoreCall, count_key_sets, result_shape, shape_of
from dsa_indexer.ops.operator import AnyCall
from dsa_indexer.ops.paging import table_rows
from dsa_indexer.ops.score.api import SCORE, run_score_variant
from dsa_indexer.ops.score.reference import find_score_fault
from dsa_indexer.ops.score.widening import MXFP4_DTYPE
from dsa_indexer.ops.windows import bounds
from dsa_indexer.replay.findings import clamped, dtype_and_shape, most, no_table_row, options, placement, rows_with
from dsa_indexer.replay.verdict import Finding

_FAR_BYTES = 2**31  # from here on, an offset in a signed 32-bit integer wraps
_CHUNK_ITEMS = 2**22
_CHECKER_BYTES_PER_SCORE = 22  # its fp64 reference and tolerance, and the checker's and the guard's masks
_BYTES_PER_PAGE = 32  # to find the pages that the windows name, and count the keys in them

(_UNWRITTEN,) = struct.unpack("f", bytes([POISON] * 4))

# `score` with an `out`, of which it must leave all but the windows alone.
SCORE_INTO = SCORE._replace(
    run=lambda call, result, config: run_score_variant(call, result.scores, False, config),
    find_fault=functools.partial(find_score_fault, outside=_UNWRITTEN),
)


def working_bytes(call: ScoreCall) -> int:
    """Estimate the memory for the check, which holds whole matrices, and for listing the pages."""
    rows, cols = result_shape(call)
    return max(rows, 1) * cols * _CHECKER_BYTES_PER_SCORE + page_list_bytes(call)


def page_list_bytes(call: ScoreCall) -> int:
    """Estimate the memory for listing the pages in use. Each request may name the same row of the table again."""
    if call.key_table is None:
        return len(call.keys) * _BYTES_PER_PAGE
    table_height, width = call.key_table.shape
    return max(table_height, count_key_sets(call), 1) * (width + 1) * _BYTES_PER_PAGE


def summarize(call: AnyCall) -> str:
    """Describe a call of `score`, or the same arguments of `index`, in one line."""
    keys = f"keys {dtype_and_shape(call.keys)}"
    if call.key_table is not None:
        keys += f" ({len(pages.named_pages(call))} pages in use)"
    return ", ".join([f"queries {dtype_and_shape(call.queries)}", keys, placement(call.keys), *options(call)])


def explain(call: ScoreCall) -> list[Finding]:
    """List the traits of the call that have broken kernels."""
    rows, cols = shape_of(call)
    if rows == 0:
        return []
    start, end = bounds(call, rows, cols, call.queries.device)
    named = pages.named_pages(call).long()
    bad_queries = _not_finite(call.queries).any(1)
    if call.weights is not None:
        bad_queries |= _not_finite(call.weights)
    bad_keys = _bad_keys(call, named)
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
    if call.columns is not None:
        outside = (call.columns < start[:, None]) | (call.columns >= end[:, None])
        findings.append(most("outside", outside.sum(1), "given columns that lie outside the window"))
    return [finding for finding in findings if finding]


def _bad_keys(call: ScoreCall, named: Tensor) -> Tensor:
    """Mark the keys of the `named` pages that hold NaN or an infinity, or whose scale does."""
    if call.keys.dtype is MXFP4_DTYPE and call.key_scales is not None:  # every code is finite
        return _not_finite(pages.PageSelection(call.key_scales, named).on_host())
    is_bad = _not_finite(pages.PageSelection(call.keys, named).on_host())
    return is_bad if call.key_scales is None else is_bad | ~call.key_scales[named].isfinite()


def _not_finite(vectors: Tensor) -> Tensor:
    """Mark the vectors that hold NaN or an infinity. It works in chunks, since FP8 has to be widened for it."""
    step = max(_CHUNK_ITEMS // vectors.shape[1:].numel(), 1)
    return torch.cat([~chunk.float().isfinite().all(-1) for chunk in vectors.split(step)])


def _count_in_windows(call: ScoreCall, named: Tensor, marked: Tensor, start: Tensor, end: Tensor) -> Tensor:
    """Count the keys of each row's window that are `marked`, which has a flag for each key of the `named` pages."""
    edges = torch.stack([start, end])
    if call.key_table is None:
        before = pad(marked.cumsum(0), (1, 0))[torch.searchsorted(named, edges)]
    else:
        # A blank page follows the named ones. It stands for all other entries, and for those past the table's edges.
        within_page = pad(marked.cumsum(1, dtype=torch.int32), (1, 0, 0, 1))
        page = pad(pages.renumber(call.key_table, named, len(call.keys)), (0, 1, 0, 1), value=-1)
        page = page.where((page >= 0) & (page < len(named)), len(named))
        earlier_pages = pad(within_page[page, -1].cumsum(1, dtype=torch.int32), (1, 0))
        request = table_rows(call.key_table, call.requests, len(start))
        page_size = call.keys.shape[1]
        entry = edges // page_size
        before = earlier_pages[request, entry] + within_page[page[request, entry], edges % page_size]
    return before[1] - before[0]
