"""Draws one row's scores with its cutoff. Needs the `plot` extra."""

from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from torch import Tensor

from dsa_indexer.capture.private import private_file
from dsa_indexer.ops.calls import TopKCall
from dsa_indexer.ops.top_k.reference import order_keys, top_k_windows
from dsa_indexer.replay.top_k import coarse_bins

FORMATS = tuple(FigureCanvasBase.get_supported_filetypes())


def plot_row(call: TopKCall, row: int, path: Path, first_row: int = 0) -> Path:
    """Save a row's picture for its owner alone, as PNG unless `path` has a suffix, and return its file."""
    path = path if path.suffix else path.parent / f"{path.name}.png"
    with private_file(path) as partial:
        draw_row(call, row, first_row).savefig(partial, dpi=150)
    return path


def draw_row(call: TopKCall, row: int, first_row: int = 0) -> Figure:
    """Draw a row of `call`, which may hold only the rows from `first_row` on."""
    place = row - first_row
    start, end = (int(bound[place]) for bound in top_k_windows(call))
    scores = call.scores[place, start:end].float()
    columns = torch.arange(start, end)
    best = order_keys(scores).argsort(descending=True, stable=True)[: call.k]
    chosen = torch.zeros_like(scores, dtype=torch.bool).index_fill_(0, best, True)

    figure = Figure(figsize=(10, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.set(title=f"Row {row}: top {call.k} of columns [{start}, {end})", xlabel="column", ylabel="score")
    if (scores[scores.isfinite()].abs() > torch.finfo(torch.float16).max).any():
        axes.set_yscale("symlog")  # or the ordinary scores would be a flat line
    _scatter(axes, columns[~chosen], scores[~chosen], "not chosen", "0.65")
    _scatter(axes, columns[chosen], scores[chosen], "chosen", "tab:blue")
    if len(scores) > call.k:
        cutoff = scores[best[-1]]
        in_bin = int((coarse_bins(scores) == coarse_bins(cutoff)).sum())
        axes.axhline(float(cutoff), color="tab:red", label=f"cutoff {cutoff:.6g} ({in_bin} in its fp16 bin)")
    figure.legend(loc="outside lower center", ncols=3, markerscale=3)
    return figure


def _scatter(axes: Axes, columns: Tensor, scores: Tensor, name: str, color: str) -> None:
    """Draw scores as dots. The others are ticks on the frame: -inf at the bottom, +inf and NaN at the top."""
    finite = scores.isfinite()
    label = f"{name}: {len(scores)}"
    if not finite.all():
        label += f" ({int((~finite).sum())} not finite, on the frame)"
    axes.plot(columns[finite].numpy(), scores[finite].numpy(), ".", color=color, markersize=2, label=label)
    edge = (~scores[~finite].isneginf()).float()
    axes.plot(columns[~finite].numpy(), edge.numpy(), "|", color=color, transform=axes.get_xaxis_transform())
