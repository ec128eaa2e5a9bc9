"""Turns the slots that `top_k` has chosen among a row's blocks into the call's own indices, in place."""

# mypy: disable-error-code="valid-type"

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64

from dsa_indexer.kernels.index.candidate_blocks.chunk import (
    BlockChunk,
    counts_tensor,
    follow_last,
    launch_next,
    read_chunk,
)
from dsa_indexer.kernels.index.candidate_blocks.config import PlacingConfig
from dsa_indexer.kernels.output import write
from dsa_indexer.kernels.output.params import SLOTS_PER_VECTOR, OutputParams, read_outputs
from dsa_indexer.kernels.primitives import ptx, tables
from dsa_indexer.kernels.primitives.ffi import INDEX_DTYPES, Argument, Reader
from dsa_indexer.kernels.primitives.formats import Format
from dsa_indexer.kernels.primitives.group import Group, GroupStorage, NamedBarrier
from dsa_indexer.kernels.primitives.memory import Array, dynamic_shared, vector_aligned
from dsa_indexer.kernels.primitives.windows import window

_THREADS = 128
_MAX_K = 4096


@cute.struct
class PlacingStorage:
    columns: vector_aligned(Int32, _MAX_K)
    group: GroupStorage


class _PlacedRow(NamedTuple):
    index: Int32
    start: Int32
    length: Int32


def first_tensor(config: PlacingConfig) -> cute.Tensor:
    return counts_tensor()


@cute.jit
def launch(
    config: cutlass.Constexpr[PlacingConfig],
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
    k: Argument,
    offsets: Argument,
    page_table: Argument,
    page_size: Argument,
    requests: Argument,
    drop_masked: Argument,
    out: Argument,
    out_values: Argument,
    out_counts: Argument,
    out_columns: Argument,
) -> None:
    """Rewrite a chunk's rows of `out`, and fill those of `out_columns`. `top_k` has done the rest."""
    reader = Reader(device)
    windows = {"seq_lens": seq_lens, "starts": starts, "next_n": next_n, "compress_ratio": compress_ratio}
    setup = read_chunk(
        reader, counts, blocks, first_row, block_shift, rows=rows, cols=cols, relative=relative, **windows
    )
    slots = reader.positive(k, _MAX_K)
    outputs = read_outputs(
        reader,
        dtype="float32",
        rows=rows,
        batch=setup.batch,
        k=slots,
        relative=setup.relative_indices,
        requests=reader.tensor(requests, INDEX_DTYPES),
        offsets=offsets,
        page_table=page_table,
        page_size=page_size,
        drop_masked=drop_masked,
        out=out,
        out_values=out_values,
        out_counts=out_counts,
        out_columns=out_columns,
    )
    reader.refuse_unless_valid()
    # The quick way through a page table assumes that a window of k keys or more leaves no padding.
    paging = outputs.paging._replace(plain=Int32(0))
    left_to_do = outputs._replace(values=Int64(0), counts=Int64(0), drop_masked=Int32(0), paging=paging)
    shared_bytes = PlacingStorage.size_in_bytes()  # type: ignore[attr-defined]
    kernel = place_winners(config.arch, setup.chunk, slots, left_to_do)
    launch_next(config.arch, stream, kernel, setup.chunk.rows, _THREADS, shared_bytes)


@cute.kernel
def place_winners(arch: cutlass.Constexpr[str], chunk: BlockChunk, k: Int32, outputs: OutputParams) -> None:
    """Place one row. A thread writes the very slots that it has read, so none waits for another."""
    follow_last(arch, signals=False)
    storage = dynamic_shared(PlacingStorage)
    group = Group.of(_THREADS, Int32(cute.arch.thread_idx()[0]), NamedBarrier.BLOCK, storage.group)
    winners = write.Winners(group, Array.of(storage.columns), _MAX_K, Format("float32"), lambda _, column: column)
    row = chunk.first_row + Int32(cute.arch.block_idx()[0])
    start, end = window(chunk.windows, row)
    chosen = Array(outputs.indices + Int64(row) * outputs.indices_stride, 4, "global")
    for first in cutlass.range(group.thread * SLOTS_PER_VECTOR, k, _THREADS * SLOTS_PER_VECTOR, unroll=1):
        winners.columns.store_words(first, _columns_of(chunk, row, start, chosen.at(first), k - first))
    write.write_row(winners, _PlacedRow(row, start, end - start), k, outputs)


def _columns_of(chunk: BlockChunk, row: Int32, start: Int32, chosen: Array, count: Int32) -> list[Int32]:
    """Look up the columns of a vector of `chosen` slots, of which only `count` may exist."""
    slots = [ptx.choose(i < count, chosen.load(i, when=i < count), -1) for i in range(SLOTS_PER_VECTOR)]
    blocks = [tables.entry(chunk.items, row).load(slot >> chunk.block_shift, when=slot >= 0) for slot in slots]
    within_block = ptx.low_bits(chunk.block_shift)
    return [
        ptx.choose(slot >= 0, start + (block << chunk.block_shift) + (slot & within_block), -1)
        for slot, block in zip(slots, blocks, strict=True)
    ]
