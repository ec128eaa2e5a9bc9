"""The kernel as a list of its phases. A row's live length, not the buffer's width, chooses its path."""

from functools import partial

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32

from dsa_indexer.kernels.primitives import ptx
from dsa_indexer.kernels.primitives.memory import Array
from dsa_indexer.kernels.select import histogram, ordering, selector
from dsa_indexer.kernels.select.candidates import Candidates
from dsa_indexer.kernels.top_k import output, overflow, probe, resident, sharing, sieve, team
from dsa_indexer.kernels.top_k.arguments import Inputs, Outputs
from dsa_indexer.kernels.top_k.block import Block
from dsa_indexer.kernels.top_k.config import MAX_COLS, PATHS, Config
from dsa_indexer.kernels.top_k.row import Row
from dsa_indexer.kernels.top_k.sample import Sample
from dsa_indexer.kernels.top_k.stream import Stream
from dsa_indexer.kernels.top_k.threshold import Threshold
from dsa_indexer.kernels.top_k.winners import Winners

_RANK_GROWTH = 8  # after a guess that was too high. One that is too low costs far less than another read.


@cute.kernel
def top_k(config: cutlass.Constexpr[Config], inputs: Inputs, outputs: Outputs) -> None:
    block = Block.current(config)
    histogram.clear(block.selector)  # every path syncs before it counts
    if cutlass.const_expr(config.limits.has_sm90_instructions):
        cute.arch.griddepcontrol_wait()  # up to here the kernel may overlap the one before it
    rows_at_a_time = inputs.rows_per_team if cutlass.const_expr(config.clustered) else 1
    index = inputs.rows - 1 - block.team * rows_at_a_time  # last rows first: under a causal mask they are the longest
    while index >= 0:
        if cutlass.const_expr(config.clustered):
            _take_rows_together(block, index, inputs, outputs)
        else:
            _take_row(block, Row.locate(inputs, index, config.item_bytes), inputs, outputs)
        index -= block.teams * rows_at_a_time
        if index >= 0:
            block.group.sync()  # the next row overwrites the winners


@cute.jit
def _take_rows_together(block: Block, last: Int32, inputs: Inputs, outputs: Outputs) -> None:
    shared = sharing.shared_rows(block, inputs, last)
    own = sharing.own_row(block, inputs, last, shared)
    while shared != 0:
        row = Row.locate(inputs, last - ptx.top_bit(shared), block.config.item_bytes)
        _count_path(block, inputs, "shared")
        _select_from_long_row(block, row, inputs, outputs)
        if block.leads:
            output.write_row(_winners(block, row), row, inputs.k, outputs)
        shared ^= 1 << last - row.index
        block.group.sync()
    if own >= 0:
        _take_row(block.alone(), Row.locate(inputs, own, block.config.item_bytes), inputs, outputs)


@cute.jit
def _take_row(block: Block, row: Row, inputs: Inputs, outputs: Outputs) -> None:
    if row.skew + row.length > block.config.resident_capacity:
        _select_from_long_row(block, row, inputs, outputs)
    elif row.length > inputs.k:
        _select_from_short_row(block, row, inputs, outputs)
    else:
        output.list_window(_winners(block, row), row, inputs.k)
    _let_next_kernel_start(block)
    output.write_row(_winners(block, row), row, inputs.k, outputs)


def _select_from_short_row(block: Block, row: Row, inputs: Inputs, outputs: Outputs) -> None:
    """The block reads the row once, into shared memory. Its winners come out ascending."""
    probe.fetch(block, row)
    whole_row = resident.fetch_whole(block, row)
    output.prefetch_pages(block.group, row, outputs.paging)
    coarse_key = probe.fit_and_await_pool(block, later_commits=0).reaching_lower(when=5 * inputs.k > 3 * row.length)
    # The next kernel's blocks go to whichever SMs have space when they are let in. Beside many small blocks, or where
    # a cluster's idle blocks have left, they would land unevenly, so there they wait until the output stage.
    if block.config.blocks_per_sm <= 4 and not block.config.clustered:
        _let_next_kernel_start(block)
    selector.select(block.selector, whole_row, coarse_key, inputs.k, block.shared.winners)


