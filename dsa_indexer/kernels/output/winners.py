"""A row's winners in shared memory, as any kernel hands them to the output stage, and dropping the masked ones."""

from collections.abc import Callable
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32

from dsa_indexer.kernels.primitives import ptx
from dsa_indexer.kernels.primitives.formats import Format
from dsa_indexer.kernels.primitives.group import Group
from dsa_indexer.kernels.primitives.memory import Array

SLOTS_PER_VECTOR = 4


@dataclass(frozen=True)
class Winners:
    """Each thread of `group` takes a vector of four slots at a time, and always the same ones."""

    group: Group
    columns: Array  # `max_k` of them, where -1 is padding
    max_k: int
    format: Format
    read_score: Callable[[Int32, Int32], Int32]  # its bits, from a slot and its column. For column -1 it reads nothing.

    def score(self, slot: Int32, column: Int32) -> Int32:
        return ptx.choose(column >= 0, self.read_score(slot, column), self.format.negative_infinity)


@cute.jit
def drop_masked(winners: Winners, k: Int32, values: Array) -> Int32:
    """Close the gaps that the winners of -inf leave, keeping the order of the rest, and give their number.

    A score is known by its old slot, so the `values` are written here, unless their address is 0. All threads call it,
    with the group's scan free, and it ends synchronised.
    """
    group, wanted, kept = winners.group, values.address != 0, Int32(0)
    for first in cutlass.range(0, k, group.threads * SLOTS_PER_VECTOR, unroll=1):
        kept += _move_up(winners, first + group.thread * SLOTS_PER_VECTOR, k, kept, values, wanted)
        group.sync()
    for slot in cutlass.range(kept + group.thread, k, group.threads, unroll=1):
        winners.columns.store(slot, -1)
        values.store(slot, winners.format.negative_infinity, when=wanted)
    group.sync()
    return kept


def _move_up(winners: Winners, slot: Int32, k: Int32, kept: Int32, values: Array, wanted: Boolean) -> Int32:
    """A vector for each thread, to follow the `kept` winners before them. Gives how many of all the vectors' stay.

    Winners move to lower slots only, and the scan's barrier lies between the group's loads and its stores.
    """
    loaded = winners.columns.load_words(slot, SLOTS_PER_VECTOR, when=slot < k)
    columns = [ptx.choose(k - slot > i, column, -1) for i, column in enumerate(loaded)]
    scores = [winners.score(slot + i, column) for i, column in enumerate(columns)]
    stays = [score != winners.format.negative_infinity for score in scores]
    new_slot = kept + winners.group.exclusive_scan(sum(map(Int32, stays), Int32(0)))
    for column, score, stay in zip(columns, scores, stays, strict=True):
        winners.columns.store(new_slot, column, when=stay)
        values.store(new_slot, score, when=stay & wanted)
        new_slot += Int32(stay)
    return winners.group.last_total()
