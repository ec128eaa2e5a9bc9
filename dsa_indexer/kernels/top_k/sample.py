"""Guesses, from a scattered sample of a long row, a threshold that a few more than k scores pass.

Nothing here bears on the answer: the filter counts what passed, and a bad guess costs only time.
"""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from dsa_indexer.kernels.primitives import ptx
from dsa_indexer.kernels.select import keys, radix, selector
from dsa_indexer.kernels.select.keys import CoarseKey
from dsa_indexer.kernels.select.sizes import BINS, ITEMS_PER_BATCH
from dsa_indexer.kernels.top_k.block import TopKBlock
from dsa_indexer.kernels.top_k.filter import StreamThreshold
from dsa_indexer.kernels.top_k.resident import ArenaLayout, Resident
from dsa_indexer.kernels.top_k.row import Row
from dsa_indexer.kernels.top_k.stream import TILE_VECTORS

_MAX_CHUNK_SHIFT = 2  # four vectors, the 64 bytes that DRAM reads at the least
_BRIEF_SHARE_BYTES = (
    2**18
)  # a block of a cluster reads so much again in less time than the cluster takes to mend an overflow
_CLUMP = 3  # high scores for each thread that has any. Scattered ones give little more than 1, and runs give 8.
_LENGTH_MULTIPLIER = 0x2545F491  # any large odd number, so that rows of nearly one length get seeds far apart


