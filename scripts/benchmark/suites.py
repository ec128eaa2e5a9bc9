"""What is measured."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from dsa_indexer.gate.cases.top_k.patterns import PATTERNS

K = 1024
PEERS = "peers"  # stands for every peer at hand in a suite's list of kernels
RENAMED_GROUPS = {"seed": "small"}  # old names still select cases, and name them in saved runs


class Case(NamedTuple):
    group: str
    rows: int
    cols: int
    k: int
    lengths: str = "full"
    scores: str = "bell"
    dtype: str = "float32"
    layout: str = "aligned"

    @property
    def name(self) -> str:
        layout = "" if self.layout == "aligned" else f" {self.layout}"
        return f"{self.group} {self.rows}x{self.cols} k{self.k} {self.lengths} {self.scores}{layout}"

    def matches(self, pattern: str) -> bool:
        groups = [self.group, *(old for old, new in RENAMED_GROUPS.items() if new == self.group)]
        return any(re.search(pattern, self._replace(group=group).name) for group in groups)


class Suite(NamedTuple):
    cases: list[Any]  # of one operator
    kernels: tuple[str, ...] = ("ours",)
    clock: str = "graph"  # or "brief" or "host", or for `score` "error", which is no time at all


class Task(NamedTuple):
    """One case of a suite, as a worker gets it."""

    suite: str
    case: Any
    kernels: list[str]
    clock: str
    device: str
    peers_file: Path | None = None


_MAIN = [
    # Prefills of odd sizes, so small that fixed costs decide.
    Case("small", 633, 768, 512, "causal"),
    Case("small", 862, 4310, 2048, "causal"),
    *(Case("decode", rows, cols, 2048) for rows in (1, 16, 64, 256) for cols in (8 * K, 128 * K)),
    Case("decode", 64, 32 * K, 2048),
    Case("decode", 1, 1024 * K, 2048),
    Case("decode", 64, 160 * K, 2048, "mixed"),
    Case("decode", 64, 160 * K, 2048, "short"),
    Case("decode", 32, 64 * K, 512),
    Case("decode", 128, 256 * K, 1024),
    Case("prefill", 8 * K, 8 * K, 2048, "causal"),
    Case("prefill", 4 * K, 32 * K, 2048, "causal"),
    Case("prefill", K, 128 * K, 2048, "causal"),
    Case("prefill", 4 * K, 32 * K, 512, "causal"),
    Case("bf16", 8, 256 * K, 512, dtype="bfloat16"),
    Case("bf16", 64, 128 * K, 2048, dtype="bfloat16"),
    Case("bf16", 4 * K, 16 * K, 512, "causal", dtype="bfloat16"),
    Case("bf16", K, 128 * K, 512, "causal", dtype="bfloat16"),
    *(
        Case("hard", rows, 128 * K, 2048, scores=kind)
        for rows in (16, 256)
        for kind in ("crowded", "plateau", "recency")
    ),
]

_GRID = [
    Case("grid", rows, cols, 512 if cols == K else 2048)
    for cols in (K, 4 * K, 16 * K, 64 * K, 256 * K, K * K)
    for rows in (1, 4, 16, 32, 64, 96, 160, 256, 512, K, 4 * K, 16 * K)
    if rows * cols <= 2**28
]
_KS = [Case("k", rows, cols, 2**power) for rows, cols in ((32, 128 * K), (2 * K, 16 * K)) for power in range(7, 13)]

# One shape for each way that the kernel feeds its selector.
_REGIMES = [
    Case("decode", 64, 8 * K, 2048),
    Case("decode", 16, 128 * K, 2048),
    Case("decode", 256, 128 * K, 2048),
    Case("prefill", 4 * K, 8 * K, 2048, "causal"),
    Case("bf16", K, 64 * K, 512, "causal", dtype="bfloat16"),
]
# The worst that we know: rows that only just fit in shared memory, and rows that write half as much as they read.
_BRIMFUL = Case("brimful", 4 * K, 8 * K, 2048)
_OUTPUT_BOUND = Case("prefill", 8 * K, 8 * K, 2048, "causal")

# Batches and scores that servers produce, and that a plan by shape or a sample does not foresee.
_UNEVEN = [
    Case("uneven", 128, K * K, 2048, "one-long"),
    Case("uneven", 256, 160 * K, 2048, "mixed"),
    Case("uneven", 128, 160 * K, 2048, "near-k"),
    Case("uneven", 160, K, 512),
    Case("uneven", 100, 128 * K, 2048, scores="block-mask"),
    Case("uneven", 100, 256 * K, 2048, scores="block-mask", dtype="bfloat16"),
]
# Scores that mislead the sample, on shapes where that costs more than on those of `_REGIMES`.
_CORNERS = [
    Case("bf16", 100, 256 * K, 2048, scores="block-mask", dtype="bfloat16"),
    Case("bf16", 1, 16 * K * K, 2048, scores="block-mask", dtype="bfloat16"),
    Case("fp32", 1, 16 * K * K, 2048, scores="block-mask"),
    Case("bf16", K, 128 * K, 1, scores="ramp", dtype="bfloat16"),
]
_LONG = [
    Case(group, rows, millions * K * K, 2048, dtype=dtype)
    for group, dtype, batches in (("fp32", "float32", (64, 128, 256)), ("bf16", "bfloat16", (128,)))
    for rows in batches
    for millions in (1, 2, 4, 8, 16)
    if rows * millions <= 2 * K  # 8 GiB of fp32
]

_FULL_GPU = [Case("scaling", 2 * K, 8 * K, 2048), Case("scaling", K, 64 * K, 2048)]

SUITES = {
    "main": Suite(_MAIN, ("ours", "ordered", PEERS, "torch")),
    "shapes": Suite(_GRID + _KS, ("ours", PEERS)),
    "layouts": Suite(
        [case._replace(layout=each) for case in (*_REGIMES, _BRIMFUL) for each in ("aligned", "offset", "stride")]
    ),
    "scaling": Suite(
        [
            case._replace(rows=case.rows * taller, cols=case.cols * wider)
            for case in _FULL_GPU
            for taller, wider in ((1, 1), (10, 1), (1, 10))
        ]
    ),
    "paging": Suite([*_REGIMES, _OUTPUT_BOUND], ("ours", "paged")),
    "hostile": Suite([case._replace(scores=kind) for case in _REGIMES for kind in PATTERNS]),
    "uneven": Suite(_UNEVEN, ("ours", PEERS, "torch")),
    "corners": Suite([each for case in _CORNERS for each in (case._replace(scores="bell"), case)], ("ours", "torch")),
    "long": Suite(_LONG),
    "host": Suite([Case("eager", 1, 8 * K, 2048), Case("eager", 1, 128 * K, 2048)], ("ours", "paged"), clock="host"),
}
