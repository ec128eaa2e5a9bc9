"""The cases on which `score` is measured."""

from typing import NamedTuple

from dsa_indexer.kernels.score.config import DIMS, FP8, KEY_ITEM_BYTES

from ..tasks import LIKES, PEERS, K, TimedSuite

BF16 = "bfloat16"
MAIN_ROUNDS = 21
ROUNDS = 7  # of the other suites, since a graph takes milliseconds


class ScoreCase(NamedTuple):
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
    changing: bool = False  # for the host's clock: every call has a new shape, up to this one
    by_row: bool = False  # the paged requests' rows are `tokens` only on average, and each row names its request
    held: bool = False  # another kernel holds one SM
    mxfp4: bool = False  # the keys are, beside FP8 queries of 128 items
    unweighted: bool = False  # the heads have no weights, as Qwen's

    @property
    def rows(self) -> int:
        return self.requests * self.tokens

    @property
    def name(self) -> str:
        words = [self.group, f"{self.requests}x{self.tokens}x{self.cols}", f"h{self.heads}", f"d{self.dim}"]
        words += ["fp8" if self.dtype == FP8 else self.dtype, f"page{self.page_size}" if self.page_size else "packed"]
        if self.k:
            words.append(f"k{self.k}")
        words += [self.lengths, self.keys]
        flags = ("changing", "by_row", "held", "mxfp4", "unweighted")
        words += [flag.replace("_", "-") for flag in flags if getattr(self, flag)]
        return " ".join(word for word in words if word not in ("d128", "full", "bell"))


def prefill(tokens: int, cols: int, heads: int) -> ScoreCase:
    return ScoreCase("prefill", 1, tokens, cols, heads)


def train(tokens: int, cols: int, heads: int, documents: int = 1) -> ScoreCase:
    return ScoreCase("train", documents, tokens, cols, heads, dtype=BF16)


def decode(requests: int, tokens: int, cols: int, heads: int, lengths: str = "full") -> ScoreCase:
    return ScoreCase("decode", requests, tokens, cols, heads, lengths, page_size=64)


_MAIN = [
    prefill(8 * K, 8 * K, 64),
    prefill(4 * K, 32 * K, 64),
    prefill(K, 128 * K, 64),
    prefill(4 * K, 32 * K, 32),
    prefill(2 * K, 128 * K, 32),
    prefill(512, K * K, 32),
    prefill(4 * K, 64 * K, 64),
    ScoreCase("prefill", 8, 512, 32 * K, 32, "mixed"),
    prefill(64, 128 * K, 64),
    prefill(2 * K, 128 * K, 32)._replace(keys="recency"),
    train(8 * K, 8 * K, 64),
    train(4 * K, 32 * K, 32),
    train(K, 128 * K, 64),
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

_RAGGED = [
    ScoreCase("prefill", 4, 4 * K, 4 * K, 32),
    prefill(16 * K, 16 * K, 32),
    ScoreCase("prefill", 16, 256, 32 * K, 32),
    ScoreCase("prefill", 32, 16, 4 * K, 32),
    ScoreCase("prefill", 32, 256, 8 * K, 64, "short"),
    train(16 * K, 16 * K, 32, documents=3),
    train(4 * K, 4 * K, 64, documents=15),
    decode(32, 2, K * K, 32, "short"),
    decode(256, 1, 160 * K, 64, "short"),
    decode(32, 6, 32 * K, 64),
    decode(64, 1, 128 * K, 32)._replace(keys="shared"),
    decode(64, 2, 64 * K, 64)._replace(keys="shared"),
]

_PREFILL = prefill(4 * K, 32 * K, 64)
_DECODE = decode(16, 1, 32 * K, 64)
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
# The changing decode has enough requests and pages that no shape recurs.
_EAGER = [
    prefill(16, 8 * K, 64),
    decode(4, 1, 8 * K, 64),
    prefill(16, 8 * K, 64)._replace(changing=True),
    decode(256, 1, 32 * K, 64, "short")._replace(changing=True),
]
_OTHER_ARCHS = [_PREFILL, train(8 * K, 8 * K, 64), _DECODE, decode(64, 2, 64 * K, 64)]
_EVERY_KEY = [ScoreCase("error", 1, 64, 16 * K, 64, dtype=dtype, dim=dim) for dtype in KEY_ITEM_BYTES for dim in DIMS]

SCORE_SUITES = {
    "score": TimedSuite(_MAIN, ("ours", PEERS), rounds=MAIN_ROUNDS),
    "score-ragged": TimedSuite(_RAGGED, ("ours", PEERS), rounds=MAIN_ROUNDS),
    "score-models": TimedSuite(_FEW_HEADS + _PAGES, rounds=ROUNDS),
    "score-shapes": TimedSuite(_SWEEP, ("ours", PEERS), rounds=ROUNDS),
    "score-scaling": TimedSuite(_TEN_TIMES, ("ours", PEERS), rounds=ROUNDS),
    "score-mma-sync": TimedSuite(_OTHER_ARCHS, ("ours", *LIKES), rounds=ROUNDS),
    "score-error": TimedSuite(_EVERY_KEY, ("ours", PEERS), clock="error"),
    "score-host": TimedSuite(_EAGER, ("ours", "allocating"), clock="host"),
}
