"""The start of a row: its window is read, and the first copies of its path are set going.

A small launch's blocks start while the kernel before it still runs. That kernel seldom writes the lengths, so a block
looks at its window early and prepares the copies. It starts them as soon as that kernel is done, and checks the window
while they are in flight. If that has changed, it starts over. Any window lies within its row, so a stale one costs
only time.
"""

from collections.abc import Callable
from functools import partial

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64

from dsa_indexer.kernels.primitives import ptx
from dsa_indexer.kernels.primitives.memory import Array
from dsa_indexer.kernels.primitives.windows import stated_word, window
from dsa_indexer.kernels.top_k import resident
from dsa_indexer.kernels.top_k.block import TopKBlock, TopKParams
from dsa_indexer.kernels.top_k.filter import begin_filtering
from dsa_indexer.kernels.top_k.resident import WholeRow
from dsa_indexer.kernels.top_k.row import Row
from dsa_indexer.kernels.top_k.sample import Sample
from dsa_indexer.kernels.top_k.stream import Stream


def is_early(block: TopKBlock, max_cols: int, params: TopKParams) -> Boolean:
    """Say whether the block looks at its window before the kernel before this one has ended."""
    return params.early != 0 if block.config.looks_early(max_cols) else Boolean(False)


def is_long(block: TopKBlock, max_cols: int, row: Row) -> Boolean | bool:
    """Say whether a row is too long to be held in shared memory."""
    capacity = block.config.resident_capacity
    return max_cols > capacity and row.skew + row.length > capacity


@cute.jit
def open_row(block: TopKBlock, max_cols: cutlass.Constexpr[int], index: Int32, params: TopKParams) -> Row:
    """Read a row's window and start the first copies of its path.

    All threads of the block call it. Unless it `is_early`, they must have waited for the kernel before.
    """
    start = Int32(0)
    end = Int32(0)
    is_open = Boolean(False)
    if cutlass.const_expr(block.config.looks_early(max_cols)):  # noqa: SIM102 - one test is static and one is not
        if params.early != 0:
            start, end, is_open = _open_early(block, max_cols, index, params)
    if not is_open:
        start, end = window(params.windows, index)
        _fetch(block, max_cols, Row.of(block, params, index, start, end), params.k, lambda *_: Int32(0))
    return Row.of(block, params, index, start, end)


def fetch_long(stream: Stream) -> None:
    """Start copying a long row's probe, its sample and its first tiles, which arrive while the sample is ranked."""
    resident.fetch_probe(stream.block, stream.row)
    Sample.of(stream.block, stream.row).fetch()
    begin_filtering(stream)


@cute.jit
def _open_early(
    block: TopKBlock, max_cols: cutlass.Constexpr[int], index: Int32, params: TopKParams
) -> tuple[Int32, Int32, Boolean]:
    """Open a row ahead of the wait for the kernel before. Return the window, and whether all warps saw the true one.

    Each warp looks for itself, so they may take any paths.
    """
    word, exists = stated_word(params.windows, index, block.group.lane)
    seen = word.load(when=exists) >> int(block.config.misreads)
    start, end = window(params.windows, index, words=seen)
    look_again = partial(_wait_and_load, params, word, exists)
    current = _fetch(block, max_cols, Row.of(block, params, index, start, end), params.k, look_again)
    holds = block.group.count(current != seen) == 0
    if not holds:
        ptx.do("cp.async.wait_all;")
        block.group.sync()  # the right copies will land in the same places
        block.count_path(params.scratch, "stale_window")
    return start, end, holds


@cute.jit
def _wait_and_load(params: TopKParams, word: Array, exists: Boolean, *prepared: Int32 | Int64) -> Int32:
    """Wait for the kernel before, and load the window's word again. Loads return in order, so it precedes the copies.

    The `prepared` values are operands of the wait, so that the compiler computes them ahead of it.
    """
    current = Int32(0)
    if params.k > 0:  # always, but without a branch ptxas (13.4) moves the wait up and the load down
        ptx.do("griddepcontrol.wait;", *prepared)
        current = word.load(when=exists)
    return current


@cute.jit
def _fetch(
    block: TopKBlock, max_cols: cutlass.Constexpr[int], row: Row, k: Int32, pause: Callable[..., Int32]
) -> Int32:
    """Start the first copies of a row's path.

    Just before the first, call `pause` with values that the copies need, and in the end return its result.
    """
    result = Int32(0)
    if is_long(block, max_cols, row):
        if cutlass.const_expr(max_cols > block.config.resident_capacity):
            result = pause(resident.probe_source(block, row).address, Sample.of(block, row).vectors)
            fetch_long(Stream(block, row, last_use=True))
    elif block.leads & (row.length > k):
        whole_row = WholeRow.of(block, row, max_cols)
        result = pause(resident.probe_source(block, row).address, whole_row.source.address, whole_row.target.address)
        resident.fetch_probe(block, row)
        whole_row.fetch()
    else:
        result = pause()
    return result
