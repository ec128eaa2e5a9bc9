"""Divides the work among the blocks by the live windows, with no planning call and no memory between blocks.

Lay the row tiles' key tiles end to end, and cut that line into equal shares. Every block measures the whole line
and keeps the pieces in its own share, so one row is spread over the GPU as evenly as thousands are. If each row names
its own request, the row tiles too are found here, since only the device knows which neighbours share their keys.

Another kernel may hold a few SMs, as NCCL's do, and a whole share that waited for one would double the time. So in a
long launch the last few SMs' shares are cut up among many small blocks, which run wherever there is room.

Several row tiles may read the same keys: those of one prefill, or requests with a common prefix. L2 serves them only if
they do so at about the same time. So a block orders a long share to reach key tile `t` after `t % share` steps.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32

from dsa_indexer.kernels.primitives import ptx, tables, warp
from dsa_indexer.kernels.primitives.warp import LANES
from dsa_indexer.kernels.primitives.windows import window
from dsa_indexer.kernels.score.block import ScoreBlock, ScoreParams, Tiling
from dsa_indexer.kernels.score.config import ScoreConfig

SPARE_SMS = 4  # whose shares are cut up
SMALL_SHARES = 8 * SPARE_SMS  # so an SM that another kernel holds delays the end by an eighth at most
_ITEMS_PER_START = 2  # starting a block takes about as long as beginning so many work items
_LEAST_SHARE_TO_ALIGN = 256  # in key tiles. A smaller one would not pay for a second work item.


class WorkItem(NamedTuple):
    """A row tile, with a run of its key tiles. The first column is that of a tile; the end may lie within one."""

    first_row: Int32
    end_row: Int32
    first_column: Int32
    end_column: Int32


State = TypeVar("State")
# Takes `visit` and a state, and calls `state = visit(item, state)` on each work item. Every warp gets the same ones.
Schedule = Callable[[Callable[[WorkItem, Any], Any], Any], None]


@cute.jit
def take_share(block: ScoreBlock, params: ScoreParams) -> None:
    """List this block's work items. All threads call it, a few for each row tile, and it ends synchronised."""
    config = block.config
    tiling = params.tiling
    wave, place = tables.divide(Int32(cute.arch.block_idx()[0]), tiling.blocks_per_wave)
    within_wave = block.thread >> tiling.measuring_shift
    row_tile = wave * tiling.row_tiles_per_wave + within_wave
    exists = (within_wave < tiling.row_tiles_per_wave) & (row_tile < tiling.row_tiles)
    first_row, end_row = _rows_of(config, tiling, row_tile, exists)
    if cutlass.const_expr(config.paged):  # noqa: SIM102 - one test is static and one is not
        if tiling.finds_runs != 0:
            first_row = ptx.choose(exists, first_row, tiling.first_row)
            end_row = _end_of_run(block, params, first_row, exists)

    start, end = _cover_windows(block, params, first_row, end_row)
    start, end = sampled_window(config, start, end)
    first_tile = ptx.divide(start, config.tile_keys)
    tiles = cutlass.max(ptx.divide(end + config.tile_keys - 1, config.tile_keys) - first_tile, 0)

    cost_so_far, total = _scan(block, ptx.choose(tiles > 0, tiling.item_cost + tiles, 0))
    share_start, share = _share_of(tiling, place, total)
    share_start -= cost_so_far - tiles  # counted from this row tile's first key tile
    first, last = cutlass.max(share_start, 0), cutlass.min(share_start + share, tiles)
    if first < last:
        end_column = cutlass.min((first_tile + last) * config.tile_keys, end)
        item = WorkItem(first_row, end_row, (first_tile + first) * config.tile_keys, end_column)
        if (last - first == share) & (share >= _LEAST_SHARE_TO_ALIGN):
            aligned = ptx.divide(first_tile + last - 1, share) * share * config.tile_keys
            if aligned > item.first_column:
                _list_item(block, item._replace(end_column=aligned))
            item = item._replace(first_column=aligned)
        _list_item(block, item)
    cute.arch.sync_threads()


def _list_item(block: ScoreBlock, item: WorkItem) -> None:
    block.shared.items.store_words(len(item) * block.shared.item_count.fetch_increment(), list(item))


def _rows_of(config: ScoreConfig, tiling: Tiling, row_tile: Int32, exists: Boolean) -> tuple[Int32, Int32]:
    """Return a row tile's first row and its end. A request's last one may be short."""
    tile_rows = tiling.query_tiles * config.query_tile_rows
    request, within_request = tables.divide(row_tile, tiling.row_tiles_per_request)
    first_row = tiling.first_row + request * tiling.rows_per_request + within_request * tile_rows
    rows = cutlass.min(tile_rows, tiling.rows_per_request - within_request * tile_rows)
    return first_row, first_row + ptx.choose(exists, rows, 0)


