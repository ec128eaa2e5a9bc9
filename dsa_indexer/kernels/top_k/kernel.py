"""The kernel as a list of its phases. A row's live length, not the buffer's width, chooses its path."""

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from dsa_indexer.kernels.output import write
from dsa_indexer.kernels.output.params import OutputParams
from dsa_indexer.kernels.output.write import Winners
from dsa_indexer.kernels.primitives.dependent_launch import let_next_kernel_start
from dsa_indexer.kernels.select import radix, selector, sort
from dsa_indexer.kernels.select.pool import Candidates
from dsa_indexer.kernels.top_k import cluster, prologue, resident
from dsa_indexer.kernels.top_k.block import TopKBlock, TopKParams
from dsa_indexer.kernels.top_k.config import MAX_SKEW, TopKConfig
from dsa_indexer.kernels.top_k.filter import FilterResult, StreamThreshold, empty_list, filter_row, finish_filtering
from dsa_indexer.kernels.top_k.row import Row
from dsa_indexer.kernels.top_k.sample import Sample
from dsa_indexer.kernels.top_k.stream import Stream


@cute.kernel
def top_k(
    config: cutlass.Constexpr[TopKConfig], max_cols: cutlass.Constexpr[int], params: TopKParams, outputs: OutputParams
) -> None:
    """Select from every row, with only the code that rows of `max_cols` can reach: see `TopKConfig.widths`."""
    block = TopKBlock.current(config)
    radix.clear_histogram(block.selector)  # every path syncs before it counts
    if cutlass.const_expr(config.limits.has_sm90_instructions):
        let_next_kernel_start(params.signals != 0)
        if not prologue.is_early(block, max_cols, params):
            cute.arch.griddepcontrol_wait()  # up to here the kernel may overlap the one before it
    rows_at_a_time = params.rows_per_cluster if cutlass.const_expr(config.clustered) else 1
    last = params.end_row - 1 - block.cluster_index  # last rows first: under a causal mask they are the longest
    while last >= params.first_row:
        if cutlass.const_expr(config.clustered):
            jobs = cluster.jobs_of(block, params, last)
            while jobs != 0:
                index, alone, jobs = cluster.next_job(block, jobs, last)
                _take_row(block.alone(when=alone), max_cols, index, params, outputs)
                if jobs != 0:
                    block.group.sync()
        else:
            _take_row(block, max_cols, last, params, outputs)
        last -= block.clusters * rows_at_a_time
        if last >= params.first_row:
            block.group.sync()  # the next row overwrites the winners


@cute.jit
def _take_row(
    block: TopKBlock, max_cols: cutlass.Constexpr[int], index: Int32, params: TopKParams, outputs: OutputParams
) -> None:
    """Select from one row by the path that its length calls for, and write its outputs."""
    if cutlass.const_expr(not block.config.limits.has_sm90_instructions):
        block = block.with_pinned_thread()  # there ptxas (12.9) would spill what it hoists out of the loop over rows
    row = prologue.open_row(block, max_cols, index, params)
    capacity = block.config.resident_capacity
    if cutlass.const_expr(max_cols + MAX_SKEW <= capacity):
        _take_short_row(block, row, max_cols, params, outputs)
    elif cutlass.const_expr(max_cols <= capacity):
        if row.skew + row.length <= capacity:
            _take_short_row(block, row, max_cols, params, outputs)
        else:
            _select_from_short_row(block, row.opaque(), max_cols, params, outputs, wraps=True)
            _sort_winners(block, row, params)
    elif prologue.is_long(block, max_cols, row):
        _select_from_long_row(block, row, params, outputs)
    elif block.leads:
        _take_short_row(block, row, max_cols, params, outputs)
    if cutlass.const_expr(block.config.clustered):
        row = row.opaque()  # or ptxas (13.4) would spill to keep what the output stage derives from the window
    if (row.length >= 0) & block.leads:
        write.write_row(_winners(block, row), row, params.k, outputs)


