"""The consumer of `score`, which stores the windows' scores, and the small kernel that writes -inf around them."""

import math
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Uint32

from dsa_indexer.kernels.indexer.block import pinned
from dsa_indexer.kernels.indexer.scorer import Consume, OwnRow
from dsa_indexer.kernels.primitives import ptx, tables
from dsa_indexer.kernels.primitives.memory import Array
from dsa_indexer.kernels.primitives.tables import Table
from dsa_indexer.kernels.primitives.windows import Windows, window

MASK_THREADS = 256


class Output(NamedTuple):
    scores: Table
    width: Int32
    from_start: Int32  # 1 if each window goes to the front of its row, and is cut to the width


def store_scores(out: Output, windows: Windows, row: OwnRow) -> Consume:
    """Every store has its own predicate, so nothing is rounded up to a tile."""
    start, end = window(windows, row.index)
    first = tables.entry(out.scores, row.index).at(row.first_key - out.from_start * start)
    target, length = (
        Array(pinned(first.address), 4, "global"),
        ptx.choose(row.live, cutlass.min(end - start, out.width), 0),
    )
    start = pinned(start - row.first_key)

    def store(column: Int32, offset: int, score: Float32) -> None:
        inside = Uint32(column - start + offset) < Uint32(length)
        target.at(column).store(offset, score.bitcast(Int32), when=inside)

    return store


@cute.kernel
def score_mask(out: Table, windows: Windows) -> None:
    """The grid has a row of blocks for each row of scores."""
    (row, part, _), (_, parts, _) = cute.arch.block_idx(), cute.arch.grid_dim()
    start, end = window(windows, Int32(row))
    scores, first = tables.entry(out, Int32(row)), part * MASK_THREADS + cute.arch.thread_idx()[0]
    for outside in cutlass.range(first, windows.cols - (end - start), parts * MASK_THREADS, unroll=4):
        column = ptx.choose(outside < start, outside, outside + (end - start))
        scores.store(column, Float32(-math.inf).bitcast(Int32))
