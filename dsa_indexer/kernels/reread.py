"""After a bad guess: radix passes over the row itself, each with a longer key prefix, until the candidates fit.

A score's place is its full key followed by its tie key, as an Int64. No two are equal, so the passes end.
"""

from dataclasses import dataclass
from functools import partial

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64

from dsa_indexer.kernels import histogram, keys, ptx, sieve
from dsa_indexer.kernels.row import LANE_VECTORS, Stream, Tile
from dsa_indexer.kernels.sample import Threshold
from dsa_indexer.kernels.warp import LANES


@dataclass(frozen=True)
class ExactTest:
    """Passes the scores whose place is at least `floor`."""

    stream: Stream
    floor: Int64

    def __call__(self, tile: Tile) -> Int32:
        passed = Int32(0)
        for step in range(LANE_VECTORS):
            for item, place in enumerate(_places(self.stream, tile, step)):
                passed |= ptx.choose(place >= self.floor, sieve.bit_of(self.stream.block.format, step, item), 0)
        return passed


@cute.jit
def narrow(stream: Stream, k: Int32, room: Int32, guess: Threshold, too_many: Boolean) -> ExactTest:
    """A test that from k to `room` of the body's scores pass. All threads of the team call it; ends synchronised."""
    block, tie_bits = stream.block, _tie_bits(stream)
    # The failed pass has shown on which side of its guess the cutoff lies; only a sample's guess is ever NaN.
    lowest_key = ptx.choose(too_many, cutlass.min(guess.key, keys.INFINITY_KEY), keys.LOWEST_KEY)
    floor, ceiling = Int64(lowest_key) << Int64(tie_bits), Int64(keys.NAN_KEY + 1) << Int64(tie_bits)
    wanted, passing = k, room + 1
    while passing > room:
        shift = Int64(cutlass.max(ptx.op("bfind.u64", ceiling - floor - 1) + 1 - histogram.DIGIT_BITS, 0))
        stream.open()
        stream.drain(partial(_count, stream, floor, ceiling, shift))
        if cutlass.const_expr(block.config.clustered):
            histogram.merge_across_cluster(block)
        cutoff = histogram.find_bin(block, wanted)
        floor += Int64(cutoff.index) << shift
        ceiling = cutlass.min(ceiling, floor + (Int64(1) << shift))
        wanted, passing = cutoff.wanted, k - cutoff.wanted + cutoff.size
    return ExactTest(stream, floor)


def _count(stream: Stream, floor: Int64, ceiling: Int64, shift: Int64, tile: Tile) -> None:
    for step in range(LANE_VECTORS):
        for place in _places(stream, tile, step):
            inside = tile.holds(step) & (cutlass.Uint64(place - floor) < cutlass.Uint64(ceiling - floor))
            stream.block.shared.histogram.increment(Int32((place - floor) >> shift), when=inside)


def _tie_bits(stream: Stream) -> Int32:
    return ptx.top_bit(stream.row.start + stream.row.length) + 1


def _places(stream: Stream, tile: Tile, step: int) -> list[Int64]:
    block, row, tie_bits = stream.block, stream.row, _tie_bits(stream)
    first = row.vector_column(tile.first_vector + step * LANES + block.lane)
    ties = [((first + item) ^ row.tie_flip) & ptx.low_bits(tie_bits) for item in range(row.per_vector)]
    scores = block.format.decode(tile.words(step))
    return [
        ptx.op("shl.b64", Int64(keys.full_key(score)), tie_bits, result=Int64) | keys.join(Int32(0), tie)
        for score, tie in zip(scores, ties, strict=True)
    ]
