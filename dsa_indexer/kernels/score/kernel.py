"""The kernel as a list of its phases: share out the work, then run the producers and the math warps side by side."""

from collections.abc import Callable
from functools import partial

import cutlass
import cutlass.cute as cute
from cutlass import Boolean

from dsa_indexer.kernels.primitives import warp
from dsa_indexer.kernels.primitives.dependent_launch import let_next_kernel_start, wait_unless_idle
from dsa_indexer.kernels.score import math_warps, mxfp4, pipeline, producer, schedule, tiles
from dsa_indexer.kernels.score.block import ScoreBlock, ScoreParams
from dsa_indexer.kernels.score.config import WARPGROUP_WARPS, ScoreConfig
from dsa_indexer.kernels.score.epilogue import Epilogue, EpilogueParams, mask_outside, store_scores
from dsa_indexer.kernels.score.tiles import KeyMap

# Five warpgroups start with 96 registers per thread. A width of 128 takes that many for products and weights alone.
_PRODUCER_REGISTERS = 32
_MATH_REGISTERS = 112


@cute.kernel
def score(
    config: cutlass.Constexpr[ScoreConfig], params: ScoreParams, key_map: KeyMap | None, out: EpilogueParams
) -> None:
    """Write the scores of every row's window to a matrix."""
    block = ScoreBlock.current(config)
    begin(block, params, key_map)
    mask_outside(block, out, params.windows)
    score_share(block, params, key_map, partial(store_scores, out, params.windows), signals=out.is_scratch != 0)


@cute.jit
def begin(block: ScoreBlock, params: ScoreParams, key_map: KeyMap | None) -> None:
    """Set the block up, list its work items, and wait for the kernel before, as late as can be."""
    if cutlass.const_expr(block.config.limits.has_sm90_instructions):
        # On a part of the GPU, the next kernel's blocks would spend their wait on the SMs that are to stay free.
        let_next_kernel_start((params.follows_own & params.owns_gpu) != 0)
        set_up(block, params, key_map)
        if params.follows_own == 0:
            cute.arch.griddepcontrol_wait()
        schedule.take_share(block, params)
        if params.follows_own != 0:
            wait_unless_idle(warp.uniform(block.shared.item_count.load()) > 0)
    else:
        set_up(block, params, key_map)
        schedule.take_share(block, params)


@cute.jit
def set_up(block: ScoreBlock, params: ScoreParams, key_map: KeyMap | None) -> None:
    """Set the pipeline up. It touches no tensor, so it may overlap any kernel before."""
    config = block.config
    pipeline.set_up(block, params.tiling)
    block.shared.item_count.store(0, 0, when=block.thread == 0)
    if cutlass.const_expr(config.mxfp4):
        mxfp4.fill_table(block.shared.widening, block.thread)
    if cutlass.const_expr(config.uses_tma):  # noqa: SIM102 - one test is static and one is not
        if block.warp == config.warps - 1:
            tiles.prefetch(key_map)  # type: ignore[arg-type]


@cute.jit
def score_share(
    block: ScoreBlock,
    params: ScoreParams,
    key_map: KeyMap | None,
    epilogue: Epilogue,
    end_item: Callable[[], None] | None = None,
    items: schedule.Schedule | None = None,
    signals: Boolean | bool = True,
) -> None:
    """Score the block's share. Between them, the blocks give `epilogue` each score of each wanted window, once.

    Windows from `min_length` to `max_length` are wanted. Each math warp calls `end_item` after its last score of a work
    item. `items` replace the block's share. If it `signals`, the next kernel may start before the scores exist, so that
    must be one of ours, which waits.
    """
    config = block.config
    work = partial(schedule.own_share, block) if cutlass.const_expr(items is None) else items
    moves_registers = config.warpgroups == 4 and config.width == 128
    if block.warp >= config.warpgroups * WARPGROUP_WARPS:
        if cutlass.const_expr(moves_registers):
            cute.arch.setmaxregister_decrease(_PRODUCER_REGISTERS)
        producer.run(block, params, key_map, work)
        if cutlass.const_expr(config.limits.has_sm90_instructions):
            let_next_kernel_start(signals)
    else:
        if cutlass.const_expr(moves_registers):
            cute.arch.setmaxregister_increase(_MATH_REGISTERS)
        math_warps.run(block, params, work, epilogue, end_item)  # type: ignore[arg-type]
