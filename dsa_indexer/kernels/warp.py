"""Collectives of one warp. All 32 lanes must call them."""

from cutlass import Boolean, Int32

from dsa_indexer.kernels import ptx

LANES = 32
_ALL = -1


def reduce(operation: str, value: Int32) -> Int32:
    """The "add", "min" or "max" of the lanes' values."""
    return ptx.op(f"redux.sync.{operation}.s32", value, _ALL, volatile=True)


def ballot(condition: Boolean) -> Int32:
    return ptx.op("vote.sync.ballot.b32", condition, _ALL, volatile=True)


def read_lane(value: Int32, lane: Int32 | int) -> Int32:
    return ptx.op("shfl.sync.idx.b32", value, lane, LANES - 1, _ALL, volatile=True)


def lower_lanes() -> Int32:
    return ptx.asm("mov.u32 $0, %lanemask_lt;", [Int32])[0]


def running_sum(value: Int32) -> Int32:
    """The sum over this lane and the lower ones."""
    step = "{ .reg .pred p; shfl.sync.up.b32 $0|p, $1, $2, 0, -1; @p add.s32 $0, $0, $1; }"
    for distance in (1, 2, 4, 8, 16):
        (value,) = ptx.asm(step, [Int32], value, distance, volatile=True)
    return value
