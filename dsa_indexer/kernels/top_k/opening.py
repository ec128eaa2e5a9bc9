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
from dsa_indexer.kernels.top_k import probe, sieve
from dsa_indexer.kernels.top_k.arguments import Inputs
from dsa_indexer.kernels.top_k.block import Block
from dsa_indexer.kernels.top_k.resident import WholeRow
from dsa_indexer.kernels.top_k.row import Row
from dsa_indexer.kernels.top_k.sample import Sample
from dsa_indexer.kernels.top_k.stream import Stream


def is_early(block: Block, max_cols: int, inputs: Inputs) -> Boolean:
    return inputs.early != 0 if block.config.looks_early(max_cols) else Boolean(False)


def is_long(block: Block, max_cols: int, row: Row) -> Boolean | bool:
    capacity = block.config.resident_capacity
    return max_cols > capacity and row.skew + row.length > capacity


@cute.jit
def open_row(block: Block, max_cols: cutlass.Constexpr[int], index: Int32, inputs: Inputs) -> Row:
    """All threads of the block call it. Unless it `is_early`, they must have waited for the kernel before."""
    start, end, is_open = Int32(0), Int32(0), Boolean(False)
    if cutlass.const_expr(block.config.looks_early(max_cols)):  # noqa: SIM102 - one test is static and one is not
        if inputs.early != 0:
            start, end, is_open = _open_early(block, max_cols, index, inputs)
    if not is_open:
        start, end = window(inputs.windows, index)
        _fetch(block, max_cols, Row.of(block, inputs, index, start, end), inputs.k, lambda *_: Int32(0))
    return Row.of(block, inputs, index, start, end)


def fetch_long(stream: Stream) -> None:
    """The first tiles arrive while the sample is ranked."""
    probe.fetch(stream.block, stream.row)
    Sample.of(stream.block, stream.row).fetch()
    sieve.begin(stream)


@cute.jit
def _open_early(
    block: Block, max_cols: cutlass.Constexpr[int], index: Int32, inputs: Inputs
) -> tuple[Int32, Int32, Boolean]:
    """Gives the window, and whether all warps saw the true one. Each looks for itself, so they may take any paths."""
    word, exists = stated_word(inputs.windows, index, block.group.lane)
    seen = word.load(when=exists) >> int(block.config.misreads)
    start, end = window(inputs.windows, index, words=seen)
    look_again = partial(_wait_and_load, block, inputs.k, word, exists)
    current = _fetch(block, max_cols, Row.of(block, inputs, index, start, end), inputs.k, look_again)
    holds = block.group.count(current != seen) == 0
    if not holds:
        ptx.do("cp.async.wait_all;")
        block.group.sync()  # the right copies will land in the same places
        block.count_path(inputs.scratch, "stale_window")
    return start, end, holds


@cute.jit
def _wait_and_load(block: Block, k: Int32, word: Array, exists: Boolean, *prepared: Int32 | Int64) -> Int32:
    """Loads return in order, so this one must start before the copies.

    The `prepared` values are operands of the wait, so that the compiler computes them ahead of it.
    """
    current = Int32(0)
    if k > 0:  # always, but without a branch ptxas (13.4) moves the wait up and the load down
        ptx.do("griddepcontrol.wait;", *prepared)
        current = word.load(when=exists)
    return current


@cute.jit
def _fetch(block: Block, max_cols: cutlass.Constexpr[int], row: Row, k: Int32, pause: Callable[..., Int32]) -> Int32:
    """Calls `pause` just before the first copy, with values that the copies need, and gives its result."""
    result = Int32(0)
    if is_long(block, max_cols, row):
        if cutlass.const_expr(max_cols > block.config.resident_capacity):
            result = pause(probe.source(block, row).address, Sample.of(block, row).vectors)
            fetch_long(Stream(block, row, last_use=True))
    elif block.leads & (row.length > k):
        whole_row = WholeRow.of(block, row, max_cols)
        result = pause(probe.source(block, row).address, whole_row.source.address, whole_row.target.address)
        probe.fetch(block, row)
        whole_row.fetch()
    else:
        result = pause()
    return result
