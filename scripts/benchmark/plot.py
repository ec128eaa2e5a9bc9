"""One line per case, with each kernel's time as a multiple of ours."""

import itertools
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from .results import Results

_NAMES = {
    "ordered": "ours, deterministic",
    "paged": "ours, paged",
    "two_calls": "ours, score then top_k",
    "today": "best peers, scoring then top-k",
    "cudnn": "cuDNN",
    "deepgemm": "DeepGEMM",
    "gvr2": "GVR V2",
    "sglang": "SGLang",
    "deepselect": "DeepSelect",
    "deepselect16": "DeepSelect, bf16",
    "torch": "torch.topk",
}


def plot(results: Results, path: Path) -> None:
    """Draw the first suite into an image file."""
    rows = next(iter(results.by_suite().values()))
    timed = [(row, ours) for row in rows if (ours := row.time("ours"))]
    if not timed:
        raise ValueError("--plot needs times of the kernel 'ours'")
    figure = Figure(figsize=(10, 1.6 + 0.24 * len(timed)), layout="constrained")
    axes = figure.subplots()
    axes.axvline(1, color="black", label="ours" if getattr(rows[0].case, "k", None) is None else "ours, free order")
    kernels = [kernel for kernel in rows[0].times if kernel != "ours"]
    for kernel, marker in zip(kernels, itertools.cycle("|osD^vx")):
        points = [(time / ours, line) for line, (row, ours) in enumerate(timed) if (time := row.time(kernel))]
        axes.scatter(
            [x for x, _ in points], [y for _, y in points], 30, marker=marker, label=_NAMES.get(kernel, kernel)
        )
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda ratio, _: f"{ratio:g}x"))
    axes.set_yticks(range(len(timed)), [f"{row.case.name}: {ours:.1f} µs" for row, ours in timed], fontsize=8)
    axes.set(ylim=(len(timed), -1), xlabel="Time over dsa_indexer's: further right is slower", title=results.gpu)
    axes.set_axisbelow(True)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=7, fontsize=8, frameon=False)
    figure.savefig(path, dpi=120)
