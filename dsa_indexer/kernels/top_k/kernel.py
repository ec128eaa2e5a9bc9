"""The kernel as a list of its phases. A row's live length, not the buffer's width, chooses its path."""

from functools import partial

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from dsa_indexer.kernels.output import write
from dsa_indexer.kernels.output.arguments import Outputs
from dsa_indexer.kernels.output.winners import Winners
from dsa_indexer.kernels.select import histogram, ordering, selector
from dsa_indexer.kernels.select.candidates import Candidates
from dsa_indexer.kernels.top_k import opening, overflow, probe, resident, sharing, sieve, team
from dsa_indexer.kernels.top_k.arguments import Inputs
from dsa_indexer.kernels.top_k.block import Block
from dsa_indexer.kernels.top_k.config import MAX_SKEW, TopKConfig
from dsa_indexer.kernels.top_k.row import Row
from dsa_indexer.kernels.top_k.sample import Sample
from dsa_indexer.kernels.top_k.stream import Stream
from dsa_indexer.kernels.top_k.threshold import Threshold


@cute.kernel
def top_k(
    config: cutlass.Constexpr[TopKConfig], max_cols: cutlass.Constexpr[int], inputs: Inputs, outputs: Outputs
) -> None:
    """Select from every row, with only the code that rows of `max_cols` can reach: see `TopKConfig.widths`.

    It never signals to a programmatic dependent launch, since some kernels read their indices before their own wait.
    """
    block = Block.current(config)
    histogram.clear(block.selector)  # every path syncs before it counts
    if cutlass.const_expr(config.limits.has_sm90_instructions):  # noqa: SIM102 - one test is static and one is not
        if not opening.is_early(block, max_cols, inputs):
            cute.arch.griddepcontrol_wait()  # up to here the kernel may overlap the one before it
    rows_at_a_time = inputs.rows_per_team if cutlass.const_expr(config.clustered) else 1
    last = inputs.rows - 1 - block.team  # last rows first: under a causal mask they are the longest
    while last >= 0:
        if cutlass.const_expr(config.clustered):
            jobs = sharing.jobs_of(block, inputs, last)
            while jobs != 0:
                index, alone, jobs = sharing.next_job(block, jobs, last)
                _take_row(block.alone(when=alone), max_cols, index, inputs, outputs)
                if jobs != 0:
                    block.group.sync()
        else:
            _take_row(block, max_cols, last, inputs, outputs)
        last -= block.teams * rows_at_a_time
        if last >= 0:
            block.group.sync()  # the next row overwrites the winners


@cute.jit
def _take_row(block: Block, max_cols: cutlass.Constexpr[int], index: Int32, inputs: Inputs, outputs: Outputs) -> None:
    if cutlass.const_expr(not block.config.limits.has_sm90_instructions):
        block = block.with_pinned_thread()  # there ptxas (12.9) would spill what it hoists out of the loop over rows
    row, capacity = opening.open_row(block, max_cols, index, inputs), block.config.resident_capacity
    if cutlass.const_expr(max_cols + MAX_SKEW <= capacity):
        _take_short_row(block, row, max_cols, inputs, outputs)
    elif cutlass.const_expr(max_cols <= capacity):
        if row.skew + row.length <= capacity:
            _take_short_row(block, row, max_cols, inputs, outputs)
        else:
            _select_from_short_row(block, row.opaque(), max_cols, inputs, outputs, wraps=True)
            _sort_winners(block, row, inputs)
    elif opening.is_long(block, max_cols, row):
        _select_from_long_row(block, row, inputs, outputs)
    elif block.leads:
        _take_short_row(block, row, max_cols, inputs, outputs)
    if cutlass.const_expr(block.config.clustered):
        row = row.opaque()  # or ptxas (13.4) would spill to keep what the output stage derives from the window
    if block.leads:
        write.write_row(_winners(block, row), row, inputs.k, outputs)


