"""The last kernel: it selects from each long row's list, and writes the outputs as `top_k` does."""

# mypy: disable-error-code="valid-type"

from functools import partial
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64, Uint8

from dsa_indexer.kernels.index.config import IndexConfig
from dsa_indexer.kernels.index.lists import Lists, count, fetch_pool, for_each_row, own_long_rows
from dsa_indexer.kernels.output import write
from dsa_indexer.kernels.output.params import OutputParams
from dsa_indexer.kernels.output.write import SLOTS_PER_VECTOR, Winners
from dsa_indexer.kernels.primitives import ptx
from dsa_indexer.kernels.primitives.formats import Format
from dsa_indexer.kernels.primitives.group import Group, GroupStorage, NamedBarrier
from dsa_indexer.kernels.primitives.memory import Array, dynamic_shared, vector_aligned
from dsa_indexer.kernels.primitives.windows import Windows, window
from dsa_indexer.kernels.select import radix, selector, sort
from dsa_indexer.kernels.select.context import Context, selector_storage
from dsa_indexer.kernels.select.sizes import CANDIDATE_BYTES, SORT_BYTES_PER_THREAD


class _ListedRow(NamedTuple):
    index: Int32
    start: Int32
    length: Int32


def storage_of(config: IndexConfig) -> Any:
    """Build the struct of the shared memory. Its arena holds the candidates, the sort's bitmap, then the columns."""
    uses = config.shared_capacity * CANDIDATE_BYTES, config.threads * SORT_BYTES_PER_THREAD, 4 * config.max_k

    @cute.struct
    class FinishStorage:
        arena: vector_aligned(Uint8, max(uses))
        best: vector_aligned(Int64, config.max_k)
        selector: selector_storage(config.threads)
        group: GroupStorage

    return FinishStorage


@cute.kernel
def finish(
    config: cutlass.Constexpr[IndexConfig],
    windows: Windows,
    lists: Lists,
    deterministic: Int32,
    outputs: OutputParams,
    signals: Int32,
) -> None:
    """Select the best k of each long row's list, and write the row's outputs.

    It `signals` only if the next kernel is the call's own, which waits. Others may read the outputs at once.
    """
    storage = dynamic_shared(storage_of(config))
    group = Group.of(config.threads, Int32(cute.arch.thread_idx()[0]), NamedBarrier.BLOCK, storage.group)
    context = Context.of(group, storage.selector)
    arena = Array.of(storage.arena)
    best = Array.of(storage.best)
    radix.clear_histogram(context)
    finish_row = partial(_finish_row, config, context, arena, best, windows, lists, deterministic, outputs)
    for_each_row(lists, own_long_rows(lists, windows, signals != 0), finish_row)


@cute.jit
def _finish_row(
    config: cutlass.Constexpr[IndexConfig],
    context: Context,
    arena: Array,
    best: Array,
    windows: Windows,
    lists: Lists,
    deterministic: Int32,
    outputs: OutputParams,
    index: Int32,
) -> None:
    group = context.group
    size = count(lists, index).load()
    start, end = window(windows, index)
    row = _ListedRow(index, start, end - start)
    write.prefetch_pages(group, row, outputs.paging)
    pool = fetch_pool(group, lists, index, size, config.capacity, arena, config.shared_capacity)
    selector.select_candidates(context, pool, lists.k, best)
    if deterministic != 0:
        sort.sort_winners(group, best, lists.k, config.max_k, Int32(0), row.length, scratch=arena)
    winners = Winners(group, arena.viewed(4), config.max_k, Format("float32"), partial(_score_in, best))
    _list_columns(winners, best, lists.k, start)
    write.write_row(winners, row, lists.k, outputs)
    group.sync()  # the next row overwrites the winners


def _list_columns(winners: Winners, best: Array, k: Int32, start: Int32) -> None:
    """Turn the k best candidates into the winners' columns, and pad the other slots with -1."""
    group = winners.group
    assert winners.max_k % (group.threads * SLOTS_PER_VECTOR) == 0, "every thread takes as many vectors"
    for first in range(0, winners.max_k, group.threads * SLOTS_PER_VECTOR):
        slot = first + group.thread * SLOTS_PER_VECTOR
        columns = best.load_words(slot, 2 * SLOTS_PER_VECTOR)[1::2]
        padded = [ptx.choose(slot + i < k, start + column, -1) for i, column in enumerate(columns)]
        winners.columns.store_words(slot, padded)


def _score_in(best: Array, slot: Int32, column: Int32) -> Int32:
    """Load the bits of the score in a slot, or nothing for padding."""
    return best.at(slot).viewed(4).load(when=column >= 0)
