"""Collectives of one warp. All 32 lanes must call them."""

from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Int32

from dsa_indexer.kernels.primitives import ptx

LANES = 32


def reduce(operation: str, value: Int32) -> Int32:
    """The "add", "min" or "max" of the lanes' values."""
    return cute.arch.warp_redux_sync(value, operation)


def opaque(value: Int32) -> Int32:
    """A value that all lanes share, unchanged. The compiler cannot see that, and forgets where it came from."""
    return reduce("max", value)


def pinned(value: Any) -> Any:
    """A lane's own value, through a shuffle that ptxas can neither move nor see through."""
    return cute.arch.shuffle_sync_bfly(value, 0)


def ballot(condition: Boolean) -> Int32:
    return cute.arch.vote_ballot_sync(condition)


def read_lane(value: Int32, lane: Int32 | int) -> Int32:
    return cute.arch.shuffle_sync(value, lane)


def inclusive_scan(value: Int32) -> Int32:
    """The sum over this lane and the lower ones. It uses the shuffle's own predicate, which `cute.arch` drops."""
    text = "{ .reg .pred p; shfl.sync.up.b32 $0|p, $1, $2, 0, -1; @p add.s32 $0, $0, $1; }"
    for distance in (1, 2, 4, 8, 16):
        (value,) = ptx.asm(text, [Int32], value, distance, volatile=True)
    return value
