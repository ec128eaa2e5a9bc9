"""Puts each row's given blocks in order. Their keys then fill its first slots, and ascend as ties need them to."""

# mypy: disable-error-code="valid-type"

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, Uint8, Uint32

from dsa_indexer.kernels.index.candidate_blocks.chunk import (
    BlockChunk,
    count_blocks,
    counts_tensor,
    follow_last,
    launch_next,
    read_chunk,
)
from dsa_indexer.kernels.index.candidate_blocks.config import MAX_BLOCKS, ListingConfig
from dsa_indexer.kernels.primitives import ptx, tables
from dsa_indexer.kernels.primitives.ffi import Argument, Reader
from dsa_indexer.kernels.primitives.group import Group, GroupStorage, NamedBarrier
from dsa_indexer.kernels.primitives.memory import Array, dynamic_shared, vector_aligned
from dsa_indexer.kernels.primitives.tables import Table
from dsa_indexer.kernels.primitives.windows import window
from dsa_indexer.kernels.select import sort
from dsa_indexer.kernels.select.sizes import SORT_BYTES_PER_THREAD

_THREADS = 512


@cute.struct
class ListingStorage:
    bitmap: vector_aligned(Uint8, _THREADS * SORT_BYTES_PER_THREAD)
    group: GroupStorage


def first_tensor(config: ListingConfig) -> cute.Tensor:
    return counts_tensor()


@cute.jit
def launch(
    config: cutlass.Constexpr[ListingConfig],
    stream: CUstream,
    counts: cute.Tensor,
    blocks: Argument,
    first_row: Int32,
    block_shift: Int32,
    device: Int32,
    rows: Int64,
    cols: Int64,
    seq_lens: Argument,
    starts: Argument,
    next_n: Argument,
    compress_ratio: Argument,
    relative: Argument,
    candidate_blocks: Argument,
) -> None:
    """Fill a chunk's `blocks`, and its `counts` with the number of keys in them.

    Without `candidate_blocks`, the `blocks` are put in order where they lie.
    """
    reader = Reader(device)
    windows = {"seq_lens": seq_lens, "starts": starts, "next_n": next_n, "compress_ratio": compress_ratio}
    setup = read_chunk(
        reader, counts, blocks, first_row, block_shift, rows=rows, cols=cols, relative=relative, **windows
    )
    given = reader.tensor(candidate_blocks, ["int32"])
    entries = ptx.choose(given.present, given.shape[1], reader.tensor(blocks, ["int32"]).shape[1])
    reader.refuse_unless_valid()
    pairs = zip(tables.table_of(given), setup.chunk.items, strict=True)
    source = Table(*(ptx.choose(given.present, of_call, of_chunk) for of_call, of_chunk in pairs))
    kernel = list_blocks(config.arch, setup.chunk, source, Int32(entries))
    shared_bytes = ListingStorage.size_in_bytes()  # type: ignore[attr-defined]
    launch_next(config.arch, stream, kernel, setup.chunk.rows, _THREADS, shared_bytes)


@cute.kernel
def list_blocks(arch: cutlass.Constexpr[str], chunk: BlockChunk, given: Table, entries: Int32) -> None:
    """List one row's blocks."""
    follow_last(arch)
    storage = dynamic_shared(ListingStorage)
    group = Group.of(_THREADS, Int32(cute.arch.thread_idx()[0]), NamedBarrier.BLOCK, storage.group)
    _list_row(chunk, group, Array.of(storage.bitmap), given, entries)


def _list_row(chunk: BlockChunk, group: Group, bitmap: Array, given: Table, entries: Int32) -> None:
    """Repeats of a block get the same rank, and so store the same entry."""
    row = chunk.first_row + Int32(cute.arch.block_idx()[0])
    places = [first + group.thread for first in range(0, MAX_BLOCKS, _THREADS)]
    blocks = [tables.entry(given, row, place).load(when=place < entries) for place in places]
    start, end = window(chunk.windows, row)
    limit = count_blocks(chunk, end - start)
    live = [(place < entries) & (Uint32(block) < Uint32(limit)) for place, block in zip(places, blocks, strict=True)]
    ranks = sort.rank_numbers(group, lambda: blocks, live, cutlass.max(limit, 1), bitmap)
    slots = Int32(0)
    for block, rank, is_live in zip(blocks, ranks, live, strict=True):
        tables.entry(chunk.items, row).store(rank, block, when=is_live)
        keys = cutlass.min(end - start - (block << chunk.block_shift), Int32(1) << chunk.block_shift)
        slots = cutlass.max(slots, ptx.choose(is_live, (rank << chunk.block_shift) + keys, 0))
    _, slots = group.extremes(slots, slots, buffer=0)
    tables.entry(chunk.counts, row).store(0, slots, when=group.thread == 0)
