"""The host function of a `score` binary: it checks the arguments and launches the kernel."""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Int32, Int64

from dsa_indexer.kernels.primitives import ptx, tables
from dsa_indexer.kernels.primitives.ffi import INDEX_DTYPES, INT32_MAX, Argument, Reader, TensorView
from dsa_indexer.kernels.primitives.memory import VECTOR_BYTES
from dsa_indexer.kernels.primitives.tables import Table
from dsa_indexer.kernels.primitives.windows import read_windows
from dsa_indexer.kernels.score import gather, kernel, tiles
from dsa_indexer.kernels.score.block import KeyParams, QueryParams, ScoreParams
from dsa_indexer.kernels.score.config import (
    KEY_ITEM_BYTES,
    LARGEST_DECODE,
    MAX_KEYS,
    MAX_PAGE_SIZE,
    MAX_QUERY_ROWS,
    MX_GROUP_ITEMS,
    MXFP4,
    ScoreConfig,
)
from dsa_indexer.kernels.score.epilogue import EpilogueParams
from dsa_indexer.kernels.score.tiling import LaunchedRows, tile_rows


class ScoreSetup(NamedTuple):
    """What the arguments that `score` and `index` share come to."""

    params: ScoreParams
    batch: Int64  # the number of requests
    page_size: Int32  # packed keys are one page
    blocks: Int32


def first_tensor(config: ScoreConfig) -> cute.Tensor:
    """Describe the queries, for tvm-ffi to check."""
    return queries_tensor(config.dtype, config.dim)


def queries_tensor(dtype: str, dim: int) -> cute.Tensor:
    per_vector = VECTOR_BYTES // KEY_ITEM_BYTES[dtype]
    shape = (cute.sym_int64(), cute.sym_int64(), dim)
    strides = (cute.sym_int64(divisibility=per_vector), cute.sym_int64(divisibility=per_vector), 1)
    return cute.runtime.make_fake_tensor(tiles.DTYPES[dtype], shape, strides, assumed_align=VECTOR_BYTES)


@cute.jit
def launch(
    config: cutlass.Constexpr[ScoreConfig],
    stream: CUstream,
    # A `ScoreCall`
    queries: cute.Tensor,
    keys: Argument,
    weights: Argument,
    seq_lens: Argument,
    key_scales: Argument,
    key_table: Argument,
    starts: Argument,
    next_n: Argument,
    compress_ratio: Argument,
    requests: Argument,
    relative: Argument,
    columns: Argument,
    # Its output, as `EpilogueParams` describes it
    out: Argument,
    masks: Boolean,
    origin_mask: Int32,
    is_scratch: Boolean,
    # If `columns` holds candidate blocks: see `gather.GivenLists`
    slot_counts: Argument,
    block_shift: Int32,
    # How to run it
    device: Int32,
    sms: Int32,
    owns_gpu: Boolean,
    min_length: Int32,
    first_row: Int64,
    end_row: Int64,
) -> None:
    """Check the whole call, and score its rows from `first_row` to `end_row` into the first rows of `out`.

    Those are whole requests, or lie within one. Windows under `min_length` may be left unwritten, and in a scratch so
    may those that are wider than it.

    There is one block for each of `sms` at a time. Only a call that `owns_gpu` may launch more, since they would take
    the SMs that it must leave free.
    """
    reader = Reader(device)
    named = reader.tensor(requests, INDEX_DTYPES)
    reader.require(~named.present, when=not config.paged)
    listed = reader.tensor(columns, INDEX_DTYPES)
    reader.require(listed.present == bool(config.gathers))
    given = None
    if cutlass.const_expr(config.gathers):
        given = gather.GivenLists(listed, reader.tensor(slot_counts, ["int32"]), block_shift)
    scoring = read_scoring(
        reader,
        config,
        queries=queries,
        keys=keys,
        weights=weights,
        seq_lens=seq_lens,
        key_scales=key_scales,
        key_table=key_table,
        starts=starts,
        next_n=next_n,
        compress_ratio=compress_ratio,
        requests=named,
        relative=reader.choice(relative, None, "lengths")["lengths"],
        given=given,
        sms=sms,
        owns_gpu=owns_gpu,
        min_length=min_length,
        first_row=first_row,
        end_row=end_row,
    )
    rows = queries.shape[0]
    cols = scoring.params.windows.cols
    scores = reader.tensor(out, ["float32"])
    width = ptx.choose(origin_mask != 0, scores.shape[1], Int64(cols))
    height = ptx.choose(is_scratch, cutlass.max(scores.shape[0], end_row - first_row), rows)
    reader.require(scores.has_shape(height, width) & (width <= MAX_KEYS))
    reader.require_writable(scores, rank=2)
    reader.refuse_unless_valid()

    table = tables.starting_at(tables.table_of(scores), Int32(first_row))
    output = EpilogueParams(table, Int32(rows), Int32(width), Int32(masks), origin_mask, Int32(is_scratch))
    max_length = ptx.choose(is_scratch, Int32(width), cols)
    params = scoring.params._replace(max_length=max_length, follows_own=Int32((first_row > 0) & ~listed.present))
    if (cols > 0) & (width > 0):
        _launch_kernel(config, stream, scoring._replace(params=params), output)


