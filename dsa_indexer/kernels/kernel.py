"""The kernel as a list of its phases. A row's live length, not the buffer's width, chooses its path."""

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from dsa_indexer.kernels import histogram, ordering, output, pools, reread, selector, sieve
from dsa_indexer.kernels.arguments import Inputs, Outputs, locate_row
from dsa_indexer.kernels.block import Block
from dsa_indexer.kernels.keys import CoarseKey
from dsa_indexer.kernels.pools import Candidates
from dsa_indexer.kernels.row import Row, Stream
from dsa_indexer.kernels.sample import Sample
from dsa_indexer.kernels.threshold import Threshold
from dsa_indexer.plan import Config


@cute.kernel
def top_k(config: cutlass.Constexpr[Config], inputs: Inputs, outputs: Outputs) -> None:
    block = Block.current(config)
    team, teams = Int32(cute.arch.block_idx()[0]), Int32(cute.arch.grid_dim()[0])
    if cutlass.const_expr(config.clustered):
        team, teams = Int32(cute.arch.cluster_idx()[0]), Int32(cute.arch.cluster_dim()[0])
    histogram.clear(block)
    cute.arch.griddepcontrol_wait()  # up to here the kernel may overlap the one before it
    # The next kernel's blocks take whatever room is free when they are let in. Many small ones would land unevenly.
    if cutlass.const_expr(config.blocks_per_sm <= 2):
        cute.arch.griddepcontrol_launch_dependents()
    index = inputs.rows - 1 - team  # last rows first: under a causal mask they are the longest
    while index >= 0:
        row = locate_row(inputs, index, config.item_bytes)
        index -= teams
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
    k, sample, stream = inputs.k, Sample.of(block, row), Stream(block, row)
    candidates = Candidates.empty(block, row, inputs.scratch)
    passed = sieve.collect(stream, candidates, _begin_with_guess(stream, sample, sample.safe_rank(k)))
    if _is_bad(passed, k, candidates.room(row)):
        passed = _recover(stream, sample, candidates, k, passed)
    if block.rank == 0:
        pool = candidates.holding(passed + row.edges)
        selector.select(pool, CoarseKey.fit(pool.probe()), k)
        if inputs.deterministic != 0:
            ordering.sort_winners(block, row, k)
    if block.in_team:
        sieve.release(stream)


@cute.jit
def _recover(stream: Stream, sample: Sample, candidates: Candidates, k: Int32, passed: Int32) -> Int32:
    """Sieve again: with a guess corrected by the count, and if that is bad too, with a threshold that is certain."""
    guesses, room = stream.block.config.guesses, candidates.room(stream.row)
    attempt, rank = Int32(1), sample.corrected_rank(sample.safe_rank(k), passed, k, room)
    while _is_bad(passed, k, room) & (attempt <= guesses):
        sieve.release(stream)
        threshold = Threshold(Int32(0), Int32(0))
        if attempt < guesses:
            threshold = _begin_with_guess(stream, sample, rank)
        else:
            threshold = _begin_with_certainty(stream, k, room)
        passed = sieve.collect(stream, candidates, threshold)
        attempt += 1
    return passed


def _is_bad(passed: Int32, k: Int32, room: Int32) -> cutlass.Boolean:
    return (passed < k) | (passed > room)


def _begin_with_guess(stream: Stream, sample: Sample, rank: Int32) -> Threshold:
    block = stream.block
    pools.fetch_probe(block, stream.row)
    sample.fetch()
    sieve.begin(stream)  # the first tiles arrive while the sample is ranked
    return sample.guess(pools.await_run(block, pending=block.config.stages), rank)


def _begin_with_certainty(stream: Stream, k: Int32, room: Int32) -> Threshold:
    threshold = reread.find_threshold(stream, k, room)
    sieve.begin(stream)
    stream.block.sync()
    return threshold
