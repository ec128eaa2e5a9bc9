"""Which of a cluster's rows its blocks share, by their live lengths. Every warp of the cluster finds the same.

A cluster takes one row at a time, and shares it, or else up to one for each block. Then it first sieves those that are
worth sharing, one after the other, and each of the rest goes to one block. The rows are dealt out to the clusters
in turn, since neighbours, such as the drafts of one request, tend to be long together.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32

from dsa_indexer.kernels.primitives import ptx, warp
from dsa_indexer.kernels.primitives.windows import window
from dsa_indexer.kernels.top_k.arguments import Inputs
from dsa_indexer.kernels.top_k.block import Block
from dsa_indexer.kernels.top_k.config import MAX_TEAM_SIZE

assert MAX_TEAM_SIZE <= 16, "the jobs are two masks in one word"


@cute.jit
def jobs_of(block: Block, inputs: Inputs, last: Int32) -> Int32:
    """This block's, among the cluster's rows from `last` down. Bit 16 + l says that it shares the l-th of them, and
    bit l that it takes that row alone. Lane l looks after that row."""
    jobs = Int32(1 << MAX_TEAM_SIZE)
    if inputs.rows_per_team > 1:
        lane, length = block.group.lane, Int32(0)
        row = last - lane * block.teams
        exists = (lane < inputs.rows_per_team) & (row >= 0)
        if exists:
            start, end = window(inputs.windows, row, roughly=True)
            length = end - start
        shared = warp.ballot(length > block.config.resident_capacity)
        if shared != 0:
            shared &= warp.ballot(length > _longest_unshared(block, inputs, length))
        # The leader is the last to get a row of its own, so that it is free to select from the shared ones.
        unshared, turn = warp.ballot(exists) & ~shared, block.team_size - 1 - block.cluster_rank
        jobs = shared << MAX_TEAM_SIZE | unshared & warp.ballot(ptx.popcount(unshared & ptx.low_bits(lane)) == turn)
    return jobs


def next_job(block: Block, jobs: Int32, last: Int32) -> tuple[Int32, Boolean, Int32]:
    """Its row, whether the block takes it alone, and the jobs that are left."""
    bit = ptx.top_bit(jobs)
    return last - (bit & MAX_TEAM_SIZE - 1) * block.teams, bit < MAX_TEAM_SIZE, jobs ^ 1 << bit


@cute.jit
def _longest_unshared(block: Block, inputs: Inputs, length: Int32) -> Int32:
    """Each lane estimates the cluster's time, in scores streamed, if just the rows longer than its own were shared."""
    config = block.config
    time_shared = config.sharing_cost + ptx.divide(length, block.team_size)
    time = length + ptx.choose(length > config.resident_capacity, config.sharing_cost * 4 // 5, 0)  # without the merge
    for lane in cutlass.range(inputs.rows_per_team, unroll=1):
        time += ptx.choose(warp.read_lane(length, lane) > length, warp.read_lane(time_shared, lane), 0)
    return warp.reduce("max", ptx.choose(time == warp.reduce("min", time), length, 0))
