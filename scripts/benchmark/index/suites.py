"""The cases on which `index` is measured."""

from ..score.suites import BF16, MAIN_ROUNDS, ROUNDS, SCORE_SUITES, ScoreCase, decode, prefill, train
from ..tasks import PEERS, K, TimedSuite

OUR_WAYS = ("ours", "two_calls", "each_request")

_OTHER_K = {
    "prefill 1x4096x65536 h64 fp8 packed": 512,
    "train 1x8192x8192 h64 bfloat16 packed": 512,
    "decode 64x1x8192 h64 fp8 page64": 512,
    "decode 32x6x32768 h64 fp8 page64": 512,
    "decode 256x1x16384 h32 fp8 page64": 1024,
}


def _selecting(*cases: ScoreCase) -> list[ScoreCase]:
    return [case._replace(k=2048) for case in cases]


def _of_score(suite: str) -> list[ScoreCase]:
    return [case._replace(k=_OTHER_K.get(case.name, 2048)) for case in SCORE_SUITES[suite].cases]


_MAIN = _of_score("score")
_RAGGED = _of_score("score-ragged")
_UNEQUAL = [
    ScoreCase("prefill", requests, tokens, cols, heads, page_size=64, k=2048, by_row=by_row)
    for requests, tokens, cols, heads in ((16, 256, 32 * K, 32), (8, 256, 128 * K, 64), (32, 32, 8 * K, 64))
    for by_row in (False, True)
]
_HELD = [
    case._replace(held=held)
    for case in _selecting(prefill(4 * K, 32 * K, 64), prefill(2 * K, 128 * K, 32), prefill(8 * K, 8 * K, 64))
    for held in (False, True)
]
_PACKS = [
    *_selecting(train(4 * K, 4 * K, 64, documents=6), train(4 * K, 4 * K, 64, documents=63)),
    *(ScoreCase("prefill", documents, 2 * K, 2 * K, 32, k=512) for documents in (5, 50, 500)),
]
_TRAINED = [
    case._replace(keys="trained")
    for case in _selecting(
        prefill(4 * K, 128 * K, 32),
        prefill(2 * K, 256 * K, 32),
        prefill(K, K * K, 32),
        prefill(2 * K, 128 * K, 64),
        prefill(K, 512 * K, 64),
        prefill(K, 512 * K, 64)._replace(page_size=64),
        train(2 * K, 256 * K, 32),
    )
]
_SCORES = [
    case._replace(keys=keys)
    for case in _selecting(prefill(K, 128 * K, 64), decode(16, 1, 128 * K, 64))
    for keys in ("bell", "rising", "equal", "periodic", "masked", "block-mask", "runs")
] + [
    case._replace(keys=keys)
    for case in _selecting(prefill(K, 128 * K, 64), prefill(32, K * K, 64))
    for keys in ("bell", "high-sample", "low-sample")
]
_LARGE = _selecting(
    prefill(8 * K, K * K, 32),
    ScoreCase("prefill", 1, 2 * K, 128 * K, 32, page_size=64),
    ScoreCase("prefill", 16, 256, 32 * K, 32),
    decode(64, 2, K * K, 64, "short"),
)
# DeepSeek V4.1's: 32 heads, a k of 512, and six rows for each request of a decode step.
_BLOCKS = [
    case._replace(k=512)
    for cols in (32 * K, 128 * K, 512 * K)
    for case in (prefill(2 * K, cols, 32), decode(16, 6, cols, 32))
]
_MXFP4 = [
    case._replace(k=512, mxfp4=mxfp4)
    for case in (prefill(2 * K, 128 * K, 32), decode(64, 1, 128 * K, 32), decode(16, 6, 128 * K, 32))
    for mxfp4 in (False, True)
]
# Qwen's, as FlashInfer takes it: a prefill on packed keys, and a decode step on pages of 16. A key stands for 4 tokens.
_QWEN = [
    case._replace(k=512, dtype=BF16, page_size=case.page_size and 16, unweighted=True)
    for case in (
        *(prefill(rows, cols, 4) for rows, cols in ((2 * K, 8 * K), (8 * K, 8 * K), (8 * K, 32 * K), (4 * K, 128 * K))),
        ScoreCase("prefill", 8, K, 16 * K, 4),
        *(decode(requests, 1, cols, 4) for requests, cols in ((1, 64 * K), (16, 8 * K), (16, 32 * K), (128, 16 * K))),
        decode(32, 4, 32 * K, 4),
        decode(64, 2, 64 * K, 4, "mixed"),
    )
]
# On Hopper these launch the fused kernels as well, in all of their changing shapes. Those of `score-host` do not.
_FUSED_EAGER = [
    case._replace(group="fused", changing=changing)
    for changing in (False, True)
    for case in (prefill(512, 96 * K, 32), decode(64, 1, K * K, 64, "short"))
]
_EAGER = _selecting(*SCORE_SUITES["score-host"].cases, *_FUSED_EAGER)

INDEX_SUITES = {
    "index": TimedSuite(_MAIN, ("ours", "ordered", "two_calls", PEERS), rounds=MAIN_ROUNDS),
    "index-ragged": TimedSuite(_RAGGED, (*OUR_WAYS, PEERS), rounds=MAIN_ROUNDS),
    "index-trained": TimedSuite(_TRAINED, ("ours", "fused", PEERS), rounds=MAIN_ROUNDS),
    "index-blocks": TimedSuite(_BLOCKS, ("ours", "writes_blocks", "reads_blocks"), rounds=ROUNDS),
    "index-mxfp4": TimedSuite(_MXFP4, rounds=ROUNDS),
    "index-qwen": TimedSuite(_QWEN, ("ours", "ordered", "two_calls", PEERS), rounds=MAIN_ROUNDS),
    "index-eager": TimedSuite(_RAGGED + _PACKS, OUR_WAYS, clock="eager", rounds=ROUNDS),
    "index-disturbed": TimedSuite(_UNEQUAL + _HELD, rounds=ROUNDS),
    "index-scores": TimedSuite(list(dict.fromkeys(_SCORES)), rounds=ROUNDS),
    "index-scaling": TimedSuite(_selecting(*SCORE_SUITES["score-scaling"].cases) + _LARGE, rounds=ROUNDS),
    "index-fused": TimedSuite(_MAIN + _LARGE[1:], ("ours", "fused", "two_calls"), rounds=ROUNDS),
    "index-host": TimedSuite(_EAGER, ("ours", "allocating", "two_calls"), clock="host"),
}
