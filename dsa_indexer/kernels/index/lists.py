"""The scratch through which the kernels hand a row on.

    | threshold | count | ... | the sample's scores or its maxima, and then candidates in any order |

A candidate is a score and its column, which counts from the window's start.
"""

from collections.abc import Callable
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32

from dsa_indexer.kernels.index.config import HEADER_BYTES
from dsa_indexer.kernels.primitives import ptx, tables, warp
from dsa_indexer.kernels.primitives.dependent_launch import let_next_kernel_start, wait_unless_idle
from dsa_indexer.kernels.primitives.formats import Format
from dsa_indexer.kernels.primitives.group import Group
from dsa_indexer.kernels.primitives.memory import VECTOR_BYTES, Array
from dsa_indexer.kernels.primitives.tables import Table
from dsa_indexer.kernels.primitives.windows import Windows, window
from dsa_indexer.kernels.select.pool import Candidates
from dsa_indexer.kernels.select.sizes import CANDIDATE_BYTES

_COUNT_WORD = 2


class Lists(NamedTuple):
    """The lists of a chunk's rows, with what the kernels need to know to fill them and select from them."""

    table: Table  # a row of scratch for each row of queries
    first_row: Int32
    end_row: Int32
    min_length: Int32  # over k. A row with a shorter window has no list, since `top_k` has taken it.
    k: Int32
    tie_flip: Int32  # see select/keys.py
    rank: Int32  # of the sample's score that becomes the threshold
    folds: Int32  # 1 if only the sample's maxima are kept: see threshold.py


@cute.jit
def own_long_rows(lists: Lists, windows: Windows, signals: Boolean | bool = True) -> Int32:
    """Return the mask of the lanes whose `row_of_lane` has a list, and if there is any, wait for the kernel before.

    The grid has a block for every 32 rows at least. Each of a block's warps checks all of its rows. If it `signals`,
    the next kernel may start from here on.
    """
    let_next_kernel_start(signals)
    row = row_of_lane(lists, Int32(cute.arch.lane_idx()))
    start, end = window(windows, cutlass.min(row, lists.end_row - 1))
    long_rows = warp.uniform(warp.ballot((row < lists.end_row) & (end - start >= lists.min_length)))
    wait_unless_idle(long_rows != 0)
    return long_rows


def row_of_lane(lists: Lists, lane: Int32) -> Int32:
    """Return one of the block's rows, which are dealt out to the blocks in turn."""
    return lists.first_row + Int32(cute.arch.block_idx()[0]) + lane * Int32(cute.arch.grid_dim()[0])


@cute.jit
def for_each_row(lists: Lists, lanes: Int32, visit: Callable[[Int32], None]) -> None:
    """Visit the `row_of_lane` of each lane in a mask."""
    while lanes != 0:
        lane = ptx.top_bit(lanes)
        visit(row_of_lane(lists, lane))
        lanes ^= 1 << lane


def header(lists: Lists, row: Int32) -> Array:
    """Locate a list's header: the two words of its `ListThreshold`, and then its count."""
    return tables.entry(lists.table, row)


def count(lists: Lists, row: Int32) -> Array:
    """Locate the count of the scores that passed, of which the list holds no more than its capacity."""
    return header(lists, row).at(_COUNT_WORD)


def sample(lists: Lists, row: Int32) -> Array:
    return header(lists, row).viewed(1).at(HEADER_BYTES).viewed(4)


def candidates(lists: Lists, row: Int32) -> Array:
    return sample(lists, row).viewed(CANDIDATE_BYTES)


@cute.jit
def fetch_pool(
    group: Group,
    lists: Lists,
    row: Int32,
    size: Int32,
    capacity: cutlass.Constexpr[int],
    shared: Array,
    shared_capacity: cutlass.Constexpr[int],
) -> Candidates:
    """Make a pool of a list's first `size` candidates. It ends synchronised.

    They are copied to `shared`, and those that it cannot hold are read in place.
    """
    source = candidates(lists, row)
    pairs = ptx.divide(cutlass.min(size, shared_capacity) + 1, 2)
    for pair in cutlass.range(group.thread, pairs, group.threads, unroll=1):
        shared.viewed(VECTOR_BYTES).at(pair).fetch_vector(source.viewed(VECTOR_BYTES).at(pair))
    ptx.do("cp.async.wait_all;")
    group.sync()
    spill_capacity = capacity - shared_capacity
    pool = Candidates.empty(group, Format("float32"), lists.tie_flip, shared, shared_capacity, source, spill_capacity)
    return pool.holding(size)
