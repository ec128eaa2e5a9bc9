"""The ring through which key tiles pass from the loaders to the scorers, and the walk over them that both share.

The block's key tiles, counted across its work items, take the stages in turn. A warp visits every `step`-th tile,
and `step` divides the stages. So a stage always meets the same warps, and none of them misses one of its phases.
"""

from collections.abc import Callable
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from dsa_indexer.kernels.indexer import schedule
from dsa_indexer.kernels.indexer.arguments import Tiling
from dsa_indexer.kernels.indexer.block import Block
from dsa_indexer.kernels.indexer.config import WARPGROUP_THREADS
from dsa_indexer.kernels.indexer.schedule import Item
from dsa_indexer.kernels.primitives import mbarrier, ptx
from dsa_indexer.kernels.primitives.warp import LANES


class Turn(NamedTuple):
    """A key tile's stay in the ring."""

    column: Int32  # of its first key
    stage: Int32
    parity: Int32  # of the laps that the ring has made


Visit = Callable[[Turn], None]


@cute.jit
def set_up(block: Block, tiling: Tiling) -> None:
    """All threads call it, and sync before they walk. A warp would set up several barriers one after the other."""
    if (block.warp < tiling.stages) & (block.lane == 0):
        mbarrier.init(block.shared.full.at(block.warp), LANES + 1)  # each lane's copies, and then the loader itself
        mbarrier.init(block.shared.empty.at(block.warp), tiling.query_tiles * WARPGROUP_THREADS)
        if cutlass.const_expr(block.config.uses_tma):
            cute.arch.mbarrier_init_fence()


@cute.jit
def walk(block: Block, tiling: Tiling, first: Int32, step: Int32 | int, begin: Callable[[Item], Visit]) -> None:
    """Call `begin` for every work item, and what it returns for each of its tiles that falls to this warp."""
    tile_keys = block.config.tile_keys
    stage, parity, skipped_tiles = first, Int32(0), first
    for index in cutlass.range(schedule.item_count(block), unroll=1):
        item = schedule.item_at(block, index)
        visit = begin(item)
        column = item.first_column + skipped_tiles * tile_keys
        while column < item.end_column:
            visit(Turn(column, stage, parity))
            column += step * tile_keys
            stage += step
            if stage >= tiling.stages:
                stage, parity = first, parity ^ 1
        skipped_tiles = ptx.divide(column - item.end_column, tile_keys)  # the last step reaches into the next item


def await_empty(block: Block, turn: Turn) -> None:
    mbarrier.wait(block.shared.empty.at(turn.stage), turn.parity ^ 1, block.config.limits.has_sm90_instructions)
    if not block.config.uses_tma:  # long over, but it shows racecheck that this warp's last copies here have landed
        mbarrier.wait(block.shared.full.at(turn.stage), turn.parity ^ 1, block.config.limits.has_sm90_instructions)


def publish(block: Block, turn: Turn) -> None:
    """The stage is full once all that this warp has stored, or has begun to copy, is in it."""
    full = block.shared.full.at(turn.stage)
    mbarrier.arrive_after_copies(full)
    cute.arch.sync_warp()
    if block.config.uses_tma:
        mbarrier.arrive_expecting(full, block.config.key_tile_bytes, when=block.lane == 0)
    else:
        mbarrier.arrive(full, when=block.lane == 0)


def await_full(block: Block, turn: Turn) -> None:
    mbarrier.wait(block.shared.full.at(turn.stage), turn.parity, block.config.limits.has_sm90_instructions)
    if block.config.mma == "wgmma" and not block.config.uses_tma:
        cute.arch.fence_view_async_shared()  # wgmma reads past the path that cp.async wrote through


def release(block: Block, turn: Turn) -> None:
    """This thread has read all that it needs of the stage. racecheck does not let one lane vouch for its warp."""
    mbarrier.arrive(block.shared.empty.at(turn.stage))
