"""The third kernel: the scorer, with a consumer that lists the scores which pass their row's threshold.

The scorers have no instructions to spare for a vote or an atomic on every score, and no registers for the window. So
each lane pushes what passes onto a stack of its own in shared memory, without a branch. When some lane's stack could
not take another tile, the whole warp moves its stacks to the rows' lists, for one atomic a row.

    | each thread's owner | level 0: a candidate for each thread | level 1 | ... |      once for each of a lane's rows
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from dsa_indexer.kernels.index.config import OWNER_LEVELS, IndexConfig, level_bytes
from dsa_indexer.kernels.index.lists import Lists, candidates, count, header
from dsa_indexer.kernels.index.threshold import NAN_BITS, Threshold
from dsa_indexer.kernels.primitives import ptx, warp
from dsa_indexer.kernels.primitives.memory import Array
from dsa_indexer.kernels.primitives.windows import window
from dsa_indexer.kernels.score import kernel, schedule
from dsa_indexer.kernels.score.arguments import Inputs
from dsa_indexer.kernels.score.block import Block, pinned
from dsa_indexer.kernels.score.heads import Heads
from dsa_indexer.kernels.score.scorer import Consume, OwnRow
from dsa_indexer.kernels.score.tma import KeyMap
from dsa_indexer.kernels.select.sizes import CANDIDATE_BYTES


@cute.kernel
def sieve(config: cutlass.Constexpr[IndexConfig], inputs: Inputs, key_map: KeyMap | None, lists: Lists) -> None:
    block = Block.current(config.scorer)
    stacks = [_Stack.of(config, block, lists, which) for which in range(config.scorer.lane_rows)]
    kernel.set_up(block, inputs, key_map)
    schedule.take_share(block, inputs)
    kernel.score_share(block, inputs, key_map, partial(_begin, inputs, stacks), partial(_flush_all, stacks))


class _Owner(NamedTuple):
    """The row whose candidates a stack holds, and its window. On a stack, columns count from the lane's first key."""

    row: Int32
    start: Int32
    end: Int32


@dataclass(frozen=True)
class _Stack:
    config: IndexConfig
    lists: Lists
    base: Int32
    top: cute.Tensor  # the address of the next candidate, in a register that outlasts a turn of the scorer's loop

    @staticmethod
    def of(config: IndexConfig, block: Block, lists: Lists, which: int) -> "_Stack":
        base = block.shared.arena.at(config.scorer.shared_bytes + which * config.stack_bytes).address
        return _Stack(config, lists, base, cute.make_rmem_tensor(1, Int32))

    @property
    def step(self) -> int:
        return level_bytes(self.config.scorer)

    def begin(self, owner: _Owner) -> None:
        place, self.top[0] = self._locate()
        place.store_words(0, [*owner, 0])

    def push(self, score: Float32, column: Int32, when: Boolean) -> None:
        Array(self.top[0]).store_words(0, [score, column], when)
        # A conditional add would overwrite the register of the store's address, and so wait for the store.
        self.top[0] = ptx.op("mad.lo.s32", ptx.op("selp.b32", 1, 0, when), self.step, self.top[0])

    @cute.jit
    def make_room(self, pushes: cutlass.Constexpr[int]) -> None:
        too_high = self.base + (OWNER_LEVELS + self.config.stack_depth - pushes + 1) * self.step
        if cute.arch.vote_any_sync(self.top[0] >= too_high):
            self.flush()

    @cute.jit
    def flush(self) -> None:
        """Columns ascend, so those outside the window lie at the stack's ends. A full list only counts the rest."""
        (place, bottom), step = self._locate(), self.step
        owner, low, high = _Owner(*place.load_words(0, 4)[:3]), bottom, self.top[0]
        while (low < high) & (Array(high - step).load(1, when=low < high) >= owner.end):
            high -= step
        while (low < high) & (Array(low).load(1, when=low < high) < owner.start):
            low += step
        heads = Heads(self.config.scorer, Int32(cute.arch.lane_idx()), Int32(0))
        size, lanes = heads.sum_over_row(ptx.divide(high - low, step)), heads.row_lanes
        lower_lanes = lanes & Int32(cute.arch.lanemask_lt())
        first = heads.sum_over_row(count(self.lists, owner.row).fetch_add(size, when=(size > 0) & (lower_lanes == 0)))
        target, busy = candidates(self.lists, owner.row), warp.ballot(low < high)
        while busy != 0:  # a level at a time, so that a row's lanes store side by side
            (score, column), position = (
                Array(low).load_words(0, 2, low < high),
                first + ptx.popcount(busy & lower_lanes),
            )
            fits = (low < high) & (position < self.config.capacity)
            first, low = first + ptx.popcount(busy & lanes), low + step
            busy = warp.ballot(low < high)
            target.store_words(position, [score, column - owner.start], when=fits)
        self.top[0] = bottom
        cute.arch.sync_warp()

    def _locate(self) -> tuple[Array, Int32]:
        """This thread's owner and the address of its lowest candidate, derived anew to spare registers."""
        own = pinned(Int32(cute.arch.thread_idx()[0])) * CANDIDATE_BYTES
        return Array(self.base + OWNER_LEVELS * own), self.base + OWNER_LEVELS * self.step + own


def _begin(inputs: Inputs, stacks: list[_Stack], row: OwnRow) -> Consume:
    stack, (start, end) = stacks[row.which], window(inputs.windows, row.index)
    live, lists = row.live & (end - start >= inputs.min_length), stack.lists
    stack.begin(_Owner(row.index, start - row.first_key, ptx.choose(live, end, start) - row.first_key))
    threshold = Threshold(*header(lists, row.index).load_words(0, 2))
    threshold = threshold._replace(key=ptx.choose(live, threshold.key, NAN_BITS))
    tile_scores: dict[int, Float32] = {}

    def consume(column: Int32, offset: int, score: Float32) -> None:
        """It waits for the tile's last score, so that nothing holds up the next product."""
        tile_scores[offset] = score
        if len(tile_scores) < stack.config.scorer.lane_keys:
            return
        highest_failing = threshold.key - Int32(column ^ lists.tie_flip >= threshold.tie_key)
        # Negative scores rank in reverse. That matters only beside a negative threshold, which all others pass anyway.
        reversal = (threshold.key >> 31) & (2**31 - 1)
        for offset, score in tile_scores.items():
            stack.push(score, column + offset, when=score.bitcast(Int32) ^ reversal > highest_failing)
        stack.make_room(len(tile_scores))

    return consume


def _flush_all(stacks: list[_Stack]) -> None:
    for stack in stacks:
        stack.flush()
