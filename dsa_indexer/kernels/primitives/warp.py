"""Collectives of one warp. All 32 lanes must call them."""

from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from dsa_indexer.kernels.primitives import ptx

LANES = 32


def reduce(operation: str, value: Int32) -> Int32:
    """Reduce the lanes' values by the `operation` "add", "min", "max" or "or"."""
    return cute.arch.warp_redux_sync(value, operation)


def sum_floats(value: Float32, distances: tuple[int, ...] = (1, 2, 4, 8, 16)) -> Float32:
    """Sum the values of the lanes whose numbers differ only in the bits `distances`. All of them get the same bits."""
    for distance in distances:
        value += cute.arch.shuffle_sync_bfly(value, distance)
    return value


def opaque(value: Int32) -> Int32:
    """Return a value that all lanes share, unchanged, in such a way that the compiler forgets where it came from."""
    return reduce("max", value)


def pinned(value: Any) -> Any:
    """Return a lane's own value through a shuffle, which ptxas can neither move nor see through.

    Where registers are short, as around the scorer's products, ptxas (12.9, 13.4) would otherwise compute an address
    again for every tile, and would spill what it had hoisted out of an outer loop.
    """
    return cute.arch.shuffle_sync_bfly(value, 0)


def uniform(value: Int32) -> Int32:
    """Tell ptxas that all lanes hold the same value. Under a branch on any other, it serialises every wgmma."""
    return Int32(cute.arch.make_warp_uniform(value))


def ballot(condition: Boolean) -> Int32:
    return cute.arch.vote_ballot_sync(condition)


def read_lane(value: Any, lane: Int32 | int) -> Any:
    return cute.arch.shuffle_sync(value, lane)


def read_in_segment(value: Any, lane: Int32 | int, width: int) -> Any:
    """Read the value of one `lane` of the `width` consecutive lanes that this one is among."""
    return cute.arch.shuffle_sync(value, lane, mask_and_clamp=((LANES - width) << 8) | (LANES - 1))


def read_later_lane(value: Float32, distance: int, last_lane: Int32) -> Float32:
    """Read the value of the lane so much higher, or this one's past its `last_lane`."""
    return ptx.asm("shfl.sync.down.b32 $0, $1, $2, $3, -1;", [Float32], value, distance, last_lane, volatile=True)[0]


def inclusive_scan(value: Int32) -> Int32:
    """Sum the values of this lane and the lower ones, using the shuffle's own predicate, which `cute.arch` drops."""
    text = "{ .reg .pred p; shfl.sync.up.b32 $0|p, $1, $2, 0, -1; @p add.s32 $0, $0, $1; }"
    for distance in (1, 2, 4, 8, 16):
        (value,) = ptx.asm(text, [Int32], value, distance, volatile=True)
    return value
