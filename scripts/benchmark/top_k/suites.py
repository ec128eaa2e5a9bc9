"""The cases on which `top_k` is measured."""

from typing import NamedTuple

from dsa_indexer.gate.cases.top_k.patterns import PATTERNS

from ..tasks import PEERS, K, TimedSuite


class TopKCase(NamedTuple):
    group: str
    rows: int
    cols: int
    k: int
    lengths: str = "full"
    scores: str = "bell"
    dtype: str = "float32"
    layout: str = "aligned"
    changing: bool = False  # for the host's clock: every call has a new shape, up to this one

    @property
    def name(self) -> str:
        words = [self.group, f"{self.rows}x{self.cols}", f"k{self.k}", self.lengths, self.scores]
        if self.layout != "aligned":
            words.append(self.layout)
        if self.changing:
            words.append("changing")
        return " ".join(words)


_MAIN = [
    # Prefills of odd sizes, so small that fixed costs decide.
    TopKCase("small", 633, 768, 512, "causal"),
    TopKCase("small", 862, 4310, 2048, "causal"),
    *(TopKCase("decode", rows, cols, 2048) for rows in (1, 16, 64, 256) for cols in (8 * K, 128 * K)),
    TopKCase("decode", 64, 32 * K, 2048),
    TopKCase("decode", 1, 1024 * K, 2048),
    TopKCase("decode", 64, 160 * K, 2048, "mixed"),
    TopKCase("decode", 64, 160 * K, 2048, "short"),
    TopKCase("decode", 32, 64 * K, 512),
    TopKCase("decode", 128, 256 * K, 1024),
    TopKCase("prefill", 8 * K, 8 * K, 2048, "causal"),
    TopKCase("prefill", 4 * K, 32 * K, 2048, "causal"),
    TopKCase("prefill", K, 128 * K, 2048, "causal"),
    TopKCase("prefill", 4 * K, 32 * K, 512, "causal"),
    TopKCase("bf16", 8, 256 * K, 512, dtype="bfloat16"),
    TopKCase("bf16", 64, 128 * K, 2048, dtype="bfloat16"),
    TopKCase("bf16", 4 * K, 16 * K, 512, "causal", dtype="bfloat16"),
    TopKCase("bf16", K, 128 * K, 512, "causal", dtype="bfloat16"),
    *(
        TopKCase("hard", rows, 128 * K, 2048, scores=kind)
        for rows in (16, 256)
        for kind in ("crowded", "plateau", "recency")
    ),
]

_GRID = [
    TopKCase("grid", rows, cols, 512 if cols == K else 2048)
    for cols in (K, 4 * K, 16 * K, 64 * K, 256 * K, K * K)
    for rows in (1, 4, 16, 32, 64, 96, 160, 256, 512, K, 4 * K, 16 * K)
    if rows * cols <= 2**28
]
_KS = [TopKCase("k", rows, cols, 2**power) for rows, cols in ((32, 128 * K), (2 * K, 16 * K)) for power in range(7, 13)]

# One shape for each way that the kernel feeds its selector.
_REGIMES = [
    TopKCase("decode", 64, 8 * K, 2048),
    TopKCase("decode", 16, 128 * K, 2048),
    TopKCase("decode", 256, 128 * K, 2048),
    TopKCase("prefill", 4 * K, 8 * K, 2048, "causal"),
    TopKCase("bf16", K, 64 * K, 512, "causal", dtype="bfloat16"),
]
# The worst that we know: rows that only just fit in shared memory, and rows that write half as much as they read.
_BRIMFUL = TopKCase("brimful", 4 * K, 8 * K, 2048)
_OUTPUT_BOUND = TopKCase("prefill", 8 * K, 8 * K, 2048, "causal")

# Batches and scores that servers produce, and that a plan by shape or a sample does not foresee.
_UNEVEN = [
    TopKCase("uneven", 128, K * K, 2048, "one-long"),
    TopKCase("uneven", 256, 160 * K, 2048, "mixed"),
    TopKCase("uneven", 128, 160 * K, 2048, "near-k"),
    TopKCase("uneven", 160, K, 512),
    TopKCase("uneven", 100, 128 * K, 2048, scores="block-mask"),
    TopKCase("uneven", 100, 256 * K, 2048, scores="block-mask", dtype="bfloat16"),
]
# Scores that mislead the sample, on shapes where that costs more than on those of `_REGIMES`.
_CORNERS = [
    TopKCase("bf16", 100, 256 * K, 2048, scores="block-mask", dtype="bfloat16"),
    TopKCase("bf16", 1, 16 * K * K, 2048, scores="block-mask", dtype="bfloat16"),
    TopKCase("fp32", 1, 16 * K * K, 2048, scores="block-mask"),
    TopKCase("bf16", K, 128 * K, 1, scores="ramp", dtype="bfloat16"),
]
_LONG = [
    TopKCase(group, rows, millions * K * K, 2048, dtype=dtype)
    for group, dtype, batches in (("fp32", "float32", (64, 128, 256)), ("bf16", "bfloat16", (128,)))
    for rows in batches
    for millions in (1, 2, 4, 8, 16)
    if rows * millions <= 2 * K  # 8 GiB of fp32
]

_FULL_GPU = [TopKCase("scaling", 2 * K, 8 * K, 2048), TopKCase("scaling", K, 64 * K, 2048)]

# Rows that fit in shared memory, and rows that take scratch and a cluster.
_EAGER = [
    TopKCase("eager", rows, cols, 2048, changing=changing)
    for rows, changing in ((1, False), (16, False), (16, True))
    for cols in (8 * K, 128 * K)
]

TOP_K_SUITES = {
    "main": TimedSuite(_MAIN, ("ours", "ordered", PEERS, "torch")),
    "shapes": TimedSuite(_GRID + _KS, ("ours", PEERS)),
    "layouts": TimedSuite(
        [case._replace(layout=each) for case in (*_REGIMES, _BRIMFUL) for each in ("aligned", "offset", "stride")]
    ),
    "scaling": TimedSuite(
        [
            case._replace(rows=case.rows * taller, cols=case.cols * wider)
            for case in _FULL_GPU
            for taller, wider in ((1, 1), (10, 1), (1, 10))
        ]
    ),
    "paging": TimedSuite([*_REGIMES, _OUTPUT_BOUND], ("ours", "paged")),
    "hostile": TimedSuite([case._replace(scores=kind) for case in _REGIMES for kind in PATTERNS]),
    "uneven": TimedSuite(_UNEVEN, ("ours", PEERS, "torch")),
    "corners": TimedSuite(
        [each for case in _CORNERS for each in (case._replace(scores="bell"), case)], ("ours", "torch")
    ),
    "long": TimedSuite(_LONG),
    "host": TimedSuite(_EAGER, ("ours", "allocating", "paged"), clock="host"),
}
