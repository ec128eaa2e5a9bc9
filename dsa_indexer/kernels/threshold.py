"""The test of the streaming pass: about one instruction a score, and a mask of those that pass for each lane."""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Int32

from dsa_indexer.kernels import keys, ptx
from dsa_indexer.kernels.keys import Format
from dsa_indexer.kernels.row import LANE_VECTORS, Tile


class Threshold(NamedTuple):
    """Scores above `key` pass. Scores equal to it pass in the tile that starts at `tie_vector`, and in the tiles
    that ties favour over it. So what passes is always the row's best, down to some rank. A `tie_vector` equal to
    the row's `tie_flip` lets all ties pass."""

    key: Int32
    tie_vector: Int32


@dataclass(frozen=True)
class Test:
    format: Format
    tie_flip: Int32
    threshold: Threshold
    floors: tuple[Int32, Int32]  # the lowest score that passes with the ties, and without them, encoded

    @staticmethod
    def of(format: Format, tie_flip: Int32, threshold: Threshold) -> "Test":
        with_ties, without = (format.encode_at_least(keys.score_of(threshold.key + step)) for step in (0, 1))
        return Test(format, tie_flip, threshold, (with_ties, without))

    @cute.jit
    def passed(self, tile: Tile) -> Int32:
        """A bit for each of the lane's scores that exists and passes. `offset_of` says which score it stands for."""
        favoured = tile.first_vector ^ self.tie_flip >= self.threshold.tie_vector ^ self.tie_flip
        lowest_key = self.threshold.key + ptx.choose(favoured, 0, 1)
        words = [word for step in range(LANE_VECTORS) for word in tile.words(step)]
        failed = Int32(-1)
        if lowest_key < keys.NAN_KEY:
            failed = self._signs(self._minus(words, ptx.choose(favoured, *self.floors)))
        elif lowest_key == keys.NAN_KEY:  # a subtraction cannot tell NaN from +inf
            failed = self._signs(self._numbers(words))
        return ~failed & self._present(tile)

    def offset_of(self, bit: Int32) -> Int32:
        """How many scores after the lane's first one that of a mask's bit lies."""
        if self.format.item_bytes == 4:  # bit 4 * step + item
            return (bit * 0x21) & 0x183
        return (bit & 6) << 7 | (bit & 1) << 2 | bit >> 3  # bit 8 * (item % 4) + 2 * step + item // 4

    def _present(self, tile: Tile) -> Int32:
        """The lane predicates, as a mask."""
        if self.format.item_bytes == 4:
            return ptx.low_bits(4 * tile.steps)
        return ptx.low_bits(2 * tile.steps) * 0x01010101

    def _minus(self, words: list[Int32], floor: Int32) -> list[Int32]:
        """Negative exactly where a score ranks below `floor`. Unlike a comparison, this tells -0 from +0. And the
        NaN that the GPU makes has no sign, so NaN passes, as does an infinity that equals the floor."""
        if self.format.lacks_arithmetic:
            return [ptx.op("fma.rn.bf16x2", floor, ptx.as_int32(0xBF80BF80), word) for word in words]  # times -1
        return [ptx.op(f"sub.rn.{self._packed_type}", word, floor) for word in words]

    def _numbers(self, words: list[Int32]) -> list[Int32]:
        """Negative exactly where a score is not NaN."""
        if self.format.lacks_arithmetic:  # a magnitude above infinity's 0x7F80 carries into the sign
            return [~((word & 0x7FFF7FFF) + 0x007F007F) for word in words]
        return [ptx.op(f"set.num.u32.{self._packed_type}", word, word) for word in words]

    def _signs(self, words: list[Int32]) -> Int32:
        signs = Int32(0)
        if self.format.item_bytes == 4:
            for word in reversed(words):
                signs = ptx.op("shf.l.wrap.b32", word, signs, 1)
            return signs
        for group in range(len(words) // 2):
            spread = ptx.op("prmt.b32", *words[2 * group : 2 * group + 2], 0xFDB9)  # four signs, a byte each
            signs |= spread & ptx.as_int32(0x01010101 << group)
        return signs

    @property
    def _packed_type(self) -> str:
        return self.format.ptx_type + ("x2" if self.format.item_bytes == 2 else "")
