"""The host function of a `top_k` binary: it checks the arguments, and launches the kernel that suits their width."""

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Int32, Int64

from dsa_indexer.kernels.archs import LINE_SCORES
from dsa_indexer.kernels.output.params import OutputParams, read_outputs
from dsa_indexer.kernels.primitives import ptx
from dsa_indexer.kernels.primitives.ffi import INDEX_DTYPES, INT32_MAX, Argument, Reader
from dsa_indexer.kernels.primitives.windows import read_windows
from dsa_indexer.kernels.select.keys import tie_flip
from dsa_indexer.kernels.top_k import kernel
from dsa_indexer.kernels.top_k.block import TopKParams
from dsa_indexer.kernels.top_k.config import MAX_COLS, TopKConfig

_DTYPES = {"float32": cutlass.Float32, "bfloat16": cutlass.BFloat16, "float16": cutlass.Float16}


def first_tensor(config: TopKConfig) -> cute.Tensor:
    """Describe the scores, for tvm-ffi to check."""
    shape = (cute.sym_int64(), cute.sym_int64())
    strides = (cute.sym_int64(), cute.sym_int64())
    return cute.runtime.make_fake_tensor(_DTYPES[config.dtype], shape, strides, assumed_align=config.item_bytes)


@cute.jit
def launch(
    config: cutlass.Constexpr[TopKConfig],
    stream: CUstream,
    # A `TopKCall`
    scores: cute.Tensor,
    seq_lens: Argument,
    k: Argument,
    starts: Argument,
    next_n: Argument,
    compress_ratio: Argument,
    deterministic: Argument,
    ties: Argument,
    offsets: Argument,
    page_table: Argument,
    page_size: Argument,
    requests: Argument,
    relative: Argument,
    drop_masked: Argument,
    # Its `TopKOutputs`
    out: Argument,
    out_values: Argument,
    out_counts: Argument,
    out_columns: Argument,
    # How to run it
    device: Int32,
    scratch: Int64,
    clusters: Int32,
    cluster_size: Int32,
    one_wave: Boolean,
    signals: Boolean,
    # A `Chunk`
    rows: Int64,
    cols: Int64,
    first_row: Int64,
    end_row: Int64,
) -> None:
    """Select on a grid of `clusters`, which are single blocks if the config has none. With 0, only check the call.

    The scores' rows must be contiguous. `one_wave` says that the GPU holds all blocks at once. The call has
    `rows` and `cols`, and `scores` begins at its `first_row`. If it has fewer columns, each window lies at the front
    of its row, as far into a line as its start is.
    """
    reader = Reader(device)
    height, width = scores.shape
    reader.require((rows <= INT32_MAX) & (width <= cols) & (cols <= MAX_COLS))
    reader.require((first_row >= 0) & (first_row < end_row) & (end_row <= cutlass.min(rows, first_row + height)))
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
    slots = reader.positive(k, config.max_k)
    named = reader.tensor(requests, INDEX_DTYPES)
    outputs = read_outputs(
        reader,
        dtype=config.dtype,
        rows=rows,
        batch=batch,
        k=slots,
        relative=counted_from_start["indices"] | counted_from_start["both"],
        requests=named,
        offsets=offsets,
        page_table=page_table,
        page_size=page_size,
        drop_masked=drop_masked,
        out=out,
        out_values=out_values,
        out_counts=out_counts,
        out_columns=out_columns,
    )
    reader.require(outputs.paging.page_size.divisor != 0, when=named.present)
    own_rows = Int32(end_row - first_row)
    clusters = cutlass.min(clusters, own_rows)
    row_stride = Int64(scores.stride[0]) * config.item_bytes
    params = TopKParams(
        scores=Int64(scores.iterator.toint()) - first_row * row_stride,
        row_stride=row_stride,
        origin_mask=ptx.choose(width < cols, -LINE_SCORES, 0),
        max_length=Int32(width),
        first_row=Int32(first_row),
        end_row=Int32(end_row),
        rows_per_cluster=cutlass.min((own_rows - 1) // cutlass.max(clusters, 1) + 1, cluster_size),
        early=Int32(one_wave & (own_rows == clusters)),
        k=slots,
        windows=windows,
        tie_flip=tie_flip(reader.choice(ties, "first", "last")["first"]),
        deterministic=reader.flag(deterministic),
        scratch=scratch,
        signals=Int32(signals),
    )
    reader.refuse_unless_valid()

    narrower = 0
    for max_cols in config.widths:
        if (clusters > 0) & (Int32(width) >= narrower) & (Int32(width) <= max_cols):
            _launch_kernel(config, max_cols, stream, clusters, cluster_size, params, outputs)
        narrower = max_cols + 1


def _launch_kernel(
    config: TopKConfig,
    max_cols: int,
    stream: CUstream,
    clusters: Int32,
    cluster_size: Int32,
    params: TopKParams,
    outputs: OutputParams,
) -> None:
    kernel.top_k(config, max_cols, params, outputs).launch(
        grid=[cluster_size, clusters, 1] if config.clustered else [clusters, 1, 1],
        block=[config.threads, 1, 1],
        cluster=[cluster_size, 1, 1] if config.clustered else None,
        smem=config.shared_bytes,
        min_blocks_per_mp=config.blocks_per_sm,
        preferred_smem_carveout=100,  # without it, min_blocks_per_mp makes the DSL (4.8, 4.9) ask for a GPU
        use_pdl=config.limits.has_sm90_instructions,
        stream=stream,
    )
