"""Qwen's indexer in vLLM, which scores and selects in one function for decode and one for prefill."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from dsa_indexer.integrations.servers import calls, startup, tables
from dsa_indexer.integrations.servers.plugin import Check, module
from dsa_indexer.integrations.servers.vllm.plugin import MODELS, PLUGIN
from dsa_indexer.kernels.score.config import PART_KEYS
from dsa_indexer.ops.arguments import Refusal
from dsa_indexer.ops.score.validation import PAGE_SIZES

_LAYER = f"{MODELS}.qwen4_exp.nvidia.qsa_indexer"
_KERNELS = f"{MODELS}.qwen4_exp.nvidia.ops.qsa_indexer"

PLUGIN.optional(_LAYER, _KERNELS)


@PLUGIN.once_built(f"{_LAYER}:QSAIndexer")
def _built(layer: Any) -> None:
    _require_auto(layer.topk_backend)
    PLUGIN.prepare(_start, layer.block_topk, layer.index_n_heads, layer.index_head_dim, layer.indexer_dtype)


@PLUGIN.instead_of(f"{_KERNELS}:qsa_select_paged_decode")
def _decode(
    q: Tensor,
    k_cache: Tensor,
    page_table: Tensor,
    visible_blocks: Tensor,
    token_topk: int,
    compress_ratio: int,
    decode_query_len: int,
    block_indices: Tensor,
    topk_backend: str = "auto",
) -> None:
    _require_auto(topk_backend)
    page_size = k_cache.shape[1]
    if page_size < PART_KEYS or page_size not in PAGE_SIZES:  # cutting them up would take longer than we gain
        raise Refusal(f"its own kernel is as fast in a decode step on pages of {page_size} keys")
    _index(q, k_cache, page_table, visible_blocks.view(-1, decode_query_len), block_indices)


@PLUGIN.instead_of(f"{_KERNELS}:qsa_select_paged_prefill")
def _prefill(
    q: Tensor,
    k_cache: Tensor,
    page_table: Tensor,
    query_start_loc: Tensor,
    visible_blocks: Tensor,
    token_topk: int,
    compress_ratio: int,
    max_query_len: int,
    block_indices: Tensor,
    max_seq_len: int,
    topk_backend: str = "auto",
) -> None:
    _require_auto(topk_backend)
    table = page_table[:, : max_seq_len // compress_ratio // k_cache.shape[1] + 1]
    if len(table) == 1:
        _index(q, k_cache, table, visible_blocks[None], block_indices)
    else:
        requests = tables.requests_of_rows(query_start_loc - query_start_loc[0], len(q))
        _index(q, k_cache, table, visible_blocks, block_indices, requests)


def _index(
    queries: Tensor, cache: Tensor, table: Tensor, lengths: Tensor, out: Tensor, requests: Tensor | None = None
) -> None:
    calls.require_scoring(queries.device, *queries.shape[1:])
    keys, table = tables.in_even_pages(cache[:, :, 0], table)
    calls.index(queries, keys, None, lengths, out.shape[1], key_table=table, requests=requests, out=out)


def _require_auto(backend: str) -> None:
    if backend != "auto":
        raise Refusal(f"the backend {backend!r} was asked for by name")


def _start(device: torch.device, k: int, heads: int, dim: int, dtype: torch.dtype) -> Iterable[Check]:
    startup.load_scoring(device, k, dtype, heads, dim, "paged", "small_pages")  # the cache is laid out later
    return _checks(startup.TrialKeys(device, heads, dim), k, dtype)


def _checks(trial: startup.TrialKeys, k: int, dtype: torch.dtype) -> Iterator[Check]:
    kernels = module(_KERNELS)
    inputs = (trial.queries.to(dtype), trial.pages.to(dtype)[:, :, None], trial.table)

    def chosen_by(select: Any) -> Tensor:
        columns = trial.lengths.new_empty(len(trial.lengths), k)
        select(block_indices=columns)
        return trial.chosen_unweighted(columns)

    bounds = torch.arange(len(trial.table) + 1, dtype=torch.int32, device=trial.table.device)
    decode = functools.partial(kernels.qsa_select_paged_decode, *inputs, trial.lengths, k, 1, 1)
    prefill = functools.partial(
        kernels.qsa_select_paged_prefill, *inputs, bounds, trial.lengths, k, 1, 1, max_seq_len=trial.width
    )
    yield "Qwen's decode step", functools.partial(chosen_by, decode)
    yield "Qwen's prefill", functools.partial(chosen_by, prefill)
