"""A kernel that nearly always has nothing to do: it mends the lists that got too few scores, or too many.

One block scores such a row again, with no threshold. Whenever the list is full it keeps the best k, and goes on.
"""

# mypy: disable-error-code="valid-type"

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, Uint8, Uint32

from dsa_indexer.kernels.index.config import RESCORE_THREADS, IndexConfig
from dsa_indexer.kernels.index.lists import Lists, candidates, count, fetch_pool, own_long_rows, row_of_lane
from dsa_indexer.kernels.primitives import ptx, warp
from dsa_indexer.kernels.primitives.group import Group, GroupStorage, NamedBarrier
from dsa_indexer.kernels.primitives.memory import VECTOR_BYTES, Array, vector_aligned
from dsa_indexer.kernels.primitives.windows import window
from dsa_indexer.kernels.score import kernel
from dsa_indexer.kernels.score.block import ScoreBlock, ScoreParams
from dsa_indexer.kernels.score.epilogue import OwnRow, ScoreVisitor
from dsa_indexer.kernels.score.schedule import State, WorkItem
from dsa_indexer.kernels.score.tiles import KeyMap
from dsa_indexer.kernels.select import radix, selector
from dsa_indexer.kernels.select.context import Context, selector_storage


def storage_of(config: IndexConfig) -> Any:
    """Build the struct of the shared memory that the selector needs, which follows the scorer's."""

    @cute.struct
    class RescoreStorage:
        candidates: vector_aligned(Int64, RESCORE_THREADS)  # the least that a pool may have here
        winners: vector_aligned(Int64, config.max_k)
        selector: selector_storage(RESCORE_THREADS)
        group: GroupStorage

    return RescoreStorage


@dataclass(frozen=True)
class _Keeper:
    """The math warps, as the selector's group."""

    context: Context
    candidates: Array
    winners: Array

    @staticmethod
    def of(config: IndexConfig, block: ScoreBlock) -> "_Keeper":
        address = block.shared.arena.at(block.config.shared_bytes).address
        pointer = cute.make_ptr(Uint8, address, cutlass.AddressSpace.smem, assumed_align=VECTOR_BYTES)
        storage = storage_of(config)(pointer)
        group = Group.of(RESCORE_THREADS, block.thread, NamedBarrier.RESCORE_SELECTOR, storage.group)
        context = Context.of(group, storage.selector)
        return _Keeper(context, Array.of(storage.candidates), Array.of(storage.winners))


class _Piece(NamedTuple):
    """The columns `[first, last)` of a row whose window begins at `start`. Its list has `kept` candidates so far."""

    row: Int32
    start: Int32
    first: Int32
    last: Int32
    kept: Int32


@dataclass(frozen=True)
class _Current:
    """The piece that is being scored, in registers that the schedule writes and the epilogue reads."""

    words: cute.Tensor

    def set(self, piece: _Piece) -> None:
        for i, word in enumerate(piece):
            self.words[i] = word

    def get(self) -> _Piece:
        return _Piece(*(self.words[i] for i in range(len(_Piece._fields))))


@cute.kernel
def rescore(config: cutlass.Constexpr[IndexConfig], params: ScoreParams, key_map: KeyMap | None, lists: Lists) -> None:
    """Score again each row whose list got too few scores or too many, and leave its best k in the list."""
    block = ScoreBlock.current(config.rescorer)
    kernel.set_up(block, params, key_map)
    has_list = ((own_long_rows(lists, params.windows) >> block.lane) & 1) != 0
    passed = count(lists, row_of_lane(lists, block.lane)).load(when=has_list)
    failed = warp.uniform(warp.ballot(has_list & ((passed < lists.k) | (passed > config.capacity))))
    if failed != 0:
        cute.arch.sync_threads()  # the pipeline is set up, and every warp has read the counts
        current = _Current(cute.make_rmem_tensor(len(_Piece._fields), Int32))
        pieces = partial(_each_piece, config, params, lists, failed, current)
        keep_best = partial(_keep_best, config, _Keeper.of(config, block), lists, current)
        kernel.score_share(block, params, key_map, partial(_append, lists, current), keep_best, pieces)


@cute.jit
def _each_piece(
    config: cutlass.Constexpr[IndexConfig],
    params: ScoreParams,
    lists: Lists,
    failed: Int32,
    current: _Current,
    visit: Callable[[WorkItem, State], State],
    state: State,
) -> None:
    """Visit the failed rows in pieces, as a `Schedule`."""
    while failed != 0:
        lane = ptx.top_bit(failed)
        row = row_of_lane(lists, lane)
        start, end = window(params.windows, row)
        first = warp.uniform(start)
        end = warp.uniform(end)
        kept = Int32(0)
        while first < end:
            last = cutlass.min(first + config.rescore_capacity - kept, end)
            current.set(_Piece(row, start, first, last, kept))
            state = visit(WorkItem(*map(warp.uniform, (row, row + 1, first & -config.scorer.tile_keys, last))), state)
            first = last
            kept = lists.k
        failed ^= 1 << lane


def _append(lists: Lists, current: _Current, row: OwnRow) -> ScoreVisitor:
    """Begin a row's epilogue, which appends every score of the current piece to the list."""
    wanted_row, start, first, last, kept = current.get()
    by_column = candidates(lists, wanted_row).at(kept - first)
    length = ptx.choose(row.live & (row.index == wanted_row), last - first, 0)

    def store(tile_column: Int32, offset: int, score: Float32) -> None:
        column = tile_column + row.first_key + offset
        by_column.store_words(column, [score, column - start], when=Uint32(column - first) < Uint32(length))

    return store


@cute.jit
def _keep_best(config: cutlass.Constexpr[IndexConfig], keeper: _Keeper, lists: Lists, current: _Current) -> None:
    """Cut the list down to its best k, once a piece has been scored."""
    group = keeper.context.group
    row, _, first, last, kept = current.get()
    radix.clear_histogram(keeper.context)
    group.sync()  # the piece is in the list
    size = kept + last - first
    pool = fetch_pool(group, lists, row, size, config.rescore_capacity, keeper.candidates, RESCORE_THREADS)
    selector.keep_best(keeper.context, pool, lists.k, keeper.winners)
    if group.thread < lists.k:  # the pool's first positions are a copy
        candidates(lists, row).store(group.thread, keeper.candidates.load(group.thread))
    count(lists, row).store(0, lists.k, when=group.thread == 0)