def read_scoring(
    reader: Reader,
    config: ScoreConfig,
    *,
    queries: cute.Tensor,
    keys: Argument,
    weights: Argument,
    seq_lens: Argument,
    key_scales: Argument,
    key_table: Argument,
    starts: Argument,
    next_n: Argument,
    compress_ratio: Argument,
    requests: TensorView,
    relative: Boolean,
    given: gather.GivenLists | None = None,
    sms: Int32,
    owns_gpu: Boolean,
    min_length: Int32,
    first_row: Int64,
    end_row: Int64,
) -> ScoreSetup:
    """Read the queries, the keys and the windows. Only paged keys use `requests`."""
    rows = queries.shape[0]
    query_params = read_queries(reader, config.dtype, config.heads, queries, weights)
    key_vectors, scales, pages, page_size = read_keys(
        reader, config.key_dtype, config.dim, config.paged, keys, key_scales, query_params.vectors.address
    )
    table = reader.tensor(key_table, INDEX_DTYPES)
    reader.require(table.present == config.paged)
    cols = table.shape[1] * page_size if config.paged else page_size
    reader.require((table.shape[1] <= MAX_KEYS) & (cols <= MAX_KEYS))
    windows, batch = read_windows(
        reader,
        rows=rows,
        cols=cols,
        seq_lens=seq_lens,
        starts=starts,
        next_n=next_n,
        compress_ratio=compress_ratio,
        relative=relative,
    )
    named, rows_per_request = tables.read_requests(reader, table, requests, rows, batch)
    reader.require((first_row >= 0) & (first_row < end_row) & (end_row <= rows))
    if given:
        given.check(reader, rows, end_row - first_row)
    reader.refuse_unless_valid()

    names_each_row = requests.present & (rows_per_request == 1) & config.paged
    finds_runs = names_each_row & (rows > cutlass.min(table.shape[0], Int64(LARGEST_DECODE)))
    own_rows = Int32(end_row - first_row)
    launched = LaunchedRows(Int32(first_row), own_rows, cutlass.min(rows_per_request, own_rows), finds_runs)
    lists = None
    if given:  # no two rows share their keys
        lists, windows = given.with_windows(windows, Int32(first_row))
        launched = launched._replace(rows_per_request=Int32(1), finds_runs=Boolean(False))
    tiling, blocks = tile_rows(config, launched, windows.cols, sms, owns_gpu)
    scales_aligned = (scales.address | scales.row_stride) % VECTOR_BYTES == 0
    # If the keys are read once, L2 had better keep the scores, which are read next.
    read_once = (tiling.row_tiles_per_request.divisor == 1) & ~finds_runs
    params = ScoreParams(
        query_params,
        KeyParams(
            vectors=key_vectors,
            scales=scales,
            table=tables.table_of(table),
            pages=Int32(pages),
            page_shift=tables.make_divisor(Int32(page_size)).shift,
            cache_policy=ptx.choose(read_once, Int64(tiles.EVICT_FIRST), Int64(tiles.EVICT_NORMAL)),
            bulk_scales=Int32(scales_aligned & (scales.column_stride == config.scale_bytes) & config.fills_scales),
            requests=named,
            rows_per_request=tables.make_divisor(rows_per_request),
            columns=lists,
        ),
        windows,
        min_length,
        max_length=windows.cols,
        follows_own=Int32(0),
        owns_gpu=Int32(owns_gpu),
        tiling=tiling,
    )
    return ScoreSetup(params, batch, Int32(page_size), blocks)


