"""Replay of `top_k`: says what is unusual about the scores, in the terms in which top-k kernels fail."""

from typing import NamedTuple

import torch
from torch import Tensor

from dsa_indexer.capture.recording import Recording
from dsa_indexer.ops.calls import TopKCall
from dsa_indexer.ops.top_k.reference import (
    column_chunks,
    order_keys,
    row_chunks,
    tie_keys,
    top_k_reference,
    top_k_windows,
)
from dsa_indexer.replay.findings import clamped, dtype_and_shape, most, no_table_row, options, placement, rows_with
from dsa_indexer.replay.verdict import Finding

_FP16_MAX = torch.finfo(torch.float16).max
REFERENCE_BYTES_PER_SLOT = 12  # an index, a value and a plain column


class Census(NamedTuple):
    """Counts within each row's window. The last two are 0 in a row that has no choice to make."""

    finite: Tensor
    nan: Tensor
    beyond_fp16: Tensor
    tied: Tensor  # scores equal to the cutoff, if not all of them can be chosen
    in_cutoff_bin: Tensor


def example() -> Recording:
    """Make the built-in example for `--kernel`: four requests of a decode step, in a buffer that is wider than they."""
    scores = torch.randn(4, 32768, generator=torch.Generator().manual_seed(0))
    lengths = torch.tensor([32768, 20000, 9000, 5000])
    return Recording.with_dense_outputs(TopKCall(scores, lengths, 2048, deterministic=False))


def working_bytes(call: TopKCall) -> int:
    """Return the size of the reference's answer. The rest of the check works in chunks."""
    return len(call.scores) * call.k * REFERENCE_BYTES_PER_SLOT


def summarize(call: TopKCall) -> str:
    """Describe the call in one line."""
    return ", ".join([dtype_and_shape(call.scores), f"k {call.k}", placement(call.scores), *options(call)])


def explain(call: TopKCall) -> list[Finding]:
    """List the traits of the call that have broken kernels."""
    if len(call.scores) == 0:
        return []
    start, end = top_k_windows(call)
    census = take_census(call)
    short = end - start < call.k
    findings = [
        clamped(call, start, end),
        no_table_row("page_table", call, len(start)),
        rows_with("short", short, "a window shorter than k"),
        rows_with("few_finite", ~short & (census.finite < call.k), "k columns but fewer than k finite scores"),
        most("nan", census.nan, "NaN"),
        most("beyond_fp16", census.beyond_fp16, "finite scores beyond fp16's range"),
        most("ties", census.tied, "ties at the cutoff"),
        most("cutoff_bin", census.in_cutoff_bin, "scores in the cutoff's bin (1 of 256, by fp16's top byte)"),
    ]
    return [finding for finding in findings if finding]


def coarse_bins(scores: Tensor) -> Tensor:
    """Bin the scores by the top byte of fp16, as the first radix pass of cuDNN and other public kernels does."""
    return order_keys(scores.half()) >> 8


def take_census(call: TopKCall) -> Census:
    """Count the unusual scores of each row, a few rows at a time."""
    return Census(*torch.cat([_count(part) for _, part in row_chunks(call)], 1))


def _count(call: TopKCall) -> Tensor:
    """Return the fields of a `Census`, stacked."""
    start, end = top_k_windows(call)
    best = top_k_reference(call).values
    assert best is not None
    cutoff = best.gather(1, order_keys(best).argmin(1, keepdim=True))
    counts = torch.zeros(6, len(best), dtype=torch.int64)
    for column, scores in column_chunks(call.scores):
        inside = (column >= start[:, None]) & (column < end[:, None])
        finite = scores.isfinite()
        keys = tie_keys(scores)
        traits = [
            finite,
            scores.isnan(),
            finite & (scores.float().abs() > _FP16_MAX),
            keys == tie_keys(cutoff),
            coarse_bins(scores) == coarse_bins(cutoff),
            keys >= tie_keys(cutoff),
        ]
        counts += (torch.stack(traits) & inside).sum(2, dtype=torch.int32)
    *plain, tied, in_cutoff_bin, not_below = counts
    return torch.stack([*plain, tied * (not_below > call.k), in_cutoff_bin * (end - start > call.k)])
