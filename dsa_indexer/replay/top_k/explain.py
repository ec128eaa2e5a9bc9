"""Says what is unusual about an input, in the terms in which top-k kernels fail."""

from typing import NamedTuple

import torch
from torch import Tensor

from dsa_indexer.capture.layout import ALIGNMENT, Layout
from dsa_indexer.ops.top_k import reference
from dsa_indexer.ops.top_k.call import Call
from dsa_indexer.ops.top_k.verify import tie_keys
from dsa_indexer.ops.windows import stated_ends
from dsa_indexer.replay.verdict import Finding

_FP16_MAX = torch.finfo(torch.float16).max


class Census(NamedTuple):
    """Counts within each row's window. The last two are 0 in a row that has no choice to make."""

    finite: Tensor
    nan: Tensor
    beyond_fp16: Tensor
    tied: Tensor  # scores equal to the cutoff, if not all of them can be chosen
    in_cutoff_bin: Tensor


def summarize(call: Call) -> str:
    scores, layout = call.scores, Layout.of(call.scores)
    parts = [f"{str(scores.dtype).removeprefix('torch.')} {layout.shape[0]} x {layout.shape[1]}", f"k {call.k}"]
    parts += [f"strides {layout.strides}", f"address {layout.alignment} mod {ALIGNMENT}"]
    for name, default in Call._field_defaults.items():
        if isinstance(value := getattr(call, name), Tensor):
            parts.append(f"with {name}")
        elif value != default:
            parts.append(f"{name} {value}")
    return ", ".join(parts)


def explain(call: Call) -> list[Finding]:
    if len(call.scores) == 0:
        return []
    start, end = reference.windows(call)
    census = _take_census(call)
    short = end - start < call.k
    findings = [
        _rows_with("clamped", _is_clamped(call, start, end), "a length or start out of range, which is clamped"),
        _rows_with("short", short, "a window shorter than k"),
        _rows_with("few_finite", ~short & (census.finite < call.k), "k columns but fewer than k finite scores"),
        _most("nan", census.nan, "NaN"),
        _most("beyond_fp16", census.beyond_fp16, "finite scores beyond fp16's range"),
        _most("ties", census.tied, "ties at the cutoff"),
        _most("cutoff_bin", census.in_cutoff_bin, "scores in the cutoff's bin (1 of 256, by fp16's top byte)"),
    ]
    return [finding for finding in findings if finding]


def coarse_bins(scores: Tensor) -> Tensor:
    """The first radix pass of the usual public kernels, such as cuDNN's for fp32: 256 bins, by the top byte of fp16."""
    return reference.order_keys(scores.half()) >> 8


def _take_census(call: Call) -> Census:
    return Census(*torch.cat([_count(part) for _, part in reference.row_chunks(call)], 1))


def _count(call: Call) -> Tensor:
    """Census's fields, stacked."""
    start, end = reference.windows(call)
    best = reference.top_k(call).values
    assert best is not None
    cutoff = best.gather(1, reference.order_keys(best).argmin(1, keepdim=True))
    counts = torch.zeros(6, len(best), dtype=torch.int64)
    for column, scores in reference.column_chunks(call.scores):
        inside, finite, keys = (column >= start[:, None]) & (column < end[:, None]), scores.isfinite(), tie_keys(scores)
        traits = [finite, scores.isnan(), finite & (scores.float().abs() > _FP16_MAX)]
        traits += [keys == tie_keys(cutoff), coarse_bins(scores) == coarse_bins(cutoff), keys >= tie_keys(cutoff)]
        counts += (torch.stack(traits) & inside).sum(2, dtype=torch.int32)
    *plain, tied, in_cutoff_bin, not_below = counts
    return torch.stack([*plain, tied * (not_below > call.k), in_cutoff_bin * (end - start > call.k)])


def _is_clamped(call: Call, start: Tensor, end: Tensor) -> Tensor:
    clamped = torch.zeros_like(start, dtype=torch.bool) if call.starts is None else call.starts != start
    return clamped if call.seq_lens is None else clamped | (stated_ends(call) != end)


def _rows_with(kind: str, mask: Tensor, what: str) -> Finding | None:
    rows, first = int(mask.sum()), int(mask.int().argmax())
    return Finding(kind, rows, first, f"{rows} row(s) with {what}, from row {first}") if rows else None


def _most(kind: str, counts: Tensor, what: str) -> Finding | None:
    rows, worst = int(counts.count_nonzero()), int(counts.argmax())
    text = f"{rows} row(s) with {what}: up to {int(counts[worst])}, in row {worst}"
    return Finding(kind, rows, worst, text) if rows else None
