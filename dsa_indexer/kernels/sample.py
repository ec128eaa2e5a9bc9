"""Guesses, from a scattered sample of a long row, a threshold that a few more than k scores pass.

Nothing here bears on the answer: the streaming pass counts what passed, and a bad guess costs further passes.
"""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from dsa_indexer.kernels import keys, ptx, selector
from dsa_indexer.kernels.block import Block
from dsa_indexer.kernels.row import TILE_VECTORS, Row
from dsa_indexer.kernels.run import Run, Slots
from dsa_indexer.kernels.threshold import Threshold
from dsa_indexer.ops.top_k.plan import BINS, STEP

_CHUNK_VECTORS = 4  # the 64 bytes that DRAM reads at the least; longer chunks tell less when neighbours are alike
_GOLDEN_RATIO = ptx.as_int32(0x9E3779B9)


@dataclass(frozen=True)
class Sample:
    """One chunk from every `sparsity` chunks of the body, in column order.

    Which one changes with the row's index and length, so a misleading row does not stay so as it grows. It depends on
    nothing else, so a replayed call takes the same paths.
    """

    block: Block
    row: Row
    sparsity: Int32
    vectors: Int32
    seed: Int32

    @staticmethod
    def of(block: Block, row: Row) -> "Sample":
        # Up to one step for every thread, a larger sample takes no longer.
        one_step = ptx.divide(row.length - 1, STEP * block.threads) + 1
        fitting = ptx.divide(row.length - 1, block.config.sample_capacity) + 1
        sparsity = cutlass.max(cutlass.min(one_step, block.config.sample_sparsity), fitting)
        # Never rounded up, and quicker than an exact division.
        chunks = Int32(Float32(row.vectors) * (0.99999 / _CHUNK_VECTORS) * ptx.reciprocal(Float32(sparsity)))
        return Sample(block, row, sparsity, chunks * _CHUNK_VECTORS, row.length * 0x2545F491 + row.index)

    @property
    def size(self) -> Int32:
        return self.vectors * self.row.per_vector

    @cute.jit
    def fetch(self) -> Run:
        """Start copying the sample to shared memory, as one group. Its positions stand in for columns."""
        block, slots = self.block, Slots.holding(self.block, self.block.config.sample_capacity, self.size)
        for vector in cutlass.range(block.thread, self.vectors, block.threads, unroll=1):
            target = slots.at(vector * self.row.per_vector)
            target.fetch_vector(self.row.body.at(self._source(vector)), scattered=True)
        ptx.commit_copies()
        return Run.between(slots, self.row, Int32(0), self.size, Int32(0))

    def safe_rank(self, k: Int32) -> Int32:
        """The sample holds a Poisson number of winners. Its score of this rank almost surely lies below them all."""
        expected = Float32(k) * ptx.reciprocal(Float32(self.sparsity))
        deviation = ptx.op("sqrt.approx.ftz.f32", expected, result=Float32)
        return Int32(expected + self.block.config.safety_margin * (deviation + 1.0))

    @cute.jit
    def guess(self, scores: Run, key: keys.CoarseKey, rank: Int32) -> Threshold:
        """About the sample's score of `rank`. All threads call it; it ends synchronised, and done with the sample."""
        row, rank = self.row, ptx.clamp(rank, 1, self.size)
        coarse = selector.count_coarse(scores, key, rank)
        cutoff = coarse.cutoff
        threshold = Threshold(keys.full_key(key.floor_of(cutoff.index)), row.tie_flip)
        unbounded = (cutoff.index == 0) | (cutoff.index == BINS - 1)
        if unbounded | (4 * (cutoff.size - cutoff.wanted) > rank):  # the bin's floor would let too many pass
            selector.settle(scores, coarse)
            tie, exact_key = self.block.shared.cutoff.load_words(0, 2)
            vector = self._source(ptx.divide(tie ^ row.tie_flip, row.per_vector))
            threshold = Threshold(exact_key, vector & -TILE_VECTORS)
        return threshold

    def _source(self, vector: Int32) -> Int32:
        """Where in the body a vector of the sample comes from."""
        chunk = ptx.divide(vector, _CHUNK_VECTORS)
        scrambled = (chunk + self.seed) * _GOLDEN_RATIO
        jitter = ptx.op("mul.hi.u32", (scrambled ^ ptx.shift_right(scrambled, 15)) * _GOLDEN_RATIO, self.sparsity)
        return (chunk * self.sparsity + jitter) * _CHUNK_VECTORS + (vector & (_CHUNK_VECTORS - 1))


def corrected_rank(rank: Int32, passed: Int32, k: Int32, room: Int32) -> Int32:
    """After `passed` scores reached the sample's score of `rank`: a rank that aims well inside `[k, room]`."""
    aim = Float32(cutlass.min(3 * k + (room >> 3), (k + room) >> 1))
    return Int32(Float32(rank) * aim * ptx.reciprocal(Float32(passed) + aim * 0.125))