@cute.jit
def _select_from_long_row(block: Block, row: Row, inputs: Inputs, outputs: Outputs) -> None:
    """Every block of the team finds the same threshold and sieves its share of the row. The leader selects.

    What passes a threshold is the body's best. So if at least k scores passed, they include every winner.
    """
    _let_next_kernel_start(block)
    k, candidates = inputs.k, sieve.empty_list(block, row, inputs.scratch)
    rank = Sample.of(block, row).safe_rank(k)
    threshold, count, stop = _guess_and_sieve(Stream(block, row, last_use=True), candidates, rank)
    _count_path(block, inputs, "first_guess")

    while count - row.edges < k:
        team.release(block)
        rank = _RANK_GROWTH * (rank + 1) if cutlass.const_expr(block.config.guesses_twice) else Int32(MAX_COLS)
        threshold, count, stop = _guess_and_sieve(Stream(block, row.opaque()), candidates, rank)
        _count_path(block, inputs, "further_guess")

    if count > candidates.capacity:
        team.release(block)
        count = overflow.finish_sieving(Stream(block, row.opaque(), stop=stop), candidates, k)
        threshold = Threshold(Int32(0), row.tie_flip)  # no plateau is known any more
        _count_path(block, inputs, "overflow")

    _count_path(block, inputs, "spill", when=count > candidates.shared_capacity)
    if block.leads:
        output.prefetch_pages(block.group, row, outputs.paging)
        winners = block.shared.winners
        plateau = selector.Plateau(likely=threshold.tie_vector != row.tie_flip, key=threshold.key)
        selector.select_candidates(block.selector, candidates.holding(count), k, winners, plateau)
        if inputs.deterministic != 0:
            _sort_winners(block, row, k)
    if cutlass.const_expr(block.has_peers):
        team.release(block)


def _guess_and_sieve(stream: Stream, candidates: Candidates, rank: Int32) -> sieve.Outcome:
    """With the sample's score of `rank` as the threshold."""
    block, sample = stream.block, Sample.of(stream.block, stream.row)
    probe.fetch(block, stream.row)
    scores = sample.fetch()
    sieve.begin(stream)  # the first tiles arrive while the sample is ranked
    threshold = sample.guess(scores, probe.fit_and_await_pool(block, later_commits=block.config.stages), rank)
    return sieve.collect(stream, candidates, threshold)


def _sort_winners(block: Block, row: Row, k: Int32) -> None:
    config, shared = block.config, block.shared
    if config.clustered and config.max_k > 2048:  # ptxas (12.9, 13.4) would spill to keep the row's derived values
        row = row.opaque()
    ordering.sort_winners(block.group, shared.winners, k, config.max_k, row.start, row.length, scratch=shared.arena)


def _winners(block: Block, row: Row) -> Winners:
    return Winners(block.group, block.shared.winners, block.config.max_k, block.format, partial(_read_again, row))


def _read_again(row: Row, slot: Int32, column: Int32) -> Int32:
    """From the row itself, so that a NaN keeps its bits."""
    return row.scores.load(column, when=column >= 0)


def _let_next_kernel_start(block: Block) -> None:
    if block.config.limits.has_sm90_instructions:
        cute.arch.griddepcontrol_launch_dependents()


def _count_path(block: Block, inputs: Inputs, path: str, when: Boolean | bool = True) -> None:
    if block.config.counts_paths:
        counter = Array(inputs.scratch, 4, "global").at(PATHS.index(path))
        counter.fetch_add(1, when=(block.group.thread == 0) & (block.cluster_rank == 0) & when)
