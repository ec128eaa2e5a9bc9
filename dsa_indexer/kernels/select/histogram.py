"""A group's histogram, and the search for the bin of a given rank. It is all zeros between uses."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32

from dsa_indexer.kernels.primitives import ptx
from dsa_indexer.kernels.primitives.memory import Array
from dsa_indexer.kernels.select.context import Context
from dsa_indexer.kernels.select.sizes import BIN_BYTES, BINS

_DIGIT_BITS = BINS.bit_length() - 1


class Bin(NamedTuple):
    """The bin that holds the cutoff: `wanted` of its `size` scores are winners."""

    index: Int32
    wanted: Int32
    size: Int32


def bins_per_thread(context: Context) -> int:
    return BINS // context.group.threads


def own_bins(context: Context) -> Array:
    return context.histogram.at(_first_own_bin(context))


def clear(context: Context) -> None:
    own_bins(context).store_words(0, [0] * bins_per_thread(context))


def increment(context: Context, bin_offset: Int32) -> None:
    context.histogram.viewed(1).increment(bin_offset)


def offset_if(counted: Boolean, bin_offset: Int32) -> Int32:
    """A predicated atomic would cost a branch, so what is not counted goes to a word past the bins."""
    return ptx.choose(counted, bin_offset, BINS * BIN_BYTES)


def digit_shift(lowest: Int32, highest: Int32) -> Int32:
    """The least shift of `key - lowest` that fits every key of the range into the histogram."""
    return cutlass.max(ptx.top_bit(highest - lowest) - (_DIGIT_BITS - 1), 0)


@cute.jit
def find_bin(context: Context, rank: Int32) -> Bin:
    """The bin of the `rank`-th highest of the scores counted, which must exist. It clears the histogram.

    All threads call it. It starts and ends with a sync.
    """
    group = context.group
    group.sync()
    sizes = own_bins(context).load_words(0, bins_per_thread(context))
    clear(context)
    total = sum(sizes[1:], sizes[0])
    wanted = rank - group.exclusive_scan(total)
    if (wanted > 0) & (wanted <= total):
        context.found_bin.store_words(0, [*_walk_down(sizes, _first_own_bin(context), wanted), 0])
    group.sync()
    return Bin(*context.found_bin.load_words(0, 4)[:3])


def _first_own_bin(context: Context) -> Int32:
    """Thread 0 owns the highest bins, so that a scan over the threads counts the higher scores."""
    return (context.group.threads - 1 - context.group.thread) * bins_per_thread(context)


def _walk_down(sizes: list[Int32], first_bin: Int32, wanted: Int32) -> Bin:
    """From a thread's highest bin to the one that holds its `wanted`-th score, without a branch."""
    index, size = first_bin + len(sizes) - 1, sizes[-1]
    for next_size in reversed(sizes[:-1]):
        lies_lower = wanted > size
        index, wanted = index - Int32(lies_lower), ptx.choose(lies_lower, wanted - size, wanted)
        size = ptx.choose(lies_lower, next_size, size)
    return Bin(index, wanted, size)
