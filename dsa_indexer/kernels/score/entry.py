"""The host function of a binary. It takes plain ints, which cost the least host time, and launches the kernel."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64

from dsa_indexer.kernels.primitives import ptx
from dsa_indexer.kernels.primitives.tables import Requests, make_divisor, make_table, placeholders
from dsa_indexer.kernels.primitives.windows import make_windows
from dsa_indexer.kernels.score import kernel, store, tma
from dsa_indexer.kernels.score.arguments import Inputs, Keys, Queries, Tiling
from dsa_indexer.kernels.score.config import KEY_ITEM_BYTES, ScoreConfig


class Unpacked(NamedTuple):
    inputs: Inputs
    key_map: tma.KeyMap | None
    blocks: Int32
    masks: Int32
    from_start: Int32


@cute.jit
def launch(
    config: cutlass.Constexpr[ScoreConfig], stream: CUstream, out: cute.Tensor, *arguments: Int32 | Int64
) -> None:
    inputs, key_map, blocks, masks, from_start = unpack(config, *arguments)
    scores = make_table(Int64(out.iterator.toint()), Int64(out.stride[0]), Int32(4))
    output = store.Output(
        scores, Int32(out.shape[0]), Int32(out.shape[1]), masks, from_start, Int32(inputs.min_length > 1)
    )
    kernel.score(config, inputs, key_map, output).launch(
        grid=[blocks, 1, 1],
        block=[config.threads, 1, 1],
        smem=config.shared_bytes,
        min_blocks_per_mp=1,  # ptxas ignores setmaxnreg without it
        use_pdl=config.limits.has_sm90_instructions,
        stream=stream,
    )


def unpack(
    config: ScoreConfig,
    queries: Int64, weights: Int64, keys: Int64, scales: Int64, table: Int64, lengths: Int64, starts: Int64,
    requests: Int64,
    cols: Int32, masks: Int32, from_start: Int32, min_length: Int32,
    queries_row_stride: Int64, queries_head_stride: Int64, heads: Int32,
    weights_row_stride: Int64, weights_head_stride: Int64, weights_bytes: Int32, bf16_weights: Int32,
    keys_page_stride: Int64, keys_stride: Int64, pages: Int32, page_size: Int32, page_shift: Int32,
    scales_page_stride: Int64, scales_stride: Int64, scales_bytes: Int32,
    table_row_stride: Int64, table_column_stride: Int64, table_bytes: Int32,
    lengths_stride: Int64, lengths_bytes: Int32,
    draft_stride: Int64, rows_per_length: Int32, staggered: Int32, compress_ratio: Int32,
    starts_stride: Int64, starts_bytes: Int32,
    requests_stride: Int64, requests_bytes: Int32, table_rows: Int32, relative: Int32,
    rows_per_request: Int32, query_tiles: Int32, row_tiles_per_request: Int32, row_tiles: Int32,
    row_tiles_per_wave: Int32, blocks_per_wave: Int32, waves: Int32, stages: Int32, item_cost: Int32,
) -> Unpacked:  # fmt: skip
    """Strides count items here. An absent tensor has an address and an item size of 0. `masks` asks for the -inf.

    launch.py passes these by position, under the same names. The last nine are a `plan.Grid`.
    Only an extended binary reads `requests` and `relative`.
    """
    item_bytes = Int32(KEY_ITEM_BYTES[config.dtype])
    read_once = row_tiles_per_request == 1  # then L2 had better keep the scores, which the selection reads next
    named_rows = Requests(make_table(requests, requests_stride, requests_bytes), table_rows)
    inputs = Inputs(
        Queries(
            vectors=make_table(queries, queries_row_stride, item_bytes, queries_head_stride),
            weights=make_table(weights, weights_row_stride, weights_bytes, weights_head_stride),
            bf16_weights=bf16_weights,
            heads=heads,
        ),
        Keys(
            vectors=make_table(keys, keys_page_stride, item_bytes, keys_stride),
            scales=make_table(scales, scales_page_stride, scales_bytes, scales_stride),
            table=make_table(table, table_row_stride, table_bytes, table_column_stride),
            pages=pages,
            page_shift=page_shift,
            cache_policy=ptx.choose(read_once, Int64(tma.EVICT_FIRST), Int64(tma.EVICT_NORMAL)),
            requests=named_rows,
        ),
        make_windows(
            cols,
            make_table(lengths, lengths_stride, lengths_bytes, draft_stride),
            rows_per_length,
            staggered,
            compress_ratio,
            make_table(starts, starts_stride, starts_bytes),
            relative,
        ),
        min_length,
        Tiling(
            rows_per_request=rows_per_request,
            query_tiles=query_tiles,
            row_tiles_per_request=make_divisor(row_tiles_per_request),
            row_tiles=row_tiles,
            row_tiles_per_wave=row_tiles_per_wave,
            blocks_per_wave=make_divisor(blocks_per_wave),
            stages=stages,
            item_cost=item_cost,
        ),
    )
    key_map = tma.map_keys(config, inputs.keys, page_size) if config.uses_tma else None
    return Unpacked(inputs, key_map, blocks_per_wave * waves, masks, from_start)


def example_arguments(config: ScoreConfig) -> tuple:
    """Stand-ins for what follows `stream`, from which the compiler takes the types."""
    shape, strides = (cute.sym_int64(), cute.sym_int64()), (cute.sym_int64(), cute.sym_int64())
    out = cute.runtime.make_fake_tensor(Float32, shape, strides, assumed_align=4)
    return out, *placeholders(unpack)
