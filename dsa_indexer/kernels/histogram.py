"""The search of a block's histogram. It is all zeros between uses: each search leaves it so."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from dsa_indexer.kernels import cluster, ptx
from dsa_indexer.kernels.block import Block
from dsa_indexer.ops.top_k.plan import BINS

_DIGIT_BITS = BINS.bit_length() - 1


class Bin(NamedTuple):
    """The bin that holds the cutoff: `wanted` of its `size` scores are winners."""

    index: Int32
    wanted: Int32
    size: Int32


def clear(block: Block) -> None:
    block.shared.histogram.store_words(_first_bin(block), [0] * (BINS // block.threads))


def count(block: Block, bin_offset: Int32) -> None:
    block.shared.histogram.viewed(1).increment(bin_offset)


def offset_if(counted: cutlass.Boolean, bin_offset: Int32) -> Int32:
    """A predicated atomic would cost a branch, so a lane that is off counts into a word that nobody reads."""
    return ptx.choose(counted, bin_offset, 4 * BINS)


@cute.jit
def find_bin(block: Block, rank: Int32) -> Bin:
    """The bin of the `rank`-th highest of the scores counted. All threads call it; it starts and ends with a sync."""
    block.sync()
    sizes = block.shared.histogram.load_words(_first_bin(block), BINS // block.threads)
    clear(block)
    total = sum(sizes[1:], sizes[0])
    wanted = rank - block.sum_before(total)
    if (wanted > 0) & (wanted <= total):
        block.shared.found_bin.store_words(0, [*_walk_down(sizes, _first_bin(block), wanted), 0])
    block.sync()
    return Bin(*block.shared.found_bin.load_words(0, 4)[:3])


@cute.jit
def merge_across_cluster(block: Block) -> None:
    """Give every block the sum of the cluster's histograms. All threads of the cluster call it."""
    own = block.shared.histogram.at(_first_bin(block))
    sums = [Int32(0)] * (BINS // block.threads)
    cluster.sync_shared()
    for peer in cutlass.range(block.team_size, unroll=4):
        sums = [a + b for a, b in zip(sums, own.in_block(peer).load_words(0, len(sums)), strict=True)]
    cluster.sync()
    own.store_words(0, sums)


def digit_shift(lowest: Int32, highest: Int32) -> Int32:
    """The least shift of `key - lowest` that fits every key of the range into the histogram."""
    return cutlass.max(ptx.top_bit(highest - lowest) - (_DIGIT_BITS - 1), 0)


def _first_bin(block: Block) -> Int32:
    """Thread 0 owns the highest bins, so that a sum over lower threads counts higher scores."""
    return (block.threads - 1 - block.thread) * (BINS // block.threads)


def _walk_down(sizes: list[Int32], first_bin: Int32, wanted: Int32) -> Bin:
    index, size = first_bin + len(sizes) - 1, sizes[-1]
    for lower_size in reversed(sizes[:-1]):
        passed = wanted > size
        index, wanted = index - Int32(passed), ptx.choose(passed, wanted - size, wanted)
        size = ptx.choose(passed, lower_size, size)
    return Bin(index, wanted, size)