def read_queries(reader: Reader, dtype: str, max_heads: int, queries: cute.Tensor, weights: Argument) -> QueryParams:
    """Read the queries and their weights."""
    rows, heads, _ = queries.shape
    reader.require((rows >= 1) & (rows <= MAX_QUERY_ROWS) & (heads >= 1) & (heads <= max_heads))
    factors = reader.tensor(weights, ["float32", "bfloat16", "float16"])
    reader.require(factors.has_shape(rows, heads), when=factors.present)
    item_bytes = KEY_ITEM_BYTES[dtype]
    row_stride, head_stride = (Int64(stride) * item_bytes for stride in queries.stride[:2])
    vectors = Table(Int64(queries.iterator.toint()), row_stride, head_stride, Int32(item_bytes))
    return QueryParams(vectors, tables.table_of(factors), Int32(factors.has_dtype("bfloat16")), Int32(heads))


def read_keys(
    reader: Reader, dtype: str, dim: int, paged: bool, keys: Argument, key_scales: Argument, any_address: Int64
) -> tuple[Table, Table, Int64, Int64]:
    """Read the vectors and the scales as tables of `[pages, keys per page]`, and return those two sizes too."""
    rank = 3 if paged else 2
    items = dim // 2 if dtype == MXFP4 else dim
    item_bytes = 1 if dtype == MXFP4 else KEY_ITEM_BYTES[dtype]
    vectors = reader.tensor(keys, [dtype], max_rank=rank)
    reader.require(vectors.has_shape(*vectors.shape[:-1], items))
    if paged:
        pages, page_size, _ = vectors.shape
        reader.require((pages <= INT32_MAX) & (page_size >= 1) & (page_size <= MAX_PAGE_SIZE))
        reader.require((page_size & (page_size - 1)) == 0)
        page_stride, key_stride, _ = vectors.strides
    else:
        pages = Int64(1)
        page_size = vectors.shape[0]
        page_stride = Int64(0)
        key_stride = vectors.strides[0]
    exist = (pages > 0) & (page_size > 0)

    if dtype == MXFP4:
        groups = dim // MX_GROUP_ITEMS
        scales = reader.tensor(key_scales, ["float8_e8m0fnu"], max_rank=rank)
        reader.require(scales.has_shape(*vectors.shape[:-1], groups))
        is_aligned = (scales.address | scales.strides[0] | scales.strides[-2]) % groups == 0
        reader.require(is_aligned & (scales.strides[-1] == 1), when=exist)
    else:
        scales = reader.tensor(key_scales, ["float32"])
        reader.require(scales.has_shape(*vectors.shape[:-1]), when=scales.present)
    scale_table = tables.table_of(
        scales._replace(strides=scales.strides[:2] if paged else (Int64(0), scales.strides[0]))
    )

    # TMA wants an address and aligned strides even where it will not use them.
    page_bytes = ptx.choose(pages > 1, page_stride, items) * item_bytes
    key_bytes = ptx.choose(exist & (page_size > 1), key_stride, items) * item_bytes
    address = ptx.choose(exist, vectors.address, any_address)
    reader.require(((address | page_bytes | key_bytes) % VECTOR_BYTES == 0) & (vectors.strides[-1] == 1), when=exist)
    return Table(address, page_bytes, key_bytes, Int32(item_bytes)), scale_table, pages, page_size


def _launch_kernel(config: ScoreConfig, stream: CUstream, scoring: ScoreSetup, output: EpilogueParams) -> None:
    keys = scoring.params.keys
    key_map = tiles.map_keys(config, keys.vectors, keys.pages, scoring.page_size)
    launch_scorer(config, stream, kernel.score(config, scoring.params, key_map, output), scoring.blocks)


def launch_scorer(config: ScoreConfig, stream: CUstream, scorer: Any, blocks: Int32) -> None:
    """Launch a kernel that is the scorer with some epilogue."""
    scorer.launch(
        grid=[blocks, 1, 1],
        block=[config.threads, 1, 1],
        smem=config.shared_bytes,
        min_blocks_per_mp=1,  # ptxas ignores setmaxnreg without it
        use_pdl=config.limits.has_sm90_instructions,
        stream=stream,
    )
