"""Qwen's indexer in SGLang. We choose the compressed keys, and the server expands them to tokens."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from dsa_indexer.integrations.servers import calls, startup
from dsa_indexer.integrations.servers.plugin import Check, module
from dsa_indexer.integrations.servers.sglang.plugin import ATTENTION, PLUGIN

_LAYER = f"{ATTENTION}.qsa.qsa_indexer"

PLUGIN.optional(_LAYER)


@PLUGIN.once_built(f"{_LAYER}:QSAIndexer")
def _built(layer: Any) -> None:
    PLUGIN.prepare(_start, layer.block_topk, layer.index_n_heads, layer.index_head_dim, layer=layer)


@PLUGIN.instead_of(f"{_LAYER}:QSAIndexer.select_prefill_tokens")
def _prefill(
    self: Any,
    q: Tensor,
    compressed_keys: Tensor,
    row_starts: Tensor,
    row_ends: Tensor,
    query_positions: Tensor,
    sequence_lengths_for_rows: Tensor,
    max_row_keys: int | None = None,
    *,
    defer_expansion: bool = False,
) -> Tensor:
    chosen = _index(self, q, compressed_keys[:, 0], row_ends, starts=row_starts, relative="indices")
    return chosen if defer_expansion else _expand(self, chosen, query_positions, sequence_lengths_for_rows)


@PLUGIN.instead_of(f"{_LAYER}:QSAIndexer.select_decode_tokens")
def _decode(
    self: Any,
    q: Tensor,
    compressed_cache: Tensor,
    compressed_page_table: Tensor,
    compressed_lengths: Tensor,
    max_model_len: int,
    query_positions: Tensor,
    sequence_lengths: Tensor,
    defer_expansion: bool = False,
    rows_per_request: int = 1,
) -> Tensor:
    next_n = 1 if len(q) % rows_per_request else rows_per_request
    lengths = compressed_lengths.view(-1, next_n)
    chosen = _index(self, q, compressed_cache[:, :, 0], lengths, key_table=compressed_page_table[::next_n])
    return chosen if defer_expansion else _expand(self, chosen, query_positions, sequence_lengths)


def _index(layer: Any, q: Tensor, keys: Tensor, lengths: Tensor, **options: Any) -> Tensor:
    queries = q[:, : layer.index_n_heads]  # without the zeros that pad them for the server's kernel
    calls.require_scoring(q.device, *queries.shape[1:])
    return calls.index(queries, keys, None, lengths, layer.block_topk, **options).indices


def _expand(layer: Any, chosen: Tensor, positions: Tensor, lengths: Tensor) -> Tensor:
    expand = module(_LAYER).expand_qsa_block_indices
    return expand(chosen, positions, lengths, compress_ratio=layer.compress_ratio, token_topk=layer.token_topk)


def _start(device: torch.device, k: int, heads: int, dim: int, *, layer: Any) -> Iterable[Check]:
    for dtype in torch.bfloat16, torch.float8_e4m3fn:  # the cache is made later
        startup.load_scoring(device, k, dtype, heads, dim, "packed", "paged")
    return _checks(startup.TrialKeys(device, heads, dim), layer)


def _checks(trial: startup.TrialKeys, layer: Any) -> Iterator[Check]:
    queries = trial.queries.bfloat16()
    unused = (trial.lengths, trial.lengths)  # only the expansion reads the positions and the lengths in tokens

    def prefill() -> Tensor:
        inputs = (queries, trial.kv[0].bfloat16()[:, None], trial.starts, trial.ends, *unused, trial.width)
        return trial.chosen_unweighted(layer.select_prefill_tokens(*inputs, defer_expansion=True))

    def decode() -> Tensor:
        inputs = (queries, trial.pages.bfloat16()[:, :, None], trial.table, trial.lengths, trial.width, *unused)
        return trial.chosen_unweighted(layer.select_decode_tokens(*inputs, defer_expansion=True))

    yield "Qwen's prefill", prefill
    yield "Qwen's decode step", decode
