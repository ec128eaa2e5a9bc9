"""When more scores pass than a list holds, it keeps its best k, and the sieve goes on with the lowest as its threshold.

No score that is dropped could have won, and none is read twice but for the tiles that were in flight.
"""

from dataclasses import replace
from functools import partial

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from dsa_indexer.kernels.primitives import ptx
from dsa_indexer.kernels.select import selector
from dsa_indexer.kernels.select.candidates import Candidates
from dsa_indexer.kernels.select.sizes import CANDIDATE_BYTES
from dsa_indexer.kernels.top_k import sieve, team
from dsa_indexer.kernels.top_k.block import Block
from dsa_indexer.kernels.top_k.row import Row
from dsa_indexer.kernels.top_k.stream import TILE_VECTORS, Stream
from dsa_indexer.kernels.top_k.threshold import Threshold


@cute.jit
def finish_sieving(stream: Stream, candidates: Candidates, k: Int32) -> Int32:
    """Goes on from the stream's `stop`, and gives the leader the size of its list. Otherwise as `sieve.collect`."""
    block, shared, stop = stream.block, stream.block.shared, stream.stop
    most = ptx.choose(block.team_size > 1, k, candidates.capacity)  # blocks drop candidates faster than their leader
    count = shared.candidate_count.load()
    while count > most:
        size = ptx.choose(count > candidates.capacity, shared.filled.load(), count)
        ptx.do("cp.async.wait_all;")
        block.group.sync()  # the ring is free
        shared.candidate_count.store(0, k, when=block.group.thread == 0)
        _keep_best(block, candidates, k, size)
        rest = replace(stream, stop=stop)
        rest.open()
        stop = sieve.drain(rest, candidates, _threshold_at(selector.cutoff(block.selector), stream.row))
        block.group.sync()
        count = shared.candidate_count.load()
    if cutlass.const_expr(block.config.clustered):  # noqa: SIM102 - one test is static and one is not
        if block.team_size > 1:
            count = team.merge_in_rounds(block, candidates, k, partial(_keep_best, block, candidates, k))
    return count


def _keep_best(block: Block, candidates: Candidates, k: Int32, size: Int32) -> None:
    scratch = block.shared.arena.at(block.config.arena_bytes - block.config.max_k * CANDIDATE_BYTES)
    selector.keep_best(block.selector, candidates.holding(size), k, scratch)


def _threshold_at(cutoff: selector.Cutoff, row: Row) -> Threshold:
    """A cutoff in the head counts as one in the first tile, which lets more ties pass and no fewer."""
    in_body = cutlass.max((cutoff.tie_key ^ row.tie_flip) - row.vector_column(Int32(0)), 0)
    return Threshold(cutoff.key, tie_vector=ptx.divide(in_body, row.per_vector) & -TILE_VECTORS)