@cute.jit
def _take_short_row(block: Block, row: Row, max_cols: cutlass.Constexpr[int], inputs: Inputs, outputs: Outputs) -> None:
    if row.length > inputs.k:
        _select_from_short_row(block, row, max_cols, inputs, outputs)
    else:
        write.list_window(_winners(block, row), row, inputs.k)


def _select_from_short_row(
    block: Block, row: Row, max_cols: int, inputs: Inputs, outputs: Outputs, wraps: bool = False
) -> None:
    """The leader reads the row once, into shared memory. Its winners come out ascending, unless it `wraps`."""
    whole_row = resident.WholeRow.of(block, row, max_cols).with_edges(wraps)
    write.prefetch_pages(block.group, row, outputs.paging)
    coarse_key = probe.fit_and_await_pool(block, later_commits=0, low_cutoff=5 * inputs.k > 3 * row.length)
    selector.select(block.selector, whole_row, coarse_key, inputs.k, block.shared.winners)


@cute.jit
def _select_from_long_row(block: Block, row: Row, inputs: Inputs, outputs: Outputs) -> None:
    """Every block of the team finds the same threshold and sieves its share of the row. The leader selects.

    What passes a threshold is the body's best. So if at least k scores passed, they include every winner.
    """
    k, candidates = inputs.k, sieve.empty_list(block, row, inputs.scratch)
    aim = k  # the scores that a guess is to let pass
    threshold, count, stop = _guess_and_sieve(Stream(block, row, last_use=True), candidates, aim)
    block.count_path(inputs.scratch, "first_guess")
    block.count_path(inputs.scratch, "shared", when=block.team_size > 1)

    while count - row.edges < k:
        team.release(block)
        stream = Stream(block, row.opaque())
        aim = Sample.of(block, stream.row).next_aim(aim, count - row.edges, k)
        opening.fetch_long(stream)
        threshold, count, stop = _guess_and_sieve(stream, candidates, aim)
        block.count_path(inputs.scratch, "further_guess")

    if count > candidates.capacity:
        team.release(block)
        count = overflow.finish_sieving(Stream(block, row.opaque(), stop=stop), candidates, k)
        threshold = Threshold(Int32(0), row.tie_flip)  # no plateau is known any more
        block.count_path(inputs.scratch, "overflow")

    block.count_path(inputs.scratch, "spill", when=count > candidates.shared_capacity)
    if block.leads:
        write.prefetch_pages(block.group, row, outputs.paging)
        winners = block.shared.winners
        plateau = selector.Plateau(likely=threshold.tie_vector != row.tie_flip, key=threshold.key)
        selector.select_candidates(block.selector, candidates.holding(count), k, winners, plateau)
        _sort_winners(block, row, inputs)
    if cutlass.const_expr(block.config.clustered):
        team.release(block)


def _guess_and_sieve(stream: Stream, candidates: Candidates, aim: Int32) -> sieve.Outcome:
    """After `opening.fetch_long`, with a threshold that at least `aim` scores are likely to pass."""
    block, sample = stream.block, Sample.of(stream.block, stream.row)
    threshold = sample.guess(probe.fit_and_await_pool(block, later_commits=block.config.stages), aim)
    return sieve.collect(stream, candidates, threshold)


@cute.jit
def _sort_winners(block: Block, row: Row, inputs: Inputs) -> None:
    """If the order is to be fixed."""
    config, shared = block.config, block.shared
    if inputs.deterministic != 0:
        own = row.opaque()  # or ptxas (12.9, 13.4) would spill to keep the row's derived values
        ordering.sort_winners(block.group, shared.winners, inputs.k, config.max_k, own.start, own.length, shared.arena)


def _winners(block: Block, row: Row) -> Winners:
    return Winners(block.group, block.shared.winners, block.config.max_k, block.format, partial(_read_again, row))


def _read_again(row: Row, slot: Int32, column: Int32) -> Int32:
    """From the row itself, so that a NaN keeps its bits."""
    return row.scores.load(column, when=column >= 0)
