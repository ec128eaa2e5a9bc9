"""The kernel as a list of its phases. A row's live length, not the buffer's width, chooses its path."""

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from dsa_indexer.kernels import histogram, ordering, output, pools, reread, selector, sieve
from dsa_indexer.kernels.arguments import Inputs, Outputs, locate_row
from dsa_indexer.kernels.block import Block
from dsa_indexer.kernels.pools import Candidates
from dsa_indexer.kernels.row import Row, Stream
from dsa_indexer.kernels.sample import Sample
from dsa_indexer.kernels.threshold import Threshold
from dsa_indexer.plan import Config


@cute.kernel
def top_k(config: cutlass.Constexpr[Config], inputs: Inputs, outputs: Outputs) -> None:
    block = Block.current(config)
    histogram.clear(block)
    cute.arch.griddepcontrol_wait()  # up to here the kernel may overlap the one before it
    # The next kernel's blocks take whatever room is free when they are let in. Many small ones would land unevenly.
    if cutlass.const_expr(config.blocks_per_sm <= 2):
        cute.arch.griddepcontrol_launch_dependents()
    index = inputs.rows - 1 - block.team  # last rows first: under a causal mask they are the longest
    while index >= 0:
        row = locate_row(inputs, index, config.item_bytes)
        index -= block.teams
        output.prefetch_pages(block, row, outputs)
        _list_winners(block, row, inputs)
        if index < 0:
            cute.arch.griddepcontrol_launch_dependents()
        if block.rank == 0:
            output.write_row(block, row, inputs.k, outputs)
        if index >= 0:
            block.sync()


@cute.jit
def _list_winners(block: Block, row: Row, inputs: Inputs) -> None:
    """Fill the leader's `shared.winners`."""
    if row.skew + row.length > block.config.resident_capacity:
        member = block.in_team_for(row.length)
        if member.rank < member.team_size:
            _select_from_long_row(member, row, inputs)
    elif block.rank == 0:
        if row.length > inputs.k:
            _select_from_short_row(block, row, inputs.k)
        else:
            output.list_window(block, row, inputs.k)


def _select_from_short_row(block: Block, row: Row, k: Int32) -> None:
    pools.fetch_probe(block, row)
    whole_row = pools.fetch_whole(block, row)
    selector.select(whole_row, pools.await_run(block, pending=0), k)


@cute.jit
def _select_from_long_row(block: Block, row: Row, inputs: Inputs) -> None:
    """Every block of the team finds the same threshold and sieves its share of the row. The leader selects."""
    k, candidates = inputs.k, Candidates.empty(block, row, inputs.scratch)
    room, rank = candidates.room(row), Sample.of(block, row).safe_rank(k)
    threshold, passed = _sieve_by_guess(block, row, candidates, rank)
    if cutlass.const_expr(block.config.guesses > 1):
        if (passed < k) | (passed > room):
            sieve.release(block)
            threshold, passed = _sieve_by_guess(block, row.afresh(), candidates, Sample.corrected_rank(rank, passed, k, room))
    if (passed < k) | (passed > room):
        sieve.release(block)
        threshold, passed = _sieve_with_certainty(block, row.afresh(), candidates, k)
    if block.rank == 0:
        selector.select_candidates(candidates.holding(passed + row.edges), threshold, k)
        if inputs.deterministic != 0:
            ordering.sort_winners(block, row, k)
    if block.in_team:
        sieve.release(block)


def _sieve_by_guess(block: Block, row: Row, candidates: Candidates, rank: Int32) -> tuple[Threshold, Int32]:
    sample, stream = Sample.of(block, row), Stream(block, row)
    pools.fetch_probe(block, row)
    sample.fetch()
    sieve.begin(stream)  # the first tiles arrive while the sample is ranked
    threshold = sample.guess(pools.await_run(block, pending=block.config.stages), rank)
    return threshold, sieve.collect(stream, candidates, threshold)


def _sieve_with_certainty(block: Block, row: Row, candidates: Candidates, k: Int32) -> tuple[Threshold, Int32]:
    stream = Stream(block, row)
    threshold = reread.find_threshold(stream, k, candidates.room(row))
    sieve.begin(stream)
    block.sync()
    return threshold, sieve.collect(stream, candidates, threshold)