@cute.jit
def _take_short_row(
    block: TopKBlock, row: Row, max_cols: cutlass.Constexpr[int], params: TopKParams, outputs: OutputParams
) -> None:
    """Select from a row that fits in shared memory, or just list it if all of it wins."""
    if row.length > params.k:
        _select_from_short_row(block, row, max_cols, params, outputs)
    else:
        write.list_window(_winners(block, row), row, params.k)


def _select_from_short_row(
    block: TopKBlock, row: Row, max_cols: int, params: TopKParams, outputs: OutputParams, wraps: bool = False
) -> None:
    """Select from a row that the leader holds in shared memory. The winners ascend, unless the row `wraps`."""
    whole_row = resident.WholeRow.of(block, row, max_cols).with_edges(wraps)
    write.prefetch_pages(block.group, row, outputs.paging)
    coarse_key = resident.fit_and_await_pool(block, later_commits=0, low_cutoff=5 * params.k > 3 * row.length)
    selector.select(block.selector, whole_row, coarse_key, params.k, block.shared.winners)


@cute.jit
def _select_from_long_row(block: TopKBlock, row: Row, params: TopKParams, outputs: OutputParams) -> None:
    """Select from a row that is streamed: every block of the cluster filters its share, and the leader selects.

    All blocks find the same threshold, and what passes it is the body's best. So if at least k scores passed, they
    include every winner.
    """
    k = params.k
    candidates = empty_list(block, row, params.scratch)
    aim = k  # the scores that a guess is to let pass
    threshold, count, stop = _guess_and_filter(Stream(block, row, last_use=True), candidates, aim)
    block.count_path(params.scratch, "first_guess")
    block.count_path(params.scratch, "shared", when=block.cluster_size > 1)

    while count - row.edges < k:
        cluster.release(block)
        stream = Stream(block, row.opaque())
        aim = Sample.of(block, stream.row).next_aim(aim, count - row.edges, k)
        prologue.fetch_long(stream)
        threshold, count, stop = _guess_and_filter(stream, candidates, aim)
        block.count_path(params.scratch, "further_guess")

    if count > candidates.capacity:
        cluster.release(block)
        count = finish_filtering(Stream(block, row.opaque(), stop=stop), candidates, k)
        threshold = StreamThreshold(Int32(0), row.tie_flip)  # no plateau is known any more
        block.count_path(params.scratch, "overflow")

    block.count_path(params.scratch, "spill", when=count > candidates.shared_capacity)
    if block.leads:
        write.prefetch_pages(block.group, row, outputs.paging)
        winners = block.shared.winners
        plateau = selector.Plateau(likely=threshold.tie_vector != row.tie_flip, key=threshold.key)
        selector.select_candidates(block.selector, candidates.holding(count), k, winners, plateau)
        _sort_winners(block, row, params)
    if cutlass.const_expr(block.config.clustered):
        cluster.release(block)


def _guess_and_filter(stream: Stream, candidates: Candidates, aim: Int32) -> FilterResult:
    """Guess a threshold that at least `aim` scores pass, and filter the row by it. It follows `prologue.fetch_long`."""
    block = stream.block
    sample = Sample.of(block, stream.row)
    threshold = sample.guess(resident.fit_and_await_pool(block, later_commits=block.config.stages), aim)
    return filter_row(stream, candidates, threshold)


@cute.jit
def _sort_winners(block: TopKBlock, row: Row, params: TopKParams) -> None:
    """Sort the winners by column, if the call is deterministic."""
    config = block.config
    shared = block.shared
    if params.deterministic != 0:
        own = row.opaque()  # or ptxas (12.9, 13.4) would spill to keep the row's derived values
        sort.sort_winners(block.group, shared.winners, params.k, config.max_k, own.start, own.length, shared.arena)


def _winners(block: TopKBlock, row: Row) -> Winners:
    """Describe the winners to the output stage, which reads their scores from the row, so a NaN keeps its bits."""

    def read_score(slot: Int32, column: Int32) -> Int32:
        return row.scores.load(column, when=column >= 0)

    return Winners(block.group, block.shared.winners, block.config.max_k, block.format, read_score)
