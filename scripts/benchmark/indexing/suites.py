"""What is measured."""

from ..scoring.suites import SUITES as SCORE_SUITES
from ..scoring.suites import Case, decode, prefill
from ..suites import PEERS, K, Suite

_OTHER_K = {
    "prefill 1x4096x65536 h64 fp8 packed": 512,
    "train 1x8192x8192 h64 bfloat16 packed": 512,
    "decode 64x1x8192 h64 fp8 page64": 512,
    "decode 256x1x16384 h32 fp8 page64": 1024,
}


def _selecting(*cases: Case) -> list[Case]:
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
    Case("prefill", 1, 2 * K, 128 * K, 32, page_size=64),
    Case("prefill", 16, 256, 32 * K, 32),
    decode(64, 2, K * K, 64, "short"),
)

SUITES = {
    "index": Suite(_MAIN, ("ours", "ordered", "two_calls", PEERS)),
    "index-scores": Suite(list(dict.fromkeys(_SCORES))),
    "index-scaling": Suite(_selecting(*SCORE_SUITES["score-scaling"].cases) + _LARGE),
    "index-fused": Suite(_MAIN + _LARGE[1:], ("ours", "fused", "two_calls")),
    "index-host": Suite(_selecting(*SCORE_SUITES["score-host"].cases), ("ours", "two_calls"), clock="host"),
}
