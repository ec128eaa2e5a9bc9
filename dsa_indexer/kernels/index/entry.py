"""The host function of an `index` binary: it checks the arguments, and launches the fused kernels in turn."""

from collections.abc import Callable
from functools import partial
from typing import Any

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Int32, Int64

from dsa_indexer.kernels.index import finish, rescore, threshold
from dsa_indexer.kernels.index.config import BITMAP_ALIGNMENT, HEADER_BYTES, THRESHOLD_THREADS, IndexConfig
from dsa_indexer.kernels.index.filter import filter_scores
from dsa_indexer.kernels.index.lists import Lists
from dsa_indexer.kernels.index.prune.entry import launch_pruning, leave_pruned_rows, set_up_pruning
from dsa_indexer.kernels.output.params import OutputParams, read_outputs
from dsa_indexer.kernels.primitives import tables
from dsa_indexer.kernels.primitives.dependent_launch import launch_dependent
from dsa_indexer.kernels.primitives.ffi import INDEX_DTYPES, Argument, Reader
from dsa_indexer.kernels.primitives.tables import Table
from dsa_indexer.kernels.primitives.warp import LANES
from dsa_indexer.kernels.score import entry, tiles
from dsa_indexer.kernels.score.entry import ScoreSetup, read_scoring
from dsa_indexer.kernels.select.keys import tie_flip

_THREADS_PER_SM = 1024  # of the kernels that select, which leaves each thread 64 registers


def first_tensor(config: IndexConfig) -> cute.Tensor:
    """Describe the queries, for tvm-ffi to check."""
    return entry.first_tensor(config.scorer)


