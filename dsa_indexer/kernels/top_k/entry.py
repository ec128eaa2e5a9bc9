"""The host function of a binary. It takes plain ints, which cost the least host time, and launches the kernel."""

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64

from dsa_indexer.kernels.output.arguments import Outputs, Paging
from dsa_indexer.kernels.output.winners import SLOTS_PER_VECTOR
from dsa_indexer.kernels.primitives.memory import VECTOR_BYTES
from dsa_indexer.kernels.primitives.tables import Requests, make_divisor, make_table, placeholders
from dsa_indexer.kernels.primitives.windows import make_windows
from dsa_indexer.kernels.top_k import kernel
from dsa_indexer.kernels.top_k.arguments import Inputs
from dsa_indexer.kernels.top_k.config import TopKConfig

_DTYPES = {"float32": cutlass.Float32, "bfloat16": cutlass.BFloat16, "float16": cutlass.Float16}


@cute.jit
def launch(
    config: cutlass.Constexpr[TopKConfig],
    stream: CUstream,
    scores: cute.Tensor,
    teams: Int32, team_size: Int32, one_wave: Int32, scratch: Int64,
    k: Int32, compress_ratio: Int32, tie_flip: Int32, deterministic: Int32,
    lengths: Int64, lengths_stride: Int64, lengths_bytes: Int32,
    draft_stride: Int64, rows_per_length: Int32, staggered: Int32,
    starts: Int64, starts_stride: Int64, starts_bytes: Int32,
    relative_lengths: Int32,
    *written: Int32 | Int64,
) -> None:  # fmt: skip
    """Strides count items here. An absent tensor has an address and an item size of 0. `one_wave` is 1 if the GPU holds
    all blocks at once.

    launch.py passes these by position, and tests/host/test_launch.py checks each one.
    `written` are those of `make_outputs` after k. Only an extended binary reads `relative_lengths`.
    """
    rows, cols = scores.shape
    windows = make_windows(
        Int32(cols),
        make_table(lengths, lengths_stride, lengths_bytes, draft_stride),
        rows_per_length,
        staggered,
        compress_ratio,
        make_table(starts, starts_stride, starts_bytes),
        relative_lengths,
    )
    inputs = Inputs(
        scores=Int64(scores.iterator.toint()),
        row_stride=Int64(scores.stride[0]) * config.item_bytes,
        rows=Int32(rows),
        rows_per_team=cutlass.min((Int32(rows) - 1) // teams + 1, team_size),
        early=one_wave * Int32(Int32(rows) == teams),
        k=k,
        windows=windows,
        tie_flip=tie_flip,
        deterministic=deterministic,
        scratch=scratch,
    )
    outputs = make_outputs(config.item_bytes, k, *written)
    narrower = 0
    for max_cols in config.widths:
        if (Int32(cols) >= narrower) & (Int32(cols) <= max_cols):
            _run(config, max_cols, stream, teams, team_size, inputs, outputs)
        narrower = max_cols + 1


def _run(
    config: TopKConfig,
    max_cols: int,
    stream: CUstream,
    teams: Int32,
    team_size: Int32,
    inputs: Inputs,
    outputs: Outputs,
) -> None:
    kernel.top_k(config, max_cols, inputs, outputs).launch(
        grid=[team_size, teams, 1] if config.clustered else [teams, 1, 1],
        block=[config.threads, 1, 1],
        cluster=[team_size, 1, 1] if config.clustered else None,
        smem=config.shared_bytes,
        min_blocks_per_mp=config.blocks_per_sm,
        preferred_smem_carveout=100,  # without it, min_blocks_per_mp makes the DSL (4.8, 4.9) ask for a GPU
        use_pdl=config.limits.has_sm90_instructions,
        stream=stream,
    )


def make_outputs(
    item_bytes: int, k: Int32,
    indices: Int64, indices_stride: Int64, values: Int64, values_stride: Int64, counts: Int64,
    offsets: Int64, offsets_stride: Int64, offsets_bytes: Int32,
    pages: Int64, pages_stride: Int64, pages_bytes: Int32,
    rows_per_request: Int32, page_size: Int32, covered: Int32,
    requests: Int64, requests_stride: Int64, requests_bytes: Int32, table_rows: Int32,
    columns: Int64, columns_stride: Int64, relative_indices: Int32, drop_masked: Int32,
) -> Outputs:  # fmt: skip
    """For values of `item_bytes`. Only an `extended` binary reads the parameters from `requests` on."""
    aligned = (indices % VECTOR_BYTES == 0) & (indices_stride % SLOTS_PER_VECTOR == 0)
    whole_vectors = aligned & (k % SLOTS_PER_VECTOR == 0)
    named_rows = Requests(make_table(requests, requests_stride, requests_bytes), table_rows)
    paging = Paging(
        table=make_table(pages, pages_stride, pages_bytes),
        rows_per_request=make_divisor(rows_per_request),
        page_size=make_divisor(page_size),
        covered=covered,
        plain=Int32(whole_vectors & (pages_bytes == 4) & (page_size & (page_size - 1) == 0)),
        requests=named_rows,
    )
    bare = (values == 0) & (counts == 0) & (offsets_bytes == 0) & (page_size == 0)
    return Outputs(
        indices=indices,
        indices_stride=indices_stride * 4,
        plain=Int32(whole_vectors & bare & (columns == 0) & (relative_indices == 0) & (drop_masked == 0)),
        values=values,
        values_stride=values_stride * item_bytes,
        counts=counts,
        offsets=make_table(offsets, offsets_stride, offsets_bytes),
        paging=paging,
        columns=columns,
        columns_stride=columns_stride * 4,
        relative=relative_indices,
        drop_masked=drop_masked,
    )


def example_arguments(config: TopKConfig) -> tuple:
    """Stand-ins for what follows `stream`, from which the compiler takes the types."""
    shape, strides = (cute.sym_int64(), cute.sym_int64()), (cute.sym_int64(), cute.sym_int64())
    scores = cute.runtime.make_fake_tensor(_DTYPES[config.dtype], shape, strides, assumed_align=config.item_bytes)
    return scores, *placeholders(launch), *placeholders(make_outputs)[1:]
