"""What the selector chooses from. A pool deals its entries out to the block's threads, at most 32 to each.

A thread takes its entries in steps of 8, and keeps any set of them as a mask of 32 bits.
"""

from collections.abc import Callable
from typing import ClassVar, Protocol, TypeVar

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from dsa_indexer.kernels import ptx
from dsa_indexer.kernels.block import Block
from dsa_indexer.kernels.warp import LANES
from dsa_indexer.ops.top_k.plan import STEP

State = TypeVar("State")


class Pool(Protocol):
    in_column_order: ClassVar[bool]  # whether columns ascend with the thread, and then with the bit

    @property
    def block(self) -> Block: ...

    @property
    def tie_flip(self) -> Int32: ...

    @property
    def capacity(self) -> int: ...

    @property
    def present(self) -> Int32:
        """The lane predicates: the mask of this thread's entries that exist. The other places hold anything."""

    def scores(self, step: int) -> list[Float32]: ...

    def columns(self, step: int) -> list[Int32]: ...

    def entry(self, bit: Int32) -> tuple[Float32, Int32]:
        """The score and column of one of this thread's entries."""


def steps(pool: Pool) -> int:
    """The most steps that a thread can have."""
    return -(-pool.capacity // (STEP * pool.block.threads))


def fold(pool: Pool, mask: Int32, visit: Callable[[int, Int32, State], State], state: State) -> State:
    """The one traversal of a pool: `state = visit(step, the step's byte of mask, state)`, up to the mask's last bit.

    The steps are unrolled, so that what they keep stays in registers.
    """
    return _fold_from(0, steps(pool), mask, visit, state)


@cute.jit
def _fold_from(step: cutlass.Constexpr, end: cutlass.Constexpr, mask: Int32, visit: Callable, state: State) -> State:
    if mask & (-1 << STEP * step) != 0:  # nested, so that one branch skips all the steps that are left
        state = visit(step, (mask >> STEP * step) & 0xFF, state)
        if cutlass.const_expr(step + 1 < end):
            state = _fold_from(step + 1, end, mask, visit, state)
    return state


def probe_place(count: Int32, lane: Int32) -> Int32:
    """A place below `count` for each lane. The stride is odd, to miss both bank conflicts and periods in the data."""
    return cutlass.min(lane * (cutlass.max(ptx.divide(count, LANES) - 1, 0) | 1), count - 1)
