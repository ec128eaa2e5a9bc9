"""The last kernel: a block for each row selects from its list, and writes the outputs as `top_k` does.

Like `top_k`, it lets no later kernel start before those outputs exist.
"""

# mypy: disable-error-code="valid-type"

from functools import partial
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64, Uint8

from dsa_indexer.kernels.index.config import IndexConfig
from dsa_indexer.kernels.index.lists import Lists, count, fetch_pool
from dsa_indexer.kernels.output import write
from dsa_indexer.kernels.output.arguments import Outputs
from dsa_indexer.kernels.output.winners import SLOTS_PER_VECTOR, Winners
from dsa_indexer.kernels.primitives import ptx
from dsa_indexer.kernels.primitives.formats import Format
from dsa_indexer.kernels.primitives.group import Group, GroupStorage
from dsa_indexer.kernels.primitives.memory import Array, dynamic_shared, vector_aligned
from dsa_indexer.kernels.primitives.windows import window
from dsa_indexer.kernels.score.arguments import Inputs
from dsa_indexer.kernels.select import histogram, ordering, selector
from dsa_indexer.kernels.select.context import Context, selector_storage
from dsa_indexer.kernels.select.sizes import CANDIDATE_BYTES, SORT_BYTES_PER_THREAD


class _Row(NamedTuple):
    index: Int32
    start: Int32
    length: Int32


def storage_of(config: IndexConfig) -> Any:
    """The arena holds the candidates, then the sort's bitmap, then the winners' columns."""
    uses = config.shared_capacity * CANDIDATE_BYTES, config.threads * SORT_BYTES_PER_THREAD, 4 * config.max_k

    @cute.struct
    class Storage:
        arena: vector_aligned(Uint8, max(uses))
        best: vector_aligned(Int64, config.max_k)
        selector: selector_storage(config.threads)
        group: GroupStorage

    return Storage


@cute.kernel
def finish(
    config: cutlass.Constexpr[IndexConfig], inputs: Inputs, lists: Lists, deterministic: Int32, outputs: Outputs
) -> None:
    storage, index = dynamic_shared(storage_of(config)), Int32(cute.arch.block_idx()[0])
    group = Group.of(config.threads, Int32(cute.arch.thread_idx()[0]), 0, storage.group)
    context, arena, best = Context.of(group, storage.selector), Array.of(storage.arena), Array.of(storage.best)
    winners = Winners(group, arena.viewed(4), config.max_k, Format("float32"), partial(_score_in, best))
    histogram.clear(context)
    cute.arch.griddepcontrol_wait()

    size, (start, end) = count(lists, index).load(), window(inputs.windows, index)
    row = _Row(index, start, end - start)
    if row.length >= inputs.min_length:
        write.prefetch_pages(group, row, outputs.paging)
        pool = fetch_pool(group, lists, index, size, config.capacity, arena, config.shared_capacity)
        chosen = cutlass.min(row.length, lists.k)
        selector.select_candidates(context, pool, chosen, best)
        if deterministic != 0:
            ordering.sort_winners(group, best, chosen, config.max_k, Int32(0), row.length, scratch=arena)
        _list_columns(winners, best, chosen, start)
    else:
        write.list_window(winners, row, lists.k)
    write.write_row(winners, row, lists.k, outputs)


def _list_columns(winners: Winners, best: Array, chosen: Int32, start: Int32) -> None:
    group = winners.group
    assert winners.max_k % (group.threads * SLOTS_PER_VECTOR) == 0, "every thread takes as many vectors"
    for first in range(0, winners.max_k, group.threads * SLOTS_PER_VECTOR):
        slot = first + group.thread * SLOTS_PER_VECTOR
        columns = best.load_words(slot, 2 * SLOTS_PER_VECTOR)[1::2]
        padded = [ptx.choose(slot + i < chosen, start + column, -1) for i, column in enumerate(columns)]
        winners.columns.store_words(slot, padded)


def _score_in(best: Array, slot: Int32, column: Int32) -> Int32:
    return best.at(slot).viewed(4).load(when=column >= 0)
