"""Which of a cluster's rows its blocks share, by their live lengths. Every warp of the cluster finds the same.

A cluster takes one row at a time, or up to one for each block. It first sieves the shared ones, one after the other.
Each of the rest then goes to one block. Lane l looks after the row `last - l`, and a set of rows is a mask of lanes.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from dsa_indexer.kernels.primitives import ptx, warp
from dsa_indexer.kernels.primitives.windows import window
from dsa_indexer.kernels.top_k.arguments import Inputs
from dsa_indexer.kernels.top_k.block import Block


@cute.jit
def shared_rows(block: Block, inputs: Inputs, last: Int32) -> Int32:
    """Each is too long for shared memory."""
    lane, length = block.group.lane, Int32(0)
    if (lane < inputs.rows_per_team) & (lane <= last):
        start, end = window(inputs.windows, last - lane)
        length = end - start
    shared = warp.ballot(length > block.config.resident_capacity)
    if (shared != 0) & (inputs.rows_per_team > 1):
        shared &= warp.ballot(length > _longest_unshared(block, inputs, length))
    return shared


@cute.jit
def own_row(block: Block, inputs: Inputs, last: Int32, shared: Int32) -> Int32:
    """Negative for none. The leader comes last, so that it is free to select from the shared rows."""
    lane, turn = block.group.lane, block.team_size - 1 - block.cluster_rank
    unshared = ptx.low_bits(inputs.rows_per_team) & ~shared
    own = unshared & warp.ballot(ptx.popcount(unshared & ptx.low_bits(lane)) == turn)
    return ptx.choose(own != 0, last - ptx.top_bit(own), -1)


@cute.jit
def _longest_unshared(block: Block, inputs: Inputs, length: Int32) -> Int32:
    """Each lane estimates the cluster's time, in scores streamed, if just the rows longer than its own were shared."""
    config = block.config
    time_shared = config.sharing_cost + ptx.divide(length, block.team_size)
    time = length + ptx.choose(length > config.resident_capacity, config.sharing_cost * 4 // 5, 0)  # without the merge
    for lane in cutlass.range(inputs.rows_per_team, unroll=1):
        time += ptx.choose(warp.read_lane(length, lane) > length, warp.read_lane(time_shared, lane), 0)
    return warp.reduce("max", ptx.choose(time == warp.reduce("min", time), length, 0))
