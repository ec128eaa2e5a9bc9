"""The first kernel: the scorer on one key in every `sparsity`. Nothing here bears on the answer."""

from functools import partial

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from dsa_indexer.kernels.index.config import IndexConfig
from dsa_indexer.kernels.index.lists import Lists, sample
from dsa_indexer.kernels.primitives.memory import Array
from dsa_indexer.kernels.score import kernel, schedule
from dsa_indexer.kernels.score.arguments import Inputs
from dsa_indexer.kernels.score.block import Block, pinned
from dsa_indexer.kernels.score.scorer import Consume, OwnRow


@cute.kernel
def score_sample(config: cutlass.Constexpr[IndexConfig], inputs: Inputs, lists: Lists) -> None:
    block = Block.current(config.sampler)
    kernel.set_up(block, inputs, None)
    schedule.take_share(block, inputs)
    kernel.score_share(block, inputs, None, partial(_store_tiles, lists))


def _store_tiles(lists: Lists, row: OwnRow) -> Consume:
    """Whole tiles fit the scratch, and only the window is read from it."""
    target = Array(pinned(sample(lists, row.index).at(row.first_key).address), 4, "global")

    def store(column: Int32, offset: int, score: Float32) -> None:
        target.at(column).store(offset, score.bitcast(Int32), when=row.live)

    return store