def _end_of_run(block: ScoreBlock, params: ScoreParams, row: Int32, exists: Boolean) -> Int32:
    """Cut a warp's rows, one in each lane, into row tiles that lie within runs of one request.

    Return the end of the row tile that begins at this lane's row, or that row itself if none does.
    """
    tile_rows = params.tiling.query_tiles * block.config.query_tile_rows
    named = tables.table_row(params.keys.requests, row)
    begins_run = (named != cute.arch.shuffle_sync_up(named, 1)) | (block.lane == 0) | ~exists
    up_to_here = ptx.low_bits(block.lane + 1)
    within_run = block.lane - ptx.top_bit(warp.ballot(begins_run) & up_to_here)
    begins_tile = (within_run & (tile_rows - 1)) == 0
    later_tiles = warp.ballot(begins_tile) & ~up_to_here
    next_lane = ptx.popcount((later_tiles - 1) & ~later_tiles)  # the lowest of them, or 32
    return row + ptx.choose(begins_tile & exists, next_lane - block.lane, 0)


@cute.jit
def _cover_windows(block: ScoreBlock, params: ScoreParams, first_row: Int32, end_row: Int32) -> tuple[Int32, Int32]:
    """Find the shortest run of columns that covers a row tile's wanted windows. Only its first lane gets any."""
    lanes = Int32(1) << params.tiling.measuring_shift
    member = block.lane & (lanes - 1)
    start, end = params.windows.cols, Int32(0)
    for row in cutlass.range(first_row + member, end_row, lanes, unroll=1):
        own_start, own_end = window(params.windows, row)
        if (own_end - own_start >= params.min_length) & (own_end - own_start <= params.max_length):
            start, end = cutlass.min(start, own_start), cutlass.max(end, own_end)
    for step in cutlass.range(params.tiling.measuring_shift, unroll=1):
        start = cutlass.min(start, cute.arch.shuffle_sync_bfly(start, Int32(1) << step))
        end = cutlass.max(end, cute.arch.shuffle_sync_bfly(end, Int32(1) << step))
    return ptx.choose(member == 0, start, params.windows.cols), ptx.choose(member == 0, end, 0)


def _share_of(tiling: Tiling, place: Int32, total: Int32) -> tuple[Int32, Int32]:
    """Return where a block's share of the line begins, and its size. Each small one has a block's start to pay for."""
    starting_cost = (tiling.blocks_per_wave.divisor - tiling.whole_shares) * _ITEMS_PER_START * tiling.item_cost
    whole, _ = tables.divide(total + starting_cost + tiling.sms.divisor - 1, tiling.sms)
    left = cutlass.max(total - tiling.whole_shares * whole, 0)
    small = ptx.divide(left + SMALL_SHARES - 1, SMALL_SHARES)
    small_before = place - tiling.whole_shares
    start = ptx.choose(small_before < 0, place * whole, tiling.whole_shares * whole + small_before * small)
    return start, ptx.choose(small_before < 0, whole, small)


@cute.jit
def own_share(block: ScoreBlock, visit: Callable[[WorkItem, State], State], state: State) -> None:
    """Visit the work items that `take_share` has listed. This is the usual `Schedule`.

    The last goes first, since that is the one which begins at its row tile's first key tile or at an aligned one.
    """
    words = len(WorkItem._fields)
    left = warp.uniform(block.shared.item_count.load())
    while left > 0:
        left -= 1
        state = visit(WorkItem(*map(warp.uniform, block.shared.items.load_words(words * left, words))), state)


def _scan(block: ScoreBlock, value: Int32) -> tuple[Int32, Int32]:
    """Return the sum up to and including this thread, and the block's total, for the price of one barrier."""
    within_warp = warp.inclusive_scan(value)
    block.shared.warp_sums.store(block.warp, within_warp, when=block.lane == LANES - 1)
    cute.arch.sync_threads()
    sums = block.shared.warp_sums.load(block.lane, when=block.lane < block.config.warps)
    return within_warp + warp.reduce("add", ptx.choose(block.lane < block.warp, sums, 0)), warp.reduce("add", sums)


# A sample takes one key from every run of `sparsity` columns, and a sampling scorer's columns number these runs. With a
# sparsity of 1 nothing changes.


def sampled_column(config: ScoreConfig, run: Int32) -> Int32:
    """Return the column that is sampled from a run. It is scattered, so no period in the scores can mislead."""
    return run if config.sparsity == 1 else run * config.sparsity + ptx.scatter(run, config.sparsity)


def sampled_window(config: ScoreConfig, start: Int32, end: Int32) -> tuple[Int32, Int32]:
    """Return the first and the end of the runs that lie wholly in a window."""
    if config.sparsity == 1:
        return start, end
    last = ptx.divide(end, config.sparsity)
    return cutlass.min(ptx.divide(start + config.sparsity - 1, config.sparsity), last), last