@cute.jit
def launch(
    config: cutlass.Constexpr[IndexConfig],
    stream: CUstream,
    # An `IndexCall`
    queries: cute.Tensor,
    keys: Argument,
    weights: Argument,
    seq_lens: Argument,
    k: Argument,
    key_scales: Argument,
    key_table: Argument,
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
    sms: Int32,
    owns_gpu: Boolean,
    min_length: Int32,
    first_row: Int64,
    end_row: Int64,
    scratch: Int64,
    list_bytes: Int64,
    rank: Int32,
    signals: Boolean,
    # How to prune
    bitmaps: Int64,
    span: Int32,
    forced: Int32,
    skipped: Argument,
) -> None:
    """Score and select for a chunk's windows of `min_length` or more, with `list_bytes` of `scratch` for each row.

    It must follow the launch of `top_k` that takes the other rows. It `signals` if another chunk follows.
    With a `span` it may prune, in the scratch from `bitmaps` up to the lists: see `Pruning`.
    """
    reader = Reader(device)
    named = reader.tensor(requests, INDEX_DTYPES)
    counted_from_start = reader.choice(relative, None, "lengths", "indices", "both")
    scoring = read_scoring(
        reader,
        config.scorer,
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
        relative=counted_from_start["lengths"] | counted_from_start["both"],
        sms=sms,
        owns_gpu=owns_gpu,
        min_length=min_length,
        first_row=first_row,
        end_row=end_row,
    )
    rows = queries.shape[0]
    slots = reader.positive(k, config.max_k)
    outputs = read_outputs(
        reader,
        dtype="float32",
        rows=rows,
        batch=scoring.batch,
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
    reader.require((outputs.paging.page_size.divisor != 0) | config.scorer.paged, when=named.present)
    flip = tie_flip(reader.choice(ties, "first", "last")["first"])
    sorts = reader.flag(deterministic)
    reader.require((min_length > slots) & (list_bytes >= config.list_bytes))
    skipped_keys = reader.tensor(skipped, ["int32"])
    reader.require(skipped_keys.has_shape(rows), when=skipped_keys.present)
    reader.refuse_unless_valid()

    table = tables.starting_at(Table(scratch, list_bytes, Int64(4), Int32(4)), Int32(first_row))
    sample_bytes = 4 * Int64(scoring.params.windows.cols // config.sparsity)
    folds = (HEADER_BYTES + sample_bytes > list_bytes) | config.always_folds
    lists = Lists(table, Int32(first_row), Int32(end_row), min_length, slots, flip, rank, Int32(folds))
    scoring = scoring._replace(params=scoring.params._replace(follows_own=Int32(1)))
    pruning = None
    if cutlass.const_expr(config.pruning):
        pruning = set_up_pruning(config, scoring.params, lists, bitmaps, span, forced, tables.table_of(skipped_keys))
        needed = config.pruning_bytes(Int64(span), end_row - first_row, Int64(pruning.rows_per_request))
        reader.require((span % BITMAP_ALIGNMENT == 0) & (bitmaps + needed <= scratch), when=span > 0)
        reader.refuse_unless_valid()
    _launch_kernels(config, stream, scoring, lists, pruning, sorts, outputs, Int32(signals))


def _launch_kernels(
    config: IndexConfig,
    stream: CUstream,
    scoring: ScoreSetup,
    lists: Lists,
    pruning: Any,
    deterministic: Int32,
    outputs: OutputParams,
    signals: Int32,
) -> None:
    """Launch the kernels, each of which waits for the one before it."""
    scorer = config.scorer
    params = scoring.params
    windows = params.windows
    tiling = params.tiling
    sms = tiling.sms.divisor
    keys = params.keys
    key_map = tiles.map_keys(scorer, keys.vectors, keys.pages, scoring.page_size)

    run = partial(launch_dependent, stream)

    def run_on_rows(kernel: Any, threads: int, shared_bytes: int, blocks_per_sm: int) -> None:
        """Launch one wave if it can take the rows, since idle blocks too take time to start."""
        rows = lists.end_row - lists.first_row
        blocks = cutlass.max(cutlass.min(rows, sms * blocks_per_sm), (rows + LANES - 1) // LANES)
        run(kernel, blocks, threads, shared_bytes, blocks_per_sm)

    _only_if(lists.folds != 0, lambda: run_on_rows(threshold.clear_maxima(windows, lists), THRESHOLD_THREADS, 0, 1))
    sampling = params._replace(
        min_length=cutlass.max(lists.rank * config.sparsity, lists.min_length),  # a shorter window gets no threshold
        tiling=tiling._replace(blocks_per_wave=tiling.sms, whole_shares=sms),  # too brief to cut any shares up
    )
    waves = scoring.blocks // tiling.blocks_per_wave.divisor
    run(threshold.score_sample(config, sampling, lists), waves * sms, scorer.threads, scorer.shared_bytes)
    ranking = threshold.find_threshold(config, windows, lists)
    run_on_rows(ranking, THRESHOLD_THREADS, threshold.SHARED_BYTES, _THREADS_PER_SM // THRESHOLD_THREADS)
    unpruned = params
    if config.pruning:
        _only_if(pruning.span > 0, lambda: launch_pruning(config, stream, params, key_map, lists, pruning))
        unpruned = leave_pruned_rows(params, lists, pruning)
    filtering = filter_scores(config, unpruned, key_map, lists)
    run(filtering, scoring.blocks, scorer.threads, config.filter_bytes)

    rescorer = config.rescorer
    alone = params._replace(tiling=tiling._replace(query_tiles=Int32(1), stages=Int32(rescorer.max_stages)))
    rescoring_bytes = rescorer.shared_bytes + rescore.storage_of(config).size_in_bytes()
    run_on_rows(rescore.rescore(config, alone, key_map, lists), rescorer.threads, rescoring_bytes, 1)

    finishing = finish.finish(config, windows, lists, deterministic, outputs, signals)
    run_on_rows(finishing, config.threads, finish.storage_of(config).size_in_bytes(), _THREADS_PER_SM // config.threads)


@cute.jit
def _only_if(condition: Boolean, launch_kernel: Callable[[], None]) -> None:
    if condition:
        launch_kernel()
