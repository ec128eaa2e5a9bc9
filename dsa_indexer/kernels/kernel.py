"""The kernel as a list of its phases. A row's live length, not the buffer's width, chooses its path."""

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from dsa_indexer.kernels import histogram, ordering, output, reread, run, selector, sieve
from dsa_indexer.kernels.arguments import Inputs, Outputs, locate_row
from dsa_indexer.kernels.block import Block
from dsa_indexer.kernels.candidates import Candidates
from dsa_indexer.kernels.row import Row, Stream
from dsa_indexer.kernels.sample import Sample, corrected_rank
from dsa_indexer.kernels.threshold import Threshold
from dsa_indexer.plan import Config


@cute.kernel
def top_k(config: cutlass.Constexpr[Config], inputs: Inputs, outputs: Outputs) -> None:
    block = Block.current(config)
    histogram.clear(block)
    cute.arch.griddepcontrol_wait()  # up to here the kernel may overlap the one before it
    index = inputs.rows - 1 - block.team  # last rows first: under a causal mask they are the longest
    while index >= 0:
        row = locate_row(inputs, index, config.item_bytes)
        if row.skew + row.length > config.resident_capacity:
            _select_from_long_row(block, row, inputs, outputs)
        elif block.leads:
            if row.length > inputs.k:
                _select_from_short_row(block, row, inputs, outputs)
            else:
                output.list_window(block, row, inputs.k)
        cute.arch.griddepcontrol_launch_dependents()
        if block.leads:
            output.write_row(block, row, inputs.k, outputs)
        index -= block.teams
        if index >= 0:
            block.sync()


def _select_from_short_row(block: Block, row: Row, inputs: Inputs, outputs: Outputs) -> None:
    """The leader reads the row once, into shared memory. Its winners come out ascending."""
    run.fetch_probe(block, row)
    whole_row = run.fetch_whole(block, row)
    output.prefetch_pages(block, row, outputs)
    key = run.await_arrival(block, pending=0)
    # The next kernel's blocks take whatever room is free once they are let in. If there are many small ones, or if
    # a cluster's idle blocks have left, they would land unevenly, so they wait until the output stage.
    if block.config.blocks_per_sm <= 4 and not block.config.clustered:
        cute.arch.griddepcontrol_launch_dependents()
    selector.select(whole_row, key, inputs.k)


@cute.jit
def _select_from_long_row(block: Block, row: Row, inputs: Inputs, outputs: Outputs) -> None:
    """Every block of the team finds the same threshold and sieves its share of the row. The leader selects."""
    cute.arch.griddepcontrol_launch_dependents()
    k, candidates = inputs.k, Candidates.empty(block, row, inputs.scratch)
    room, rank = candidates.room(row), Sample.of(block, row).safe_rank(k)
    threshold, passed = _sieve_by_guess(block, row, candidates, rank)
    if cutlass.const_expr(block.config.guesses_twice):  # noqa: SIM102 - one test is static and one is not
        if (passed < k) | (passed > room):
            sieve.release(block)
            threshold, passed = _sieve_by_guess(block, row.afresh(), candidates, corrected_rank(rank, passed, k, room))
    if (passed < k) | (passed > room):
        sieve.release(block)
        threshold, passed = _sieve_with_certainty(block, row.afresh(), candidates, k)
    if block.leads:
        output.prefetch_pages(block, row, outputs)
        selector.select_candidates(candidates.holding(passed + row.edges), threshold, k)
        if inputs.deterministic != 0:
            ordering.sort_winners(block, row, k)
    if cutlass.const_expr(block.config.clustered):
        sieve.release(block)


def _sieve_by_guess(block: Block, row: Row, candidates: Candidates, rank: Int32) -> tuple[Threshold, Int32]:
    sample, stream = Sample.of(block, row), Stream(block, row)
    run.fetch_probe(block, row)
    scores = sample.fetch()
    sieve.begin(stream)  # the first tiles arrive while the sample is ranked
    threshold = sample.guess(scores, run.await_arrival(block, pending=block.config.stages), rank)
    return threshold, sieve.collect(stream, candidates, threshold)


def _sieve_with_certainty(block: Block, row: Row, candidates: Candidates, k: Int32) -> tuple[Threshold, Int32]:
    stream = Stream(block, row)
    threshold = reread.find_threshold(stream, k, candidates.room(row))
    sieve.begin(stream)
    block.sync()
    return threshold, sieve.collect(stream, candidates, threshold)
