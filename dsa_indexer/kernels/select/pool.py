"""What the selector chooses from. A pool deals its items, each a score and a column, out to a group's threads.

A thread has up to 32 items, and keeps any set of them as a mask in one register. It takes them in batches of 8.
"""

from collections.abc import Callable
from typing import ClassVar, Protocol, TypeVar

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from dsa_indexer.kernels.primitives import ptx
from dsa_indexer.kernels.primitives.warp import LANES
from dsa_indexer.kernels.select.sizes import ITEMS_PER_BATCH

WHOLE_BATCH = 2**ITEMS_PER_BATCH - 1  # as a mask

State = TypeVar("State")


class Pool(Protocol):
    """Its columns are distinct and not negative."""

    in_column_order: ClassVar[bool]  # whether a thread's columns are consecutive, and follow the lower threads'

    @property
    def tie_flip(self) -> Int32:
        """See keys.py."""

    @property
    def batches(self) -> int:
        """The most that a thread can have: `sizes.batches_for` the pool's capacity."""

    @property
    def present(self) -> Int32:
        """The mask of this thread's items that exist. The others may be read, and hold anything."""

    def scores(self, batch: int) -> list[Float32]: ...

    def columns(self, batch: int) -> list[Int32]: ...

    def item(self, index: Int32) -> tuple[Float32, Int32]:
        """The score and column of one of this thread's items, by its bit in a mask."""


@cute.jit
def fold(
    pool: Pool, mask: Int32, visit: Callable[[int, Int32, State], State], state: State, batch: cutlass.Constexpr = 0
) -> State:
    """The one traversal of a pool: `state = visit(batch, the batch's bits of mask, state)`, up to the mask's last bit.

    The recursion unrolls the batches, so that what they keep stays in registers. It also nests them, so that one
    branch skips all that are left.
    """
    batches = pool.batches
    if mask & (-1 << ITEMS_PER_BATCH * batch) != 0:
        state = visit(batch, (mask >> ITEMS_PER_BATCH * batch) & WHOLE_BATCH, state)
        if cutlass.const_expr(batch + 1 < batches):
            state = fold(pool, mask, visit, state, batch + 1)
    return state


def probe_position(count: Int32, lane: Int32) -> Int32:
    """Evenly spaced below `count`, one a lane. The stride is odd, to miss bank conflicts and periods in the data."""
    return cutlass.min(lane * (cutlass.max(ptx.divide(count, LANES) - 1, 0) | 1), count - 1)
