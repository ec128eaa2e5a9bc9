"""Launches the fused kernels on a chunk."""

from torch import Tensor

from dsa_indexer.jit import cache
from dsa_indexer.kernels.fused.config import Config
from dsa_indexer.ops.index import fused_plan
from dsa_indexer.ops.index.call import Call, scoring_of, selection_of
from dsa_indexer.ops.indexer import launch as scorer
from dsa_indexer.ops.results import AnyResult
from dsa_indexer.ops.top_k import launch as selector


def config_for(call: Call) -> Config | None:
    """That which goes with the scorer of a CUDA call, if there is one."""
    return fused_plan.variant(scorer.config_for(scoring_of(call)), call.k)


def launch(call: Call, result: AnyResult, lists: Tensor, config: Config, min_length: int) -> None:
    """`lists` is fp32, with `config.list_bytes` for each row. A window under `min_length` is listed, and not scored."""
    if call.page_table is not None and call.page_table.stride()[1] != 1:
        call = call._replace(page_table=call.page_table.contiguous())
    scoring = scorer.readable(scoring_of(call))
    _, scored = scorer.pack(scoring, config.scorer, None, min_length)
    written, options = selector.pack_outputs(selection_of(call, lists), result, len(lists))
    rank = fused_plan.sample_rank(call.k, config.sparsity, config.risk)
    cache.load(config)(
        lists,
        call.k, selector.TIE_FLIPS[call.ties], call.deterministic, rank,
        *scorer.addresses(scoring), *scored, *written, *options,
    )  # fmt: skip
