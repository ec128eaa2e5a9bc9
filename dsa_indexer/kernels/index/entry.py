"""The host function of an `index` binary: it checks the arguments, and launches the five fused kernels in turn."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Int32, Int64

from dsa_indexer.kernels.index import finish, rescore, threshold
from dsa_indexer.kernels.index.config import THRESHOLD_THREADS, IndexConfig
from dsa_indexer.kernels.index.filter import filter_scores
from dsa_indexer.kernels.index.lists import Lists
from dsa_indexer.kernels.output.params import OutputParams, read_outputs
from dsa_indexer.kernels.primitives.ffi import INDEX_DTYPES, Argument, Reader
from dsa_indexer.kernels.primitives.tables import Table
from dsa_indexer.kernels.primitives.warp import LANES
from dsa_indexer.kernels.score import entry, tiles
from dsa_indexer.kernels.score.entry import ScoreSetup, read_scoring
from dsa_indexer.kernels.select.keys import tie_flip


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
    is_chunk: Boolean,
    scratch: Int64,
    list_bytes: Int64,
    rank: Int32,
) -> None:
    """Score and select, with `list_bytes` of `scratch` for each row. A window under `min_length` is not scored."""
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
        is_chunk=is_chunk,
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
    reader.refuse_unless_valid()

    lists = Lists(Table(scratch, list_bytes, Int64(4), Int32(4)), Int32(rows), slots, flip, rank)
    _launch_kernels(config, stream, scoring, lists, sorts, outputs)


def _launch_kernels(
    config: IndexConfig,
    stream: CUstream,
    scoring: ScoreSetup,
    lists: Lists,
    deterministic: Int32,
    outputs: OutputParams,
) -> None:
    """Launch the five kernels, each of which waits for the one before it."""
    scorer = config.scorer
    params = scoring.params
    rows = lists.rows
    keys = params.keys
    key_map = tiles.map_keys(scorer, keys.vectors, keys.pages, scoring.page_size) if scorer.uses_tma else None

    def run(kernel: Any, blocks: Int32, threads: int, shared_bytes: int, blocks_per_sm: int = 1) -> None:
        kernel.launch(
            grid=[blocks, 1, 1],
            block=[threads, 1, 1],
            smem=shared_bytes,
            min_blocks_per_mp=blocks_per_sm,
            preferred_smem_carveout=100,  # the same in all five, so that no SM must drain to change it
            use_pdl=True,
            stream=stream,
        )

    tiling = params.tiling
    sms = tiling.sms.divisor
    sampling = params._replace(
        min_length=lists.rank * config.sparsity,  # a shorter window gets no threshold
        tiling=tiling._replace(blocks_per_wave=tiling.sms, whole_shares=sms),  # too brief to cut any shares up
    )
    waves = scoring.blocks // tiling.blocks_per_wave.divisor
    run(threshold.score_sample(config, sampling, lists), waves * sms, scorer.threads, scorer.shared_bytes)
    run(threshold.find_threshold(config, params.windows, lists), rows, THRESHOLD_THREADS, threshold.SHARED_BYTES)
    run(filter_scores(config, params, key_map, lists), scoring.blocks, scorer.threads, config.filter_bytes)

    rescorer = config.rescorer
    alone = params._replace(tiling=tiling._replace(query_tiles=Int32(1), stages=Int32(rescorer.max_stages)))
    rescoring_blocks = cutlass.max(cutlass.min(rows, sms), (rows + LANES - 1) // LANES)
    rescoring_bytes = rescorer.shared_bytes + rescore.storage_of(config).size_in_bytes()
    run(rescore.rescore(config, alone, key_map, lists), rescoring_blocks, rescorer.threads, rescoring_bytes)

    finishing = finish.finish(config, params, lists, deterministic, outputs)
    run(finishing, rows, config.threads, finish.storage_of(config).size_in_bytes(), 1024 // config.threads)
