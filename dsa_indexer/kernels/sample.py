"""Guesses, from a scattered sample of a long row, a threshold that a few more than k scores pass.

Nothing here bears on the answer: the streaming pass counts what passed, and a bad guess costs further passes.
"""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from dsa_indexer.kernels import keys, pools, ptx, selector
from dsa_indexer.kernels.block import Block
from dsa_indexer.kernels.row import TILE_VECTORS, Row
from dsa_indexer.kernels.threshold import Threshold
from dsa_indexer.plan import BINS

_GOLDEN_RATIO = ptx.as_int32(0x9E3779B9)  # its multiples spread evenly


def tuned(block: Block, name: str, default: int) -> int:
    return dict(item for item in block.config.tune if isinstance(item, tuple)).get(name, default)


@dataclass(frozen=True)
class Sample:
    """One chunk from every `sparsity` chunks of the body, in column order.

    Which one changes with the row and the launch, so that no input misleads it every time.
    """

    block: Block
    row: Row
    sparsity: Int32
    vectors: Int32
    seed: Int32

    @staticmethod
    def of(block: Block, row: Row) -> "Sample":
        chunk, config = tuned(block, "chunk", 4), block.config
        # Up to a step for every thread, a larger sample takes no longer.
        one_step = ptx.divide(row.length - 1, tuned(block, "dense", 8) * block.threads) + 1
        sparsity = cutlass.max(
            cutlass.min(one_step, config.sample_sparsity), ptx.divide(row.length - 1, config.sample_capacity) + 1
        )
        # Rounded down with care, which is quicker than an exact division.
        chunks = Int32(Float32(row.vectors) * (0.99999 / chunk) * ptx.reciprocal(Float32(sparsity)))
        seed = Int32(ptx.asm("mov.u64 $0, %gridid;", [Int64])[0]) * 0x2545F491 + row.index
        return Sample(block, row, sparsity, chunks * chunk, seed)

    @property
    def size(self) -> Int32:
        return self.vectors * self.row.per_vector

    @cute.jit
    def fetch(self) -> None:
        """Start copying the sample to shared memory, as one group."""
        block = self.block
        for vector in cutlass.range(block.thread, self.vectors, block.threads, unroll=1):
            pools.vector_slot(block, vector).fetch_vector(self.row.body.at(self._source(vector)), size=".L2::64B" if tuned(block, "chunk", 4) < 8 else "")
        ptx.commit_copies()

    def safe_rank(self, k: Int32) -> Int32:
        """The sample holds a Poisson number of winners. Its score of this rank almost surely lies below them all."""
        expected = Float32(k) * ptx.reciprocal(Float32(self.sparsity))
        deviation = ptx.op("sqrt.approx.ftz.f32", expected, result=Float32)
        return Int32(expected + self.block.config.safety_margin * (deviation + 1.0))

    @staticmethod
    def corrected_rank(rank: Int32, passed: Int32, k: Int32, room: Int32) -> Int32:
        """After `passed` scores reached the sample's score of `rank`: a rank that aims well inside `[k, room]`."""
        aim = Float32(cutlass.min(3 * k + (room >> 3), (k + room) >> 1))
        return Int32(Float32(rank) * aim * ptx.reciprocal(Float32(passed) + aim * 0.125))

    @cute.jit
    def guess(self, key: keys.CoarseKey, rank: Int32) -> Threshold:
        """About the sample's score of `rank`. All threads call it; it ends synchronised, and done with the sample."""
        block, row, rank = self.block, self.row, ptx.clamp(rank, 1, self.size)
        pool = pools.Run(block, row.tie_flip, block.config.sample_capacity, Int32(0), self.size, Int32(0))
        coarse = selector.count_coarse(pool, key, rank)
        cutoff = coarse.cutoff
        threshold = Threshold(keys.full_key(key.floor_of(cutoff.index)), row.tie_flip)  # all ties pass
        unbounded = (cutoff.index == 0) | (cutoff.index == BINS - 1)
        if unbounded | (4 * (cutoff.size - cutoff.wanted) > rank):  # the bin's floor would let too many pass
            selector.settle(pool, coarse)
            tie, exact_key = block.shared.cutoff.load_words(0, 2)
            vector = self._source(ptx.divide(tie ^ row.tie_flip, row.per_vector))
            threshold = Threshold(exact_key, vector & -TILE_VECTORS)
        return threshold

    def _source(self, vector: Int32) -> Int32:
        size = tuned(self.block, "chunk", 4)
        chunk = ptx.divide(vector, size)
        scrambled = (chunk + self.seed) * _GOLDEN_RATIO
        jitter = ptx.op("mul.hi.u32", (scrambled ^ ptx.shift_right(scrambled, 15)) * _GOLDEN_RATIO, self.sparsity)
        return (chunk * self.sparsity + jitter) * size + (vector & (size - 1))
