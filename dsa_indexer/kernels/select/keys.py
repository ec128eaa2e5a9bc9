"""How scores are ranked.

The full key orders scores exactly. The tie key, `column ^ tie_flip`, orders equal scores, and the higher one wins: a
`tie_flip` of 0 favours the last columns, and one of 2^31 - 1 the first. Together they make every score of a row
distinct, so a plateau is no special case. The coarse key only has to be monotone, and cheap.
"""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from dsa_indexer.kernels.primitives import ptx, warp
from dsa_indexer.kernels.primitives.formats import Format
from dsa_indexer.kernels.primitives.ptx import BOTH_HALVES
from dsa_indexer.kernels.select.sizes import BIN_BYTES, BINS

INFINITY_KEY = 0x7F800000  # the bits of +inf
NAN_KEY = INFINITY_KEY + 1
LOWEST_KEY = ~INFINITY_KEY  # that of -inf


def tie_flip(first_wins: Boolean) -> Int32:
    """Return what a column is XORed with to give its tie key."""
    return ptx.choose(first_wins, 2**31 - 1, 0)


def full_key(score: Float32) -> Int32:
    """Map a score to an integer that ranks as it does, with every NaN on top."""
    is_nan = ptx.op("setp.nan.f32", score, score, result=Boolean)
    return ptx.choose(is_nan, NAN_KEY, _reverse_negatives(score.bitcast(Int32)))


def score_of(key: Int32) -> Float32:
    return _reverse_negatives(key).bitcast(Float32)


def join(key: Int32, tie_key: Int32) -> Int64:
    """Join a full key and a tie key into one integer, which ranks as they do."""
    return ptx.asm("mov.b64 $0, {$1, $2};", [Int64], tie_key, key)[0]


def _reverse_negatives(bits: Int32) -> Int32:
    """Turn a float's bits into two's complement order, or back, by inverting a negative one's magnitude."""
    return bits ^ ((bits >> 31) & (2**31 - 1))


LAST_BIN_OFFSET = (BINS - 1) * BIN_BYTES  # also the mask of a bin's byte offset
_FP16_TO_OFFSET = (2**15 - 1) & -BIN_BYTES  # drops an fp16's sign and low bits

# The fp16 values with bits below 2^11, which are those below 2^-13, are evenly spaced. The probe's span is mapped to
# most of that range, since 32 scores fall short of the span of all.
_PROBED_SPAN = 0.87 * 2.0**-13
assert BINS // 2 * BIN_BYTES == 2**11, "the evenly spaced fp16 values fill half of the bins"

_USABLE_BELOW = 1e28  # larger magnitudes are masking constants, which say nothing of where the scores lie
_PAST_USABLE_KEY = 0x70000000  # that of 2^97: larger than any usable score, and small enough to subtract
_LEAST_USABLE_PROBES = 4


@dataclass(frozen=True)
class CoarseKey:
    """The bits of fp16(score * scale + bias), clamped to the histogram and taken two scores at a time.

    Half of the bins evenly cover the span of a probe of the scores, and the rest cover three more spans above it.
    So the bins are as fine as the scores are crowded, wherever those lie.
    """

    scale: Float32
    bias: Float32

    @staticmethod
    def fit(probe: Float32, lane: Int32, low_cutoff: Boolean | bool = False) -> "CoarseKey":
        """Fit a key to a probe of one score per lane. Whole warps call it. Scale and bias are finite, so it is
        monotone.

        For a `low_cutoff`, which may lie under the whole probe, the bins start half a span lower.
        """
        key = _reverse_negatives(probe.bitcast(Int32))
        usable = cute.math.absf(probe) < _USABLE_BELOW  # false for NaN
        low = score_of(warp.reduce("min", ptx.choose(usable, key, _PAST_USABLE_KEY)))
        # The top of the span is the lower of the even lanes' maximum and the odd lanes'. One outlier would otherwise
        # widen the bins until a plateau shared its own with the scores next to it.
        maxima = [
            warp.reduce("max", ptx.choose(usable & ((lane & 1) == odd), key, -_PAST_USABLE_KEY)) for odd in (0, 1)
        ]
        high = score_of(cutlass.min(*maxima))
        # A row that is nearly all masked gets a key that only parts the usable scores from the mask.
        masked = ptx.popcount(warp.ballot(usable)) < _LEAST_USABLE_PROBES
        low, high = (ptx.choose(masked, Float32(-_USABLE_BELOW), end) for end in (low, high))
        narrowest = cute.math.absf(low) * 2.0**-20 + 2.0**-100  # a few units in the last place, and never 0
        scale = cute.arch.rcp_approx(cute.arch.fmax(high - low, narrowest)) * _PROBED_SPAN
        return CoarseKey(scale, ptx.choose(Boolean(low_cutoff), Float32(_PROBED_SPAN / 2), Float32(0)) - low * scale)

    def bin_offsets(self, scores: list[Float32], has_sm90_instructions: bool) -> list[Int32]:
        """Return the byte offsets of the scores' bins, two to a word. NaN converts to the highest fp16 bits."""
        scaled = [ptx.op("fma.rn.f32", score, self.scale, self.bias, result=Float32) for score in scores]
        pairs = [ptx.op("cvt.rn.relu.f16x2.f32", scaled[i + 1], scaled[i]) for i in range(0, len(scaled), 2)]
        # These bits rank alike as integers and as fp16, where the minimum of a NaN and a number is the number.
        minimum = "min.u16x2" if has_sm90_instructions else "min.f16x2"
        return [
            ptx.op(minimum, pair & (_FP16_TO_OFFSET * BOTH_HALVES), LAST_BIN_OFFSET * BOTH_HALVES) for pair in pairs
        ]

    def floor_of(self, bin: Int32) -> Float32:
        """Return a score just under all of `bin`, even any that were rounded up into it, as a plateau may be."""
        below_bin = Format("float16").decode_one(bin * BIN_BYTES - 1)
        return (below_bin - self.bias) * cute.arch.rcp_approx(self.scale)
