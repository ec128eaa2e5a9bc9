"""What is measured."""

import re
from typing import NamedTuple

from dsa_indexer.kernels.score.config import DIMS, FP8, KEY_ITEM_BYTES

from ..suites import PEERS, K, Suite

BF16 = "bfloat16"
LIKES = {"like_sm_89": "sm_89", "like_sm_80": "sm_80"}  # kernels that run another arch's mma.sync path on this GPU


class Case(NamedTuple):
    group: str
    requests: int
    tokens: int  # rows of a request, each of which sees one more key than the last
    cols: int
    heads: int
    lengths: str = "full"
    keys: str = "bell"
    dtype: str = FP8
    dim: int = 128
    page_size: int | None = None
    k: int | None = None  # for `index`

    @property
    def rows(self) -> int:
        return self.requests * self.tokens

    @property
    def name(self) -> str:
        words = [self.group, f"{self.requests}x{self.tokens}x{self.cols}", f"h{self.heads}", f"d{self.dim}"]
        words += ["fp8" if self.dtype == FP8 else self.dtype, f"page{self.page_size}" if self.page_size else "packed"]
        words += [f"k{self.k}"] if self.k else []
        return " ".join(word for word in (*words, self.lengths, self.keys) if word not in ("d128", "full", "bell"))

    def matches(self, pattern: str) -> bool:
        return bool(re.search(pattern, self.name))


def prefill(tokens: int, cols: int, heads: int) -> Case:
    return Case("prefill", 1, tokens, cols, heads)


def _train(tokens: int, cols: int, heads: int) -> Case:
    return Case("train", 1, tokens, cols, heads, dtype=BF16)


def decode(requests: int, tokens: int, cols: int, heads: int, lengths: str = "full") -> Case:
    return Case("decode", requests, tokens, cols, heads, lengths, page_size=64)


_MAIN = [
    prefill(8 * K, 8 * K, 64),
    prefill(4 * K, 32 * K, 64),
    prefill(K, 128 * K, 64),
    prefill(4 * K, 32 * K, 32),
    prefill(2 * K, 128 * K, 32),
    prefill(512, K * K, 32),
    prefill(4 * K, 64 * K, 64),
    Case("prefill", 8, 512, 32 * K, 32, "mixed"),
    prefill(64, 128 * K, 64),
    prefill(2 * K, 128 * K, 32)._replace(keys="recency"),
    _train(8 * K, 8 * K, 64),
    _train(4 * K, 32 * K, 32),
    _train(K, 128 * K, 64),
    decode(1, 1, 8 * K, 64),
    decode(1, 1, 128 * K, 64),
    decode(1, 2, K * K, 32),
    decode(16, 1, 32 * K, 64),
    decode(16, 4, 128 * K, 32),
    decode(64, 1, 8 * K, 64),
    decode(64, 2, 64 * K, 64),
    decode(64, 1, 160 * K, 32, "mixed"),
    decode(64, 2, 160 * K, 64, "short"),
    decode(256, 1, 16 * K, 32),
]

_PREFILL, _DECODE = prefill(4 * K, 32 * K, 64), decode(16, 1, 32 * K, 64)
_FEW_HEADS = [
    case._replace(heads=heads, dtype=dtype)
    for case in (_PREFILL, _DECODE)
    for dtype in (FP8, BF16)
    for heads in (4, 16)
]
_PAGES = [
    *(_PREFILL._replace(page_size=size) for size in (None, 256, 64, 16)),
    *(_DECODE._replace(page_size=size) for size in (256, 64, 16, 1)),
]
_SWEEP = [
    *(prefill(rows, cols, 64) for cols in (4000, 16 * K, 50_001, 150_000) for rows in (16, 100, 265, 1000, 2500)),
    *(prefill(rows, cols, 32) for cols in (6000, 70_001) for rows in (33, 530, 3000)),
    *(decode(batch, 1, cols, 64) for cols in (1000, 5000, 20_001, 70_000) for batch in (1, 3, 10, 33, 133, 250)),
    *(decode(batch, tokens, 40_000, 32) for batch in (5, 50) for tokens in (1, 2, 3)),
]
_TEN_TIMES = [
    *(prefill(400 * taller, 128 * K * wider, 64) for taller, wider in ((1, 1), (10, 1), (1, 10))),
    *(decode(16 * taller, 1, 64 * K * wider, 64) for taller, wider in ((1, 1), (10, 1), (1, 10))),
]

SUITES = {
    "score": Suite(_MAIN, ("ours", PEERS)),
    "score-models": Suite(_FEW_HEADS + _PAGES),
    "score-shapes": Suite(_SWEEP, ("ours", PEERS)),
    "score-scaling": Suite(_TEN_TIMES, ("ours", PEERS)),
    "score-mma-sync": Suite([_PREFILL, _train(8 * K, 8 * K, 64), _DECODE, decode(64, 2, 64 * K, 64)], ("ours", *LIKES)),
    "score-error": Suite(
        [Case("error", 1, 64, 16 * K, 64, dtype=dtype, dim=dim) for dtype in KEY_ITEM_BYTES for dim in DIMS],
        ("ours", PEERS),
        clock="error",
    ),
    "score-host": Suite([prefill(16, 8 * K, 64), decode(4, 1, 8 * K, 64)], ("ours", "allocating"), clock="host"),
}
