"""What the selector chooses from. A pool deals its items, each a score and a column, out to a group's threads.

A thread has up to 32 items, and keeps any set of them as a mask in one register. It takes them in batches of 8.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Protocol, TypeVar

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from dsa_indexer.kernels.primitives import ptx
from dsa_indexer.kernels.primitives.formats import Format
from dsa_indexer.kernels.primitives.group import Group
from dsa_indexer.kernels.primitives.memory import Array
from dsa_indexer.kernels.primitives.warp import LANES
from dsa_indexer.kernels.select.sizes import CANDIDATE_BYTES, ITEMS_PER_BATCH, batches_for, require

WHOLE_BATCH = 2**ITEMS_PER_BATCH - 1  # as a mask

State = TypeVar("State")

_SCORE_WORD, _COLUMN_WORD = 0, 1


class Pool(Protocol):
    """The items that a group selects from. Their columns are distinct and not negative."""

    in_column_order: ClassVar[bool]  # whether a thread's columns are consecutive, and follow the lower threads'

    @property
    def tie_flip(self) -> Int32:
        """Return what a column is XORed with to give its tie key: see keys.py."""

    @property
    def batches(self) -> int:
        """Return the most batches that a thread can have, which is `sizes.batches_for` the pool's capacity."""

    @property
    def present(self) -> Int32:
        """Return the mask of this thread's items that exist. The others may be read, and hold anything."""

    def scores(self, batch: int) -> list[Float32]: ...

    def columns(self, batch: int) -> list[Int32]: ...

    def item(self, index: Int32) -> tuple[Float32, Int32]:
        """Return the score and column of one of this thread's items, by its bit in a mask."""


@cute.jit
def fold(
    pool: Pool, mask: Int32, visit: Callable[[int, Int32, State], State], state: State, batch: cutlass.Constexpr = 0
) -> State:
    """Traverse a thread's items up to the last bit of `mask`, by `state = visit(batch, its bits of mask, state)`.

    The recursion unrolls the batches, so that what they keep stays in registers. It also nests them, so that one
    branch skips all that are left.
    """
    batches = pool.batches
    if (mask & (-1 << (ITEMS_PER_BATCH * batch))) != 0:
        state = visit(batch, (mask >> (ITEMS_PER_BATCH * batch)) & WHOLE_BATCH, state)
        if cutlass.const_expr(batch + 1 < batches):
            state = fold(pool, mask, visit, state, batch + 1)
    return state


def probe_position(count: Int32, lane: Int32) -> Int32:
    """Give each lane one of 32 evenly spaced positions below `count`.

    The stride is odd, to miss bank conflicts and periods in the data.
    """
    return cutlass.min(lane * (cutlass.max(ptx.divide(count, LANES) - 1, 0) | 1), count - 1)


@dataclass(frozen=True)
class Candidates:
    """A pool that lists (score bits, column) in any order, such as the scores of a row that passed a threshold.

    It starts in shared memory and may go on in a spill buffer in global memory. The arrangement is striped: thread t
    owns the positions t, t + threads, and so on.
    """

    in_column_order: ClassVar[bool] = False

    group: Group
    format: Format
    tie_flip: Int32
    count: Int32
    shared: Array
    shared_capacity: int
    spill: Array | None  # indexed by position, so it starts `shared_capacity` items before its buffer
    capacity: int

    @staticmethod
    def empty(
        group: Group,
        format: Format,
        tie_flip: Int32,
        shared: Array,
        shared_capacity: int,
        spill: Array | None = None,
        spill_capacity: int = 0,
    ) -> "Candidates":
        require(
            shared_capacity > 0 and shared_capacity % group.threads == 0,
            f"{shared_capacity} candidates in shared memory: each of {group.threads} threads must own as many",
        )
        assert spill.item_bytes == CANDIDATE_BYTES if spill else not spill_capacity, "a spill buffer holds candidates"
        shared = shared.viewed(CANDIDATE_BYTES)
        capacity = shared_capacity + spill_capacity
        return Candidates(group, format, tie_flip, Int32(0), shared, shared_capacity, spill, capacity)

    def holding(self, count: Int32) -> "Candidates":
        """Return the list as it is once `count` positions, at most `capacity`, have been filled."""
        return replace(self, count=count)

    def unspilled(self) -> "Candidates":
        """Return a cheaper view of the list, for positions that are known to lie in shared memory."""
        return replace(self, spill=None, capacity=self.shared_capacity)

    def get(self, position: Int32, when: Boolean | None = None, items: int = 1) -> list[Int32]:
        """Load the words of one item, or of two from an even position."""
        first, *others = (array.load_words(position, 2 * items, here) for array, here in self._places(position, when))
        return [a | b for a, b in zip(first, others[0], strict=True)] if others else first  # the wrong place gives 0

    def put(self, position: Int32, words: list[Int32], when: Boolean | None = None) -> None:
        """Store an item at a position.

        With a spill buffer, nothing is stored past the capacity. Without one, the caller must stay within it.
        """
        for array, here in self._places(position, when):
            array.store_words(position, words, here)

    def probe(self) -> Float32:
        """Load evenly spaced scores, one a lane, the same in every warp."""
        position = probe_position(cutlass.min(self.count, self.shared_capacity), self.group.lane)
        return self.format.decode_one(self.unspilled().get(position)[_SCORE_WORD])

    @property
    def batches(self) -> int:
        return batches_for(self.capacity, self.group.threads)

    @property
    def present(self) -> Int32:
        return ptx.low_bits(ptx.divide(self.count - self.group.thread + self.group.threads - 1, self.group.threads))

    def scores(self, batch: int) -> list[Float32]:
        return [self.format.decode_one(bits) for bits in self._batch_words(batch, _SCORE_WORD)]

    def columns(self, batch: int) -> list[Int32]:
        return self._batch_words(batch, _COLUMN_WORD)

    def item(self, index: Int32) -> tuple[Float32, Int32]:
        bits, column = self.get(self.group.thread + index * self.group.threads)
        return self.format.decode_one(bits), column

    def _places(self, position: Int32, when: Boolean | None) -> list[tuple[Array, Boolean | None]]:
        """List each array that may hold `position`, with the predicate of an access to it."""
        if self.spill is None:
            return [(self.shared, when)]
        spilled = (position >= self.shared_capacity) & (position < self.capacity)
        places = [(self.shared, position < self.shared_capacity), (self.spill, spilled)]
        return [(array, here if when is None else here & when) for array, here in places]

    def _batch_words(self, batch: int, word: int) -> list[Int32]:
        """Load one word of each item of a batch.

        All threads own as many positions in shared memory, so where an item lies is known when compiling.
        """
        thread = self.group.thread
        words = []
        for index in range(batch * ITEMS_PER_BATCH, (batch + 1) * ITEMS_PER_BATCH):
            first = index * self.group.threads  # thread 0's position
            if first < self.shared_capacity:
                words.append(self.shared.at(thread).at(first).viewed(4).load(word))
            elif self.spill is not None:
                words.append(self.spill.at(thread).at(first).viewed(4).load(word, when=self.count - thread > first))
            else:
                words.append(Int32(0))
        return words
