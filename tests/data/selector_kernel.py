"""The selector alone, as another kernel would use it: two groups of a larger block, each on candidate lists of its own.

| a warp that leaves at once | group 0, barrier 1 | group 1, barrier 2 |
"""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64

from dsa_indexer.kernels.archs import ARCHS
from dsa_indexer.kernels.primitives import ptx
from dsa_indexer.kernels.primitives.formats import Format
from dsa_indexer.kernels.primitives.group import Group, GroupStorage
from dsa_indexer.kernels.primitives.memory import Array, dynamic_shared, vector_aligned
from dsa_indexer.kernels.primitives.warp import LANES
from dsa_indexer.kernels.select import radix, selector, sort
from dsa_indexer.kernels.select.context import Context, selector_storage
from dsa_indexer.kernels.select.pool import Candidates
from dsa_indexer.kernels.select.sizes import SORT_BYTES_PER_THREAD

GROUPS = 2
THREADS = 128  # of each group
MAX_K = 512
CAPACITY = 3000  # candidates in a list
IN_SHARED = 1152  # of which so many are copied to shared memory
COLS = 2**20


@dataclass(frozen=True)
class Config:
    entry: ClassVar[str] = __name__
    sources: ClassVar[tuple[str, ...]] = ("kernels/**/*.py",)
    warm_flags: ClassVar[str] = ""

    arch: str
    own_source: str = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()  # `sources` ends at the package

    @property
    def label(self):
        return f"selector-{self.arch}"


@cute.struct
class Storage:
    """The shared memory of one group."""

    group: GroupStorage
    selector: selector_storage(THREADS)
    candidates: vector_aligned(Int64, IN_SHARED)
    winners: vector_aligned(Int64, MAX_K)
    bitmap: vector_aligned(cutlass.Uint8, SORT_BYTES_PER_THREAD * THREADS)


@cute.struct
class BlockStorage:
    groups: vector_aligned(cutlass.Uint8, GROUPS * Storage.size_in_bytes())


@cute.kernel
def select_lists(
    has_sm90: cutlass.Constexpr[bool], items: Int64, counts: Int64, ks: Int64, lists: Int32, tie_flip: Int32, out: Int64
):
    """Select from each list of `items`, and write its sorted winners to a row of `out`, which ends in the cutoff.

    `items` is [lists, CAPACITY] and `out` is [lists, MAX_K + 1], of two words each.
    """
    thread = Int32(cute.arch.thread_idx()[0]) - LANES
    if thread >= 0:
        which = ptx.divide(thread, THREADS)
        address = Array.of(dynamic_shared(BlockStorage).groups).at(which * Storage.size_in_bytes()).address
        storage = Storage(cute.make_ptr(cutlass.Uint8, address, cutlass.AddressSpace.smem, assumed_align=16))
        group = Group.of(THREADS, thread - which * THREADS, 1 + which, storage.group)
        context = Context.of(group, storage.selector, has_sm90_instructions=has_sm90)
        shared = Array.of(storage.candidates)
        winners = Array.of(storage.winners)
        bitmap = Array.of(storage.bitmap)
        radix.clear_histogram(context)
        for index in cutlass.range(which, lists, GROUPS, unroll=1):
            source = Array(items, 8, "global").at(index * CAPACITY)  # its end serves as the spill buffer
            pool = Candidates.empty(group, Format("float32"), tie_flip, shared, IN_SHARED, source, CAPACITY - IN_SHARED)
            count = Array(counts, 4, "global").load(index)
            k = Array(ks, 4, "global").load(index)
            copy(group, source, shared, cutlass.min(count, IN_SHARED))
            selector.select_candidates(context, pool.holding(count), k, winners)
            sort.sort_winners(group, winners, k, MAX_K, Int32(0), Int32(COLS), bitmap)
            target = Array(out, 8, "global").at(index * (MAX_K + 1))
            target.store_words(MAX_K, list(selector.cutoff(context)), when=group.thread == 0)
            copy(group, winners, target, k)


@cute.jit
def copy(group: Group, source: Array, target: Array, count: Int32):
    for position in cutlass.range(group.thread, count, THREADS, unroll=1):
        target.store(position, source.load(position))
    group.sync()


@cute.jit
def launch(
    config: cutlass.Constexpr[Config],
    stream: CUstream,
    items: cute.Tensor,
    counts: Int64,
    ks: Int64,
    lists: Int32,
    tie_flip: Int32,
    out: Int64,
):
    has_sm90 = ARCHS[config.arch].has_sm90_instructions
    address = Int64(items.iterator.toint())
    select_lists(has_sm90, address, counts, ks, lists, tie_flip, out).launch(
        grid=[1, 1, 1], block=[LANES + GROUPS * THREADS, 1, 1], smem=BlockStorage.size_in_bytes(), stream=stream
    )


def first_tensor(config):
    return cute.runtime.make_fake_tensor(Int32, (cute.sym_int64(),), (cute.sym_int64(),), assumed_align=4)
