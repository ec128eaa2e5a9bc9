"""How scores are decoded and ranked.

The full key orders scores exactly. The tie key orders equal scores by column. Together they make every score of a
row distinct, so a plateau is no special case. The coarse key only has to be monotone, and cheap.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, Int64

from dsa_indexer.kernels import ptx, warp
from dsa_indexer.ops.top_k.plan import BINS, ITEM_BYTES

INFINITY_KEY = 0x7F800000
NAN_KEY = INFINITY_KEY + 1
LOWEST_KEY = ~INFINITY_KEY  # that of -inf


@dataclass(frozen=True)
class Format:
    """A score dtype. Scores travel as raw bits, two 16-bit ones to a word, and are ranked as fp32."""

    dtype: str
    has_sm90_instructions: bool = True

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.dtype]

    @property
    def ptx_type(self) -> str:
        return {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}[self.dtype]

    @property
    def lacks_arithmetic(self) -> bool:
        """Before SM90, bf16 has no subtraction, comparison or directed rounding."""
        return self.dtype == "bfloat16" and not self.has_sm90_instructions

    @property
    def negative_infinity(self) -> int:
        return {"float32": -0x800000, "bfloat16": 0xFF80, "float16": 0xFC00}[self.dtype]

    def decode(self, words: list[Int32]) -> list[Float32]:
        """The scores in `words`, in memory order."""
        if self.dtype == "float32":
            return [word.bitcast(Float32) for word in words]
        if self.dtype == "bfloat16":
            return [half.bitcast(Float32) for word in words for half in (word << 16, word & -0x10000)]
        text = "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }"
        return [score for word in words for score in ptx.asm(text, [Float32, Float32], word)]

    def decode_one(self, bits: Int32) -> Float32:
        return self.decode([bits])[0]

    def encode_at_least(self, score: Float32) -> Int32:
        """A word filled with the lowest value of this dtype that is not below `score`."""
        if self.dtype == "float32":
            return score.bitcast(Int32)
        if self.lacks_arithmetic:  # dropping the low half rounds toward zero, which is upward for a negative score
            bits = score.bitcast(Int32)
            return ptx.shift_right(bits + ptx.choose(bits < 0, 0, 0xFFFF), 16) * _BOTH_HALVES
        text = f"{{ .reg .b16 a; cvt.rp.{self.ptx_type}.f32 a, $1; mov.b32 $0, {{a, a}}; }}"
        return ptx.asm(text, [Int32], score)[0]


def full_key(score: Float32) -> Int32:
    """An integer that ranks as the score does, with every NaN on top."""
    is_nan = ptx.op("setp.nan.f32", score, score, result=cutlass.Boolean)
    return ptx.choose(is_nan, NAN_KEY, _flip(score.bitcast(Int32)))


def score_of(key: Int32) -> Float32:
    return _flip(key).bitcast(Float32)


def _flip(bits: Int32) -> Int32:
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def join(key: Int32, tie_key: Int32) -> Int64:
    """A score's rank within its row, as one integer."""
    return ptx.asm("mov.b64 $0, {$1, $2};", [Int64], tie_key, key)[0]


_KEY_BITS = 2  # the low bits of the fp16 are dropped, which leaves a histogram bin's byte offset
_TOP_KEY = (BINS - 1) << _KEY_BITS
_PROBED_SPAN = 0.87 * 2.0**-13  # fp16 is evenly spaced up to 2^-13, over half of the bins, and a probe falls short
_BOTH_HALVES = 0x10001


@dataclass(frozen=True)
class CoarseKey:
    """The bits of fp16((score - pivot) * scale), clamped to the histogram and taken two scores at a time.

    Half of the bins evenly cover the span of a probe of the scores, and the rest cover three more spans above it.
    So the bins are as fine as the scores are crowded, wherever those lie.
    """

    scale: Float32
    bias: Float32

    @staticmethod
    def fit(probe: Float32, lane: Int32) -> "CoarseKey":
        """A warp collective, given one score a lane. Scale and bias come out finite, so the key is monotone."""
        key = _flip(probe.bitcast(Int32))
        usable = ptx.op("abs.f32", probe, result=Float32) < 1e28  # not NaN, inf or a masking constant
        low = score_of(warp.reduce("min", ptx.choose(usable, key, 0x70000000)))
        # The lower of two halves' maxima, or one stray score would widen a plateau's bin to take in its neighbours.
        halves = [warp.reduce("max", ptx.choose(usable & (lane & 1 == half), key, -0x70000000)) for half in (0, 1)]
        high = score_of(cutlass.min(*halves))
        narrowest = ptx.op("abs.f32", low, result=Float32) * 2.0**-20 + 2.0**-100
        span = ptx.op("max.f32", high - low, narrowest, result=Float32)
        scale = ptx.reciprocal(span) * _PROBED_SPAN
        return CoarseKey(scale, -low * scale)

    def packed_bins(self, scores: list[Float32], format: Format) -> list[Int32]:
        """The byte offsets of the scores' bins, two to a word. A NaN converts to the highest fp16 of all."""
        scaled = [ptx.op("fma.rn.f32", score, self.scale, self.bias, result=Float32) for score in scores]
        pairs = [ptx.op("cvt.rn.relu.f16x2.f32", scaled[i + 1], scaled[i]) for i in range(0, len(scaled), 2)]
        # These bits rank alike as integers and as fp16, where a NaN loses a minimum to any number.
        minimum = "min.u16x2" if format.has_sm90_instructions else "min.f16x2"
        return [ptx.op(minimum, pair & (0x7FFC * _BOTH_HALVES), _TOP_KEY * _BOTH_HALVES) for pair in pairs]

    def floor_of(self, bin: Int32) -> Float32:
        """Just under the lowest score of `bin`, even one that was rounded up into it, as a whole plateau may be."""
        half = Format("float16").decode_one((bin << _KEY_BITS) - 1)
        return (half - self.bias) * ptx.reciprocal(self.scale)
