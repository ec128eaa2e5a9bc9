"""The test of the sieve: about one instruction a score, and for each lane a mask of the scores that pass.

A mask's bits lie in the order in which the signs are cheapest to gather. For score s of a lane's vector v, the bit is

    fp32:     4 v + s
    16-bit:   8 (s % 4) + 2 v + s // 4
"""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Int32

from dsa_indexer.kernels.primitives import ptx
from dsa_indexer.kernels.primitives.formats import Format
from dsa_indexer.kernels.primitives.memory import VECTOR_BYTES
from dsa_indexer.kernels.primitives.warp import LANES
from dsa_indexer.kernels.select import keys
from dsa_indexer.kernels.top_k.stream import VECTORS_PER_LANE, Tile

assert VECTORS_PER_LANE in (1, 2, 4), "TILE_BYTES: the index of a lane's vector is a field of up to two bits of a mask"
_HIGH_BYTES = (1, 3, 5, 7)  # of the four 16-bit scores in two words


class Threshold(NamedTuple):
    """Scores above the full `key` pass. Scores equal to it pass in the tile that starts at `tie_vector`, and in the
    tiles that ties favour over it. So what passes is always the row's best, down to some rank.

    A `tie_vector` equal to the row's `tie_flip` is the least favoured of all, and lets every tie pass.
    """

    key: Int32
    tie_vector: Int32


@dataclass(frozen=True)
class TileTest:
    format: Format
    tie_flip: Int32
    threshold: Threshold
    floors: tuple[Int32, Int32]  # the lowest score that passes with the ties, and without them, encoded

    @staticmethod
    def of(format: Format, tie_flip: Int32, threshold: Threshold) -> "TileTest":
        with_ties, without = (format.encode_at_least(keys.score_of(key)) for key in (threshold.key, threshold.key + 1))
        return TileTest(format, tie_flip, threshold, (with_ties, without))

    @cute.jit
    def pass_mask(self, tile: Tile) -> Int32:
        """A bit for each of the lane's scores that exists and passes.

        A score fails if subtracting the floor leaves a sign bit. Unlike a comparison, this tells -0 from +0. And the
        NaN that the GPU makes has no sign, so NaN passes, as does an infinity that equals the floor.
        """
        format = self.format
        ties_pass = tile.first_vector ^ self.tie_flip >= self.threshold.tie_vector ^ self.tie_flip
        lowest_key = self.threshold.key + ptx.choose(ties_pass, 0, 1)
        words = [word for i in range(VECTORS_PER_LANE) for word in tile.words(i)]
        failed = Int32(-1)
        if lowest_key < keys.NAN_KEY:
            floor = ptx.choose(ties_pass, *self.floors)
            failed = self._gather_signs([format.subtract(word, floor) for word in words])
        elif lowest_key == keys.NAN_KEY:  # only NaN passes, which a subtraction cannot tell from +inf
            failed = self._gather_signs([format.mark_numbers(word) for word in words])
        return ~failed & self._present(tile)

    def offset_of(self, bit: Int32) -> Int32:
        """How many scores after the lane's first one that of a mask's bit lies: v times `vector_stride`, plus s."""
        vector_stride, last_vector = LANES * VECTOR_BYTES // self.format.item_bytes, VECTORS_PER_LANE - 1
        if self.format.item_bytes == 4:  # the product is two copies of the bit, of which one gives v and the other s
            return bit * (vector_stride // 4 + 1) & (last_vector * vector_stride | 3)
        return (bit & 2 * last_vector) * (vector_stride // 2) | (bit & 1) << 2 | bit >> 3

    def _present(self, tile: Tile) -> Int32:
        """The mask of the lane's scores that lie in the body."""
        if self.format.item_bytes == 4:
            return ptx.low_bits(4 * tile.own_vectors)
        return ptx.low_bits(2 * tile.own_vectors) * ptx.EVERY_BYTE

    def _gather_signs(self, words: list[Int32]) -> Int32:
        signs = Int32(0)
        if self.format.item_bytes == 4:
            for word in reversed(words):
                signs = ptx.op("shf.l.wrap.b32", word, signs, 1)  # signs << 1, with the word's sign shifted in
            return signs
        for i in range(len(words) // 2):  # 2 v + s // 4
            four_signs = ptx.pick_bytes(words[2 * i], words[2 * i + 1], _HIGH_BYTES, signs=True)
            signs |= four_signs & ptx.as_int32(ptx.EVERY_BYTE << i)
        return signs
