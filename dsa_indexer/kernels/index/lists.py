"""The scratch through which the kernels hand a row on.

    | threshold | count | ... | the sample's scores, and then candidates in any order |

A candidate is a score and its column, which counts from the window's start.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from dsa_indexer.kernels.index.config import HEADER_BYTES
from dsa_indexer.kernels.primitives import ptx, tables
from dsa_indexer.kernels.primitives.formats import Format
from dsa_indexer.kernels.primitives.group import Group
from dsa_indexer.kernels.primitives.memory import VECTOR_BYTES, Array
from dsa_indexer.kernels.primitives.tables import Table
from dsa_indexer.kernels.select.pool import Candidates
from dsa_indexer.kernels.select.sizes import CANDIDATE_BYTES

_COUNT_WORD = 2


class Lists(NamedTuple):
    """The lists of all rows, with what the kernels need to know to fill them and select from them."""

    table: Table  # a row of scratch for each row of queries
    rows: Int32
    k: Int32
    tie_flip: Int32  # see select/keys.py
    rank: Int32  # of the sample's score that becomes the threshold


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
