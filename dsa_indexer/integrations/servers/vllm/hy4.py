"""Hy4-Flash's indexer in vLLM. It pads its heads for DeepGEMM, and scores even a prefill as rows of a decode step.

We score the real heads alone, and read a request's keys once for neighbouring rows. It selects through the dispatcher.
"""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from dsa_indexer.integrations.servers import calls, startup
from dsa_indexer.integrations.servers.plugin import Check, module
from dsa_indexer.integrations.servers.vllm import op
from dsa_indexer.integrations.servers.vllm.plugin import MODELS, PLUGIN, allowed_sms

_LAYER = f"{MODELS}.hy_v4_flash.nvidia.compressed_indexer"
_DIM = 128
_PADDED_HEADS = 32
_OWNERS = 5  # among the results of `prepare_groups`

# Of the running layer: its heads, and its table with the request of each row.
_heads: ContextVar[int | None] = ContextVar("heads", default=None)
_requests: ContextVar[tuple[Tensor, Tensor] | None] = ContextVar("requests", default=None)

PLUGIN.optional(_LAYER)


@PLUGIN.once_built(f"{_LAYER}:FlashCompressedIndexer")
def _built(layer: Any) -> None:
    PLUGIN.prepare(_start, layer.group_budget, layer.num_heads)


@PLUGIN.around(f"{_LAYER}:FlashCompressedIndexer.forward")
def _forward(
    original: Callable[..., Tensor], self: Any, hidden_states: Tensor, q_c: Tensor, positions: Tensor, rope: Any = None
) -> Tensor:
    with calls.setting(_heads, self.num_heads), calls.setting(_requests, None):
        return original(self, hidden_states, q_c, positions, rope)


@PLUGIN.around(f"{_LAYER}:prepare_groups")
def _note_requests(
    original: Callable[..., tuple[Tensor, ...]],
    keys: Tensor,
    positions: Tensor,
    tail: Tensor,
    table: Tensor,
    pool_table: Tensor,
    starts: Tensor,
    lengths: Tensor,
    tokens: int,
    ratio: int,
) -> tuple[Tensor, ...]:
    results = original(keys, positions, tail, table, pool_table, starts, lengths, tokens, ratio)
    if PLUGIN.is_tested():  # no signature says where a result stands
        _requests.set((pool_table, results[_OWNERS]))
    return results


@PLUGIN.instead_of(f"{_LAYER}:fp8_fp4_paged_mqa_logits")
def _score(
    q: tuple[Tensor, Tensor | None],
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_tables: Tensor,
    schedule_metadata: Tensor,
    max_model_len: int,
    logits_dtype: torch.dtype = torch.float32,
    indices: Tensor | None = None,
) -> calls.Scores:
    heads = _heads.get()
    queries = op.plain_fp8(q, logits_dtype)[:, :, :heads]
    inputs = (queries, kv_cache, weights[:, :heads], context_lens, block_tables, max_model_len)
    scores = calls.score_paged(*inputs, allowed_sms())
    if noted := _requests.get():
        table, requests = noted
        first = block_tables.storage_offset() // block_tables.stride(0)  # of this chunk of the rows
        scores.share_keys(table, requests[first : first + len(block_tables)])
    return scores


def _start(device: torch.device, k: int, heads: int) -> Iterable[Check]:
    startup.load_scoring(device, k, torch.float8_e4m3fn, heads, _DIM, "paged")
    return [op.decode_check(module(_LAYER), startup.TrialKeys(device, _PADDED_HEADS, _DIM))]
