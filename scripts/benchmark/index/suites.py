"""The cases on which `index` is measured."""

from ..score.suites import MAIN_ROUNDS, ROUNDS, SCORE_SUITES, ScoreCase, decode, prefill
from ..tasks import PEERS, K, TimedSuite

_OTHER_K = {
    "prefill 1x4096x65536 h64 fp8 packed": 512,
    "train 1x8192x8192 h64 bfloat16 packed": 512,
    "decode 64x1x8192 h64 fp8 page64": 512,
    "decode 256x1x16384 h32 fp8 page64": 1024,
}


def _selecting(*cases: ScoreCase) -> list[ScoreCase]:
    return [case._replace(k=2048) for case in cases]


_MAIN = [case._replace(k=_OTHER_K.get(case.name, 2048)) for case in SCORE_SUITES["score"].cases]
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
# The cases of `score-host` are one chunk. These take the fused kernels on Hopper, in all of their changing shapes too.
_FUSED_EAGER = [
    case._replace(group="fused", changing=changing)
    for changing in (False, True)
    for case in (prefill(512, 96 * K, 32), decode(64, 1, K * K, 64, "short"))
]
_EAGER = _selecting(*SCORE_SUITES["score-host"].cases, *_FUSED_EAGER)

INDEX_SUITES = {
    "index": TimedSuite(_MAIN, ("ours", "ordered", "two_calls", PEERS), rounds=MAIN_ROUNDS),
    "index-scores": TimedSuite(list(dict.fromkeys(_SCORES)), rounds=ROUNDS),
    "index-scaling": TimedSuite(_selecting(*SCORE_SUITES["score-scaling"].cases) + _LARGE, rounds=ROUNDS),
    "index-fused": TimedSuite(_MAIN + _LARGE[1:], ("ours", "fused", "two_calls"), rounds=ROUNDS),
    "index-host": TimedSuite(_EAGER, ("ours", "allocating", "two_calls"), clock="host"),
}
