"""What each of these kernels knows of its chunk, how a host function reads that, and how they take turns."""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64

from dsa_indexer.kernels.archs import ARCHS
from dsa_indexer.kernels.primitives import tables
from dsa_indexer.kernels.primitives.ffi import Argument, Reader
from dsa_indexer.kernels.primitives.tables import Table
from dsa_indexer.kernels.primitives.windows import Windows, read_windows


class BlockChunk(NamedTuple):
    """Some rows of a call. Its tables are in the scratch, and take the call's row numbers."""

    first_row: Int32
    rows: Int32
    windows: Windows
    block_shift: Int32  # log2 of a block's keys
    items: Table  # each row's maxima, or its blocks in ascending order
    counts: Table  # how many items or slots `top_k` is to choose from


class ChunkSetup(NamedTuple):
    chunk: BlockChunk
    batch: Int64
    relative_indices: cutlass.Boolean


def counts_tensor() -> cute.Tensor:
    """Describe a chunk's counts, for tvm-ffi to check."""
    return cute.runtime.make_fake_tensor(Int32, (cute.sym_int64(),), (1,), assumed_align=4)


def read_chunk(
    reader: Reader,
    counts: cute.Tensor,
    items: Argument,
    first_row: Int32,
    block_shift: Int32,
    *,
    rows: Int64,
    cols: Int64,
    seq_lens: Argument,
    starts: Argument,
    next_n: Argument,
    compress_ratio: Argument,
    relative: Argument,
) -> ChunkSetup:
    """Read a chunk's two tensors, and the windows of the whole call."""
    counted_from_start = reader.choice(relative, None, "lengths", "indices", "both")
    windows, batch = read_windows(
        reader,
        rows=rows,
        cols=cols,
        seq_lens=seq_lens,
        starts=starts,
        next_n=next_n,
        compress_ratio=compress_ratio,
        relative=counted_from_start["lengths"] | counted_from_start["both"],
    )
    of_items = tables.table_of(reader.tensor(items, ["int32"]))
    of_counts = Table(Int64(counts.iterator.toint()), Int64(4), Int64(0), Int32(4))
    own = (tables.starting_at(table, first_row) for table in (of_items, of_counts))
    chunk = BlockChunk(first_row, Int32(counts.shape[0]), windows, block_shift, *own)
    return ChunkSetup(chunk, batch, counted_from_start["indices"] | counted_from_start["both"])


def count_blocks(chunk: BlockChunk, length: Int32) -> Int32:
    """Count the blocks of a window, of which the last may be short."""
    return (length + (1 << chunk.block_shift) - 1) >> chunk.block_shift


def launch_next(arch: str, stream: CUstream, kernel: Any, blocks: Int32, threads: int, shared_bytes: int = 0) -> None:
    """Launch a kernel that begins with `follow_last`, so that its launch overlaps the kernel before."""
    overlaps = ARCHS[arch].has_sm90_instructions
    kernel.launch(grid=[blocks, 1, 1], block=[threads, 1, 1], smem=shared_bytes, use_pdl=overlaps, stream=stream)


def follow_last(arch: str, signals: bool = True) -> None:
    """Wait for the kernel before. Only a kernel that one of the call's own follows `signals` to it."""
    if ARCHS[arch].has_sm90_instructions:
        cute.arch.griddepcontrol_wait()
        if signals:
            cute.arch.griddepcontrol_launch_dependents()
