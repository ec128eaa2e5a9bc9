"""Scoring in SGLang's DSA `Indexer`, as in DeepSeek V3.2 and GLM-5."""

from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from dsa_indexer.integrations.servers import startup
from dsa_indexer.integrations.servers.calls import PAGE_SIZE, Scores, score_packed, score_paged, setting
from dsa_indexer.integrations.servers.plugin import Check, module
from dsa_indexer.integrations.servers.sglang.plugin import ATTENTION, PLUGIN, allowed_sms, rows_per_request
from dsa_indexer.integrations.servers.sglang.selection import KERNELS, report_settings, selection_checks
from dsa_indexer.ops.arguments import Refusal

_INDEXER = f"{ATTENTION}.dsa.dsa_indexer"

# The indexer whose decode step is running, and its rows for each request.
_decoding: ContextVar[tuple[Any, int]] = ContextVar("decoding", default=(None, 1))

PLUGIN.leaves(f"{_INDEXER}:Indexer._run_sampled_prefill_topk", "it is the server's own fused kernel")


@PLUGIN.once_built(f"{_INDEXER}:Indexer")
def _built(self: Any) -> None:
    module(KERNELS)  # the server would import it in its first call, which is late to find a changed signature
    report_settings()
    # A model has an indexer in every layer, and those that are alike need one start between them.
    sizes = [getattr(self, name, None) for name in ("index_topk", "n_heads", "head_dim")]
    has_gate = getattr(self, "linear_gate", None) is not None
    PLUGIN.prepare(_start_indexer, type(self), *sizes, has_gate, indexer=self)


@PLUGIN.instead_of(f"{_INDEXER}:Indexer._mqa_logits")
def _score_prefill(
    self: Any, q_fp8: Tensor, kv_fp8: tuple[Tensor, Tensor], weights: Tensor, ks: Tensor, ke: Tensor
) -> Scores:
    if module(_INDEXER).use_bf16_indexer_logits():
        raise Refusal("bf16 scores are not covered")
    return score_packed(q_fp8, kv_fp8, weights, ks, ke, allowed_sms())


@PLUGIN.around(f"{_INDEXER}:Indexer._get_topk_paged")
def _decode(
    original: Callable[..., Tensor],
    self: Any,
    forward_batch: Any,
    layer_id: int,
    q_fp8: Tensor,
    weights: Tensor,
    metadata: Any,
) -> Tensor:
    with setting(_decoding, (self, rows_per_request(forward_batch, metadata))):
        return original(self, forward_batch, layer_id, q_fp8, weights, metadata)


@PLUGIN.instead_of(f"{_INDEXER}:deepgemm_paged_mqa_logits_split")
def _score_decode(
    fp8_paged_mqa_logits_fn: Callable[..., Tensor],
    q_fp8: Tensor,
    kv_cache_fp8: Tensor,
    weights: Tensor,
    ctx_lens_2d: Tensor,
    block_tables: Tensor,
    schedule_metadata: Tensor,
    max_seq_len: int,
    *,
    q_offset: int,
) -> Scores:
    """Score a whole batch. Below this function, the server would cut one of more rows than SMs up and copy it."""
    indexer, next_n = _decoding.get()
    if not _scores_plain_fp8(indexer):
        raise Refusal(f"{type(indexer).__name__} scores in its own way")
    if ctx_lens_2d.shape != (q_offset, 1) or block_tables.shape[0] != q_offset or q_offset % next_n:
        raise Refusal("the lengths and the table do not have a row for each token")
    batch = q_offset // next_n
    queries = q_fp8[:q_offset].unflatten(0, (batch, next_n))
    lengths = ctx_lens_2d.view(batch, next_n)
    table = block_tables[::next_n]
    return score_paged(queries, kv_cache_fp8, weights[:q_offset], lengths, table, max_seq_len, allowed_sms())


def _scores_plain_fp8(indexer: Any) -> bool:
    """Say whether an indexer scores as the plain one does. A subclass, such as the one for FP4 keys, may not."""
    return getattr(type(indexer), "_paged_mqa_logits", None) is module(_INDEXER).Indexer._paged_mqa_logits


def _start_indexer(device: torch.device, *_: Any, indexer: Any) -> Iterable[Check]:
    """Load all the binaries that an indexer will use, prepare its selections, and return the checks of its scoring."""
    layer = module(_INDEXER)
    k = indexer.index_topk
    # With --enable-flashindexer, a gate picks a few of the heads for a prefill.
    prefill_heads = indexer.n_heads if indexer.linear_gate is None else layer.FLASHINDEXER_TOPK_HEADS
    scoring = startup.Scoring(prefill_heads, indexer.n_heads, indexer.head_dim)
    is_scored = _scores_plain_fp8(indexer) and startup.is_scored(device, scoring)
    dtypes = [torch.float32, torch.bfloat16] if layer.use_bf16_indexer_logits() else [torch.float32]
    startup.start_model(PLUGIN, device, k, dtypes, scoring if is_scored else None, selection_checks)
    return _scoring_checks(device, indexer, scoring) if is_scored else []


def _scoring_checks(device: torch.device, indexer: Any, scoring: startup.Scoring) -> Iterator[Check]:
    layer = module(_INDEXER)
    packed = startup.TrialKeys(device, scoring.prefill_heads, scoring.dim)
    paged = startup.TrialKeys(device, scoring.decode_heads, scoring.dim)

    def prefill() -> Tensor:
        scores = indexer._mqa_logits(packed.queries, packed.kv, packed.weights, packed.starts, packed.ends)
        return packed.within_windows(scores, packed.starts)

    def decode() -> Tensor:
        lengths = paged.lengths[:, None]
        schedule = layer.resolve_paged_mqa_logits_metadata_fn()(lengths, PAGE_SIZE, layer.resolve_num_sms())
        inputs = (paged.queries, paged.cache, paged.weights, lengths, paged.table, schedule, paged.width)
        with setting(_decoding, (indexer, 1)):
            scores = layer.deepgemm_paged_mqa_logits_split(indexer._paged_mqa_logits, *inputs, q_offset=len(lengths))
        return paged.within_windows(scores)

    if not layer.use_bf16_indexer_logits():
        yield "a prefill's scores", prefill
    yield "a decode step's scores", decode
