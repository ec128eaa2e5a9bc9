"""The kernel as a list of its phases. A row's live length, not the buffer's width, chooses its path."""

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from dsa_indexer.kernels import histogram, ordering, output, reread, run, selector, sieve
from dsa_indexer.kernels.arguments import Inputs, Outputs, locate_row
from dsa_indexer.kernels.block import Block
from dsa_indexer.kernels.candidates import Candidates
from dsa_indexer.kernels.memory import Array
from dsa_indexer.kernels.row import Row, Stream
from dsa_indexer.kernels.sample import Sample, corrected_rank
from dsa_indexer.kernels.threshold import Threshold
from dsa_indexer.ops.top_k.plan import PATHS, Config


@cute.kernel
def top_k(config: cutlass.Constexpr[Config], inputs: Inputs, outputs: Outputs) -> None:
    block = Block.current(config)
    histogram.clear(block)
    if cutlass.const_expr(config.limits.has_sm90_instructions):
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
        _let_next_kernel_start(block)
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
        _let_next_kernel_start(block)
    selector.select(whole_row, key, inputs.k)


@cute.jit
def _select_from_long_row(block: Block, row: Row, inputs: Inputs, outputs: Outputs) -> None:
    """Every block of the team finds the same threshold and sieves its share of the row. The leader selects."""
    _let_next_kernel_start(block)
    k, candidates = inputs.k, Candidates.empty(block, row, inputs.scratch)
    room, rank = candidates.room(row), Sample.of(block, row).safe_rank(k)
    threshold, passed = _sieve_by_guess(Stream(block, row, last_use=True), candidates, rank)
    _count_path(block, inputs, "first_guess")
    if cutlass.const_expr(block.config.guesses_twice):  # noqa: SIM102 - one test is static and one is not
        if (passed < k) | (passed > room):
            sieve.release(block)
            second_rank = corrected_rank(rank, passed, k, room)
            threshold, passed = _sieve_by_guess(Stream(block, row.afresh()), candidates, second_rank)
            _count_path(block, inputs, "second_guess")
    if (passed < k) | (passed > room):
        sieve.release(block)
        threshold, passed = _sieve_with_certainty(block, row.afresh(), candidates, k)
        _count_path(block, inputs, "reread")
    _count_path(block, inputs, "spill", when=passed + row.edges > candidates.near_capacity)
    if block.leads:
        output.prefetch_pages(block, row, outputs)
        selector.select_candidates(candidates.holding(passed + row.edges), threshold, k)
        if inputs.deterministic != 0:
            ordering.sort_winners(block, row, k)
    if cutlass.const_expr(block.config.clustered):
        sieve.release(block)


def _let_next_kernel_start(block: Block) -> None:
    if block.config.limits.has_sm90_instructions:
        cute.arch.griddepcontrol_launch_dependents()


def _count_path(block: Block, inputs: Inputs, path: str, when: cutlass.Boolean | bool = True) -> None:
    if block.config.counts_paths:
        counter = Array(inputs.scratch, 4, "global").at(PATHS.index(path))
        counter.fetch_add(1, when=(block.thread == 0) & (block.rank == 0) & when)


def _sieve_by_guess(stream: Stream, candidates: Candidates, rank: Int32) -> tuple[Threshold, Int32]:
    block, row = stream.block, stream.row
    sample = Sample.of(block, row)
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
