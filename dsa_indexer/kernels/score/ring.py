"""The ring through which key tiles pass from the loaders to the scorers, and the walk over them that both share.

The block's key tiles, counted across its work items, take the stages in turn. A warp visits every `step`-th tile,
and `step` divides the stages. So a stage always meets the same warps, and none of them misses one of its phases.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from dsa_indexer.kernels.primitives import mbarrier, ptx
from dsa_indexer.kernels.primitives.warp import LANES
from dsa_indexer.kernels.score.arguments import Tiling
from dsa_indexer.kernels.score.block import Block
from dsa_indexer.kernels.score.config import WARPGROUP_THREADS
from dsa_indexer.kernels.score.schedule import Item, Schedule


class Turn(NamedTuple):
    """A key tile's stay in the ring."""

    column: Int32  # of its first key
    stage: Int32
    parity: Int32  # of the laps that the ring has made


class _Place(NamedTuple):
    """Where a warp's walk stands between two work items."""

    stage: Int32
    parity: Int32
    skipped_tiles: Int32  # at the start of the next item


Visit = Callable[[Turn], None]


@cute.jit
def set_up(block: Block, tiling: Tiling) -> None:
    """All threads call it, and sync before they walk. A warp would set up several barriers one after the other."""
    if (block.warp < tiling.stages) & (block.lane == 0):
        mbarrier.init(block.shared.full.at(block.warp), LANES)
        mbarrier.init(block.shared.empty.at(block.warp), tiling.query_tiles * WARPGROUP_THREADS)
        if cutlass.const_expr(block.config.uses_tma):
            cute.arch.mbarrier_init_fence()


def walk(
    block: Block,
    tiling: Tiling,
    schedule: Schedule,
    first: Int32,
    step: Int32 | int,
    begin: Callable[[Item], Visit],
    end: Callable[[], None] | None = None,
) -> None:
    """For every work item call `begin`, then what it returns for each tile that falls to this warp, and then `end`."""
    schedule(partial(_walk_item, block, tiling, first, step, begin, end), _Place(first, Int32(0), first))


@cute.jit
def _walk_item(
    block: Block, tiling: Tiling, first: Int32, step: Int32 | int, begin: Callable[[Item], Visit],
    end: Callable[[], None] | None, item: Item, place: _Place,
) -> _Place:  # fmt: skip
    tile_keys = block.config.tile_keys
    stage, parity, skipped_tiles = place
    visit = begin(item)
    column = item.first_column + skipped_tiles * tile_keys
    while column < item.end_column:
        visit(Turn(column, stage, parity))
        column += step * tile_keys
        stage += step
        if stage >= tiling.stages:
            stage, parity = first, parity ^ 1
    skipped_tiles = ptx.divide(column - item.end_column, tile_keys)  # the last step reaches into the next item
    if cutlass.const_expr(end is not None):
        end()  # type: ignore[misc]
    return _Place(stage, parity, skipped_tiles)


def await_empty(block: Block, turn: Turn) -> None:
    mbarrier.wait(block.shared.empty.at(turn.stage), turn.parity ^ 1, block.config.limits.has_sm90_instructions)


def publish(block: Block, turn: Turn) -> None:
    """The stage is full once every lane's stores and copies are in it, and TMA's bytes if there are any.

    A lane waits for its copies itself. `cp.async.mbarrier.arrive` is 0.5% faster in decode, but racecheck (CUDA 13.0)
    then reports races from the ring's second lap on.
    """
    config, full = block.config, block.shared.full.at(turn.stage)
    ptx.do("cp.async.wait_all;")
    if config.uses_tma:
        mbarrier.arrive(full, when=block.lane != 0)
        mbarrier.arrive_expecting(full, config.key_tile_bytes, when=block.lane == 0)
    else:
        if config.mma == "wgmma":
            cute.arch.fence_view_async_shared()  # wgmma reads shared memory by another path than cp.async wrote it
        mbarrier.arrive(full)


def await_full(block: Block, turn: Turn) -> None:
    mbarrier.wait(block.shared.full.at(turn.stage), turn.parity, block.config.limits.has_sm90_instructions)


def release(block: Block, turn: Turn) -> None:
    """This thread has read all that it needs of the stage. racecheck does not let one lane vouch for its warp."""
    mbarrier.arrive(block.shared.empty.at(turn.stage))
