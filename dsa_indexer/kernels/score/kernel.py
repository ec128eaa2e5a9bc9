"""The kernel as a list of its phases: share out the work, then load keys in one warpgroup and score in the rest."""

from collections.abc import Callable
from functools import partial

import cutlass
import cutlass.cute as cute
from cutlass import Boolean
from cutlass.cute.nvgpu import cpasync

from dsa_indexer.kernels.score import loader, ring, schedule, scorer
from dsa_indexer.kernels.score.arguments import Inputs
from dsa_indexer.kernels.score.block import Block
from dsa_indexer.kernels.score.config import WARPGROUP_WARPS, ScoreConfig
from dsa_indexer.kernels.score.store import Output, mask_outside, store_scores
from dsa_indexer.kernels.score.tma import KeyMap

# Five warpgroups start with 96 registers per thread. A width of 128 takes that many for products and weights alone.
_LOADER_REGISTERS, _SCORER_REGISTERS = 32, 112


@cute.kernel
def score(config: cutlass.Constexpr[ScoreConfig], inputs: Inputs, key_map: KeyMap | None, out: Output) -> None:
    block = Block.current(config)
    set_up(block, inputs, key_map)
    schedule.take_share(block, inputs)
    mask_outside(block, out, inputs.windows)
    score_share(block, inputs, key_map, partial(store_scores, out, inputs.windows), signals=out.is_scratch != 0)


@cute.jit
def set_up(block: Block, inputs: Inputs, key_map: KeyMap | None) -> None:
    """It touches no tensor, so it may overlap the kernel before this one, which it then waits for."""
    config = block.config
    ring.set_up(block, inputs.tiling)
    block.shared.item_count.store(0, 0, when=block.thread == 0)
    if cutlass.const_expr(config.uses_tma):  # noqa: SIM102 - one test is static and one is not
        if block.warp == config.warps - 1:
            cpasync.prefetch_descriptor(key_map.atom)  # type: ignore[union-attr]
    if cutlass.const_expr(config.limits.has_sm90_instructions):
        cute.arch.griddepcontrol_wait()


@cute.jit
def score_share(
    block: Block,
    inputs: Inputs,
    key_map: KeyMap | None,
    consumer: scorer.Consumer,
    end_item: Callable[[], None] | None = None,
    items: schedule.Schedule | None = None,
    signals: Boolean | bool = True,
) -> None:
    """Between them, the blocks give `consumer` each score of each window of `min_length` or more, once.

    Each warp that scores calls `end_item` after its last score of a work item. `items` replace the block's share.
    If it `signals`, the next kernel may start before the scores exist, so that must be one of ours, which waits.
    """
    config = block.config
    work = _or_own_share(block, items)
    moves_registers = config.warpgroups == 4 and config.width == 128
    if block.warp >= config.warpgroups * WARPGROUP_WARPS:
        if cutlass.const_expr(moves_registers):
            cute.arch.setmaxregister_decrease(_LOADER_REGISTERS)
        loader.run(block, inputs, key_map, work)
        if cutlass.const_expr(config.limits.has_sm90_instructions):  # noqa: SIM102 - one test is static and one is not
            if signals:
                cute.arch.griddepcontrol_launch_dependents()
    else:
        if cutlass.const_expr(moves_registers):
            cute.arch.setmaxregister_increase(_SCORER_REGISTERS)
        scorer.run(block, inputs, work, consumer, end_item)


def _or_own_share(block: Block, items: schedule.Schedule | None) -> schedule.Schedule:
    return items or partial(schedule.own_share, block)
