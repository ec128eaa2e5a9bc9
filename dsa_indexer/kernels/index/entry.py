"""The host function of a fused binary, which launches the five kernels. Each waits for the one before it."""

from functools import partial
from typing import Any

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64

from dsa_indexer.kernels.index import finish, rescore, sample, sieve, threshold
from dsa_indexer.kernels.index.config import THRESHOLD_THREADS, IndexConfig
from dsa_indexer.kernels.index.lists import Lists
from dsa_indexer.kernels.primitives.tables import make_table, placeholders
from dsa_indexer.kernels.primitives.warp import LANES
from dsa_indexer.kernels.score import entry as scorer
from dsa_indexer.kernels.top_k import entry as top_k


@cute.jit
def launch(
    config: cutlass.Constexpr[IndexConfig],
    stream: CUstream,
    scratch: cute.Tensor,
    k: Int32, tie_flip: Int32, deterministic: Int32, rank: Int32,
    *arguments: Int32 | Int64,
) -> None:  # fmt: skip
    """`scratch` has a row for each list. `arguments` are for the scorer's `unpack`, then top_k's `make_outputs`."""
    split = len(placeholders(scorer.unpack))
    scored, written = arguments[:split], arguments[split:]
    inputs, key_map, blocks, _, _ = scorer.unpack(config.scorer, *scored)
    outputs, rows = top_k.make_outputs(4, k, *written), Int32(scratch.shape[0])
    lists = Lists(
        make_table(Int64(scratch.iterator.toint()), Int64(scratch.stride[0]), Int32(4)), rows, k, tie_flip, rank
    )
    run = partial(_run, stream)

    long_enough = inputs._replace(min_length=rank * config.sparsity)  # a shorter window gets no threshold
    run(sample.score_sample(config, long_enough, lists), blocks, config.scorer.threads, config.scorer.shared_bytes)
    run(threshold.find_threshold(config, inputs.windows, lists), rows, THRESHOLD_THREADS, threshold.SHARED_BYTES)
    run(sieve.sieve(config, inputs, key_map, lists), blocks, config.scorer.threads, config.sieve_bytes)

    rescorer, sms = config.rescorer, inputs.tiling.blocks_per_wave.divisor
    alone = inputs._replace(tiling=inputs.tiling._replace(query_tiles=Int32(1), stages=Int32(rescorer.max_stages)))
    rescoring_blocks = cutlass.max(cutlass.min(rows, sms), (rows + LANES - 1) // LANES)
    rescoring_bytes = rescorer.shared_bytes + rescore.storage_of(config).size_in_bytes()
    run(rescore.rescore(config, alone, key_map, lists), rescoring_blocks, rescorer.threads, rescoring_bytes)

    finishing = finish.finish(config, inputs, lists, deterministic, outputs)
    run(finishing, rows, config.threads, finish.storage_of(config).size_in_bytes(), 1024 // config.threads)


def _run(stream: CUstream, kernel: Any, blocks: Int32, threads: int, shared_bytes: int, blocks_per_sm: int = 1) -> None:
    kernel.launch(
        grid=[blocks, 1, 1],
        block=[threads, 1, 1],
        smem=shared_bytes,
        min_blocks_per_mp=blocks_per_sm,
        preferred_smem_carveout=100,  # the same in all five, so that no SM must drain to change it
        use_pdl=True,
        stream=stream,
    )


def example_arguments(config: IndexConfig) -> tuple:
    """Stand-ins for what follows `stream`, from which the compiler takes the types."""
    scratch, *scored = scorer.example_arguments(config.scorer)
    return scratch, *placeholders(launch), *scored, *placeholders(top_k.make_outputs)[1:]