@dataclass(frozen=True)
class Sample:
    """One chunk from every `sparsity` chunks of the body, in column order.

    Which one changes with the row's index and length, so a misleading row does not stay so as it grows. It depends on
    nothing else, so a replayed call takes the same paths.
    """

    block: TopKBlock
    row: Row
    sparsity: Int32
    chunk_shift: Int32  # log2 of a chunk's vectors
    vectors: Int32
    seed: Int32

    @staticmethod
    def of(block: TopKBlock, row: Row) -> "Sample":
        # Up to one batch for every thread, a larger sample takes no longer. So shorter rows are sampled more densely.
        for_one_batch = ptx.divide(row.length - 1, ITEMS_PER_BATCH * block.group.threads) + 1
        for_capacity = ptx.divide(row.length - 1, block.config.sample_capacity) + 1
        sparsity = cutlass.max(cutlass.min(for_one_batch, block.config.sample_sparsity), for_capacity)
        # Quicker than an exact division. The factor under 1 outweighs the rounding, so no chunk lies past the body.
        vectors = Int32(Float32(row.vectors) * 0.99999 * cute.arch.rcp_approx(Float32(sparsity)))
        # Short chunks tell more when neighbours are alike. A cluster, or a very sparse sample, can afford their waste.
        item_bytes = block.config.item_bytes
        dense_shift = _MAX_CHUNK_SHIFT - (block.config.clustered and item_bytes == 2)
        chunk_shift = ptx.choose(sparsity < 64 * item_bytes, dense_shift, 0)
        seed = row.length * _LENGTH_MULTIPLIER + row.index
        return Sample(block, row, sparsity, chunk_shift, vectors & -(1 << _MAX_CHUNK_SHIFT), seed)

    @property
    def size(self) -> Int32:
        return self.vectors * self.row.per_vector

    @cute.jit
    def fetch(self) -> None:
        """Start copying the sample to the arena, as one commit group."""
        group = self.block.group
        layout = self._layout
        for vector in cutlass.range(group.thread, self.vectors, group.threads, unroll=1):
            target = layout.at(vector * self.row.per_vector)
            target.fetch_vector(self.row.body.at(self._source(vector)), scattered=True)
        cute.arch.cp_async_commit_group()

    @cute.jit
    def guess(self, coarse_key: CoarseKey, aim: Int32) -> StreamThreshold:
        """Guess a threshold that somewhat more than `aim` scores pass. If the sample is too small to tell, all do.

        All threads call it; it ends synchronised, and done with the sample.
        """
        context = self.block.selector
        row = self.row
        rank = self._safe_rank(aim, clump=1)
        scores = Resident.between(self._layout, row, Int32(0), self.size, Int32(0))  # positions stand in for columns
        all_pass = rank > self.size
        rank = ptx.clamp(rank, 1, self.size)
        coarse = selector.coarse_pass(context, scores, coarse_key, rank)
        bin = coarse.bin
        threshold = StreamThreshold(keys.full_key(coarse_key.floor_of(coarse.bin.index)), row.tie_flip)
        # The bin's floor will do, unless the bin is an open-ended one, lets over a quarter more pass than wanted, or
        # may hold a whole chunk of equal scores.
        open_ended = (bin.index == 0) | (bin.index == BINS - 1)
        holds_chunk = bin.size >= cutlass.max(self._chunk, rank >> 3)
        if open_ended | (4 * (bin.size - bin.wanted) > rank) | holds_chunk | all_pass:
            cautious_rank = cutlass.max(cutlass.min(self._safe_rank(aim, clump=self._chunk), self._most_rank), rank)
            if self._is_clumped(scores, coarse, rank, cautious_rank):
                coarse = selector.coarse_pass(context, scores, coarse_key, cautious_rank)
                # If that lands on a plateau, such as a mask, its ties need only make up for all the higher scores.
                coarse = coarse._replace(bin=coarse.bin._replace(wanted=cutlass.min(coarse.bin.wanted, rank)))
            selector.finish(context, scores, coarse)
            cutoff = selector.cutoff(context)
            vector = self._source(ptx.divide(cutoff.tie_key ^ row.tie_flip, row.per_vector))
            key = ptx.choose(all_pass, keys.LOWEST_KEY, cutoff.key)
            tie_vector = vector & -TILE_VECTORS
            threshold = StreamThreshold(key, ptx.choose(all_pass, row.tie_flip, tie_vector))
        return threshold

    def next_aim(self, aim: Int32, passed: Int32, k: Int32) -> Int32:
        """Raise the aim after too few have passed. It errs far on the high side, which is cheaper than a read."""
        if not self.block.config.guesses_twice:
            return self.row.length + self.sparsity
        shortfall = Float32(5 * k) * cute.arch.rcp_approx(Float32(4 * passed + k))  # from 1 to 5
        cautious = Float32(self._safe_rank(aim, clump=self._chunk)) * Float32(self.sparsity)
        return Int32(cute.arch.fmin(cautious * shortfall, Float32(self.row.length + self.sparsity)))

    @property
    def _layout(self) -> ArenaLayout:
        return ArenaLayout.holding(self.block, self.block.config.sample_capacity, self.size)

    @property
    def _chunk(self) -> Int32:
        """Count the scores of a chunk."""
        return self.row.per_vector << self.chunk_shift

    @property
    def _most_rank(self) -> Int32:
        """Return the highest rank that a cautious guess may use.

        Where another read is the lesser evil, the list is to stay well short of full.
        """
        block = self.block
        config = block.config
        brief_share = _BRIEF_SHARE_BYTES // config.item_bytes
        is_brief = (block.cluster_size > 1) & (self.row.length <= brief_share * block.cluster_size)
        fitting = ptx.divide_small(Int32((config.candidate_capacity + config.spill_capacity) * 3 // 5), self.sparsity)
        return ptx.choose(is_brief, cutlass.min(fitting, self.size), self.size)

    def _safe_rank(self, aim: Int32, clump: Int32 | int) -> Int32:
        """Return a rank of the sample whose score almost surely lies below the row's best `aim`.

        Those are taken to come in clumps of `clump` scores, of which the sample holds a Poisson number.
        """
        expected = Float32(aim) * cute.arch.rcp_approx(Float32(self.sparsity))
        deviation = ptx.op("sqrt.approx.ftz.f32", expected * Float32(clump), result=Float32)
        return Int32(expected + self.block.config.safety_margin * (deviation + 1.0)) + (clump - 1)

    def _is_clumped(self, scores: Resident, coarse: radix.Pass, rank: Int32, cautious_rank: Int32) -> Boolean:
        """Say whether the high scores, a plateau aside, lie with few threads, each of which holds neighbours."""
        above, in_bin = radix.split(scores, scores.present, coarse)
        with_bin = coarse.bin.size <= cautious_rank
        high = rank - coarse.bin.wanted + ptx.choose(with_bin, coarse.bin.size, 0)
        holders = self.block.group.count((above | ptx.choose(with_bin, in_bin, 0)) != 0)
        return _CLUMP * holders < cutlass.min(high, ptx.divide(self.size, 2 * ITEMS_PER_BATCH))

    def _source(self, vector: Int32) -> Int32:
        """Return the vector of the body that a vector of the sample comes from."""
        chunk = vector >> self.chunk_shift
        jitter = ptx.scatter(chunk + self.seed, self.sparsity)
        return vector + ((chunk * (self.sparsity - 1) + jitter) << self.chunk_shift)
