"""Guesses, from a scattered sample of a long row, a threshold that a few more than k scores pass.

Nothing here bears on the answer: the streaming pass counts what passed, and a bad guess costs further passes.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from dsa_indexer.kernels import keys, ptx, selector
from dsa_indexer.kernels.block import Block
from dsa_indexer.kernels.memory import VECTOR_BYTES
from dsa_indexer.kernels.pools import Run
from dsa_indexer.kernels.row import Row
from dsa_indexer.plan import BINS

_SAFETY_SIGMAS = 4.0
_GOLDEN_RATIO = -0x61C88647  # its multiples spread evenly, so the sample falls in with no period of the row


def tuned(block: Block, name: str, default: int) -> int:
    return dict(item for item in block.config.tune if isinstance(item, tuple)).get(name, default)


class Threshold(NamedTuple):
    """Scores above `key` pass, and so do scores equal to it whose tie key reaches `tie`."""

    key: Int32
    tie: Int32


@dataclass(frozen=True)
class Sample:
    """One chunk from every `sparsity` chunks of the body, in column order."""

    block: Block
    row: Row
    sparsity: Int32
    vectors: Int32

    @staticmethod
    def of(block: Block, row: Row) -> "Sample":
        chunk = tuned(block, "chunk", 4)
        # A row that is only just long gets a denser sample, as it takes no longer than a thread's first step.
        dense = ptx.clamp(ptx.divide(row.length, tuned(block, "dense", 7) * block.threads), 1, tuned(block, "sparsity", 32))
        sparsity = cutlass.max(dense, ptx.divide(row.length - 1, block.config.sample_capacity) + 1)
        return Sample(block, row, sparsity, ptx.divide(row.vectors, sparsity * chunk) * chunk)

    @cute.jit
    def fetch(self) -> None:
        """Start copying the sample to shared memory, as one group."""
        block = self.block
        for vector in cutlass.range(block.thread, self.vectors, block.threads, unroll=1):
            block.shared.scores.viewed(VECTOR_BYTES).at(vector).fetch_vector(self.row.body.at(self._source(vector)))
        ptx.commit_copies()

    @cute.jit
    def guess(self, k: Int32) -> Threshold:
        """All threads call it, once the sample has arrived. It ends synchronised, and done with the sample."""
        row, size = self.row, self.vectors * self.row.per_vector
        pool, rank = Run(self.block, row.tie_flip, Int32(0), size, Int32(0)), cutlass.min(self._safe_rank(k), size)
        coarse, cutoff = selector.count_coarse(pool, rank)
        key, tie = keys.full_key(coarse.floor_of(cutoff.index)), Int32(0)
        unbounded = (cutoff.index == 0) | (cutoff.index == BINS - 1)
        if unbounded | (4 * (cutoff.size - cutoff.wanted) > rank):  # the bin's floor would let too many pass
            selector.settle(pool, coarse, cutoff)
            tie, key = self.block.shared.cutoff.load_words(0, 2)
            vector = self._source(ptx.divide(tie ^ row.tie_flip, row.per_vector))
            tie = row.vector_column(vector) ^ row.tie_flip
        return Threshold(key, tie)

    def _safe_rank(self, k: Int32) -> Int32:
        """The sample holds a Poisson number of winners. Its score of this rank almost surely lies below them all."""
        expected = Float32(k) * ptx.op("rcp.approx.ftz.f32", Float32(self.sparsity), result=Float32)
        return Int32(expected + _SAFETY_SIGMAS * ptx.op("sqrt.approx.ftz.f32", expected, result=Float32) + 4.0)

    def _source(self, vector: Int32) -> Int32:
        size = tuned(self.block, "chunk", 4)
        chunk = ptx.divide(vector, size)
        jitter = ptx.op("mul.hi.u32", (chunk + self.row.index) * _GOLDEN_RATIO, self.sparsity)
        return (chunk * self.sparsity + jitter) * size + (vector & (size - 1))
