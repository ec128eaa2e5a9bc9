"""The consumer of `score`, which stores the windows' scores, and the -inf around them."""

import math
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Uint32

from dsa_indexer.kernels.primitives import ptx, tables
from dsa_indexer.kernels.primitives.memory import Array
from dsa_indexer.kernels.primitives.tables import Table
from dsa_indexer.kernels.primitives.warp import LANES
from dsa_indexer.kernels.primitives.windows import Windows, window
from dsa_indexer.kernels.score.block import Block, pinned
from dsa_indexer.kernels.score.scorer import Consume, OwnRow

_MASK_COLUMNS = 2048  # that a warp takes at a time


class Output(NamedTuple):
    scores: Table
    rows: Int32
    width: Int32
    masks: Int32  # 1 if -inf is wanted outside the windows
    from_start: Int32  # 1 if each window goes to the front of its row, and is cut to the width
    is_scratch: Int32  # 1 if only `index`'s own selection reads the scores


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


@cute.jit
def mask_outside(block: Block, out: Output, windows: Windows) -> None:
    """All warps of the grid share the rows out, in parts. No score goes where they write, so nothing waits for them."""
    if out.masks != 0:
        blocks, parts = Int32(cute.arch.grid_dim()[0]), ptx.divide(out.width - 1, _MASK_COLUMNS) + 1
        own = block.warp * blocks + cute.arch.block_idx()[0]
        for part in cutlass.range(own, out.rows * parts, block.config.warps * blocks, unroll=1):
            row = ptx.divide(part, parts)
            first = (part - row * parts) * _MASK_COLUMNS
            last, (start, end) = cutlass.min(first + _MASK_COLUMNS, out.width), window(windows, row)
            _mask(tables.entry(out.scores, row), first + block.lane, cutlass.min(last, start))
            _mask(tables.entry(out.scores, row), cutlass.max(first, end) + block.lane, last)


@cute.jit
def _mask(scores: Array, first: Int32, end: Int32) -> None:
    for column in cutlass.range(first, end, LANES, unroll=4):
        scores.store(column, Float32(-math.inf).bitcast(Int32))
