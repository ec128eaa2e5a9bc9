"""Scoring in vLLM's `sparse_attn_indexer` op and in GLM-5.3-Flash's copy, and selection wherever its dispatcher runs.

The op is opaque to `torch.compile`, and it looks these functions up each time it runs or is captured.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from dsa_indexer.integrations.servers import startup
from dsa_indexer.integrations.servers.calls import PAGE_SIZE, Scores, score_packed, score_paged, select
from dsa_indexer.integrations.servers.plugin import Check, module
from dsa_indexer.integrations.servers.vllm import step
from dsa_indexer.integrations.servers.vllm.plugin import MODELS, OP, PLUGIN, allowed_sms
from dsa_indexer.ops.arguments import Refusal

_POOLED_OP = f"{MODELS}.glm5next.nvidia.sparse_indexer"
_TOP_K = "vllm.model_executor.layers.indexer_topk"
_PARALLEL = "vllm.distributed.parallel_state"

PLUGIN.optional(_POOLED_OP)
PLUGIN.leaves(f"{OP}:deep_select_topk", "it takes Blackwell's bf16 scores in a prefill")
PLUGIN.leaves(f"{OP}:fused_mqa_topk_prefill", "it is fused for Blackwell")


@PLUGIN.shortcut(f"{OP}:sparse_attn_indexer", step.OP_DIGEST)
def _run_op(body: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Serve a usual step whole. Any other goes through the op and the hooks below, which also report any refusal."""
    try:
        buffer = step.serve_step(_is_prepared, *args, **kwargs)
    except Refusal:
        buffer = None
    if buffer is None:
        return body(*args, **kwargs)
    PLUGIN.note_served("sparse_attn_indexer")
    return buffer


@PLUGIN.around(f"{OP}:use_fused_mqa_topk")
@PLUGIN.around(f"{_POOLED_OP}:use_fused_mqa_topk")
def _begin_op(
    original: Callable[..., bool],
    *,
    query_shape: tuple[int, int],
    topk: int,
    fp4_cache: bool,
    full_context: bool,
    candidate_selection: bool = False,
) -> bool:
    """Note what the op is about to do. It asks this first, also in the run that profiles memory at start-up."""
    if PLUGIN.prepare(_start_op, topk, query_shape, fp4_cache):
        step.only_selected.set(_context_ranks() == 1)  # the context-parallel merge reads the chosen scores
    return original(
        query_shape=query_shape,
        topk=topk,
        fp4_cache=fp4_cache,
        full_context=full_context,
        candidate_selection=candidate_selection,
    )


@PLUGIN.instead_of(f"{OP}:fp8_fp4_mqa_logits")
@PLUGIN.instead_of(f"{_POOLED_OP}:fp8_fp4_mqa_logits")
def _score_prefill(
    q: tuple[Tensor, Tensor | None],
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seqlen_ks: Tensor,
    cu_seqlen_ke: Tensor,
    max_seqlen_k: int,
    logits_dtype: torch.dtype = torch.float32,
) -> Scores:
    queries = plain_fp8(q, logits_dtype)
    sms = allowed_sms()
    scores = score_packed(queries, kv, weights, cu_seqlen_ks, cu_seqlen_ke, sms, max_seqlen_k)
    return scores if step.only_selected.get() else scores.compute()


@PLUGIN.instead_of(f"{OP}:fp8_fp4_paged_mqa_logits")
@PLUGIN.instead_of(f"{_POOLED_OP}:fp8_fp4_paged_mqa_logits")
def _score_decode(
    q: tuple[Tensor, Tensor | None],
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_tables: Tensor,
    schedule_metadata: Tensor,
    max_model_len: int,
    logits_dtype: torch.dtype = torch.float32,
    indices: Tensor | None = None,
) -> Scores:
    queries = plain_fp8(q, logits_dtype)
    sms = allowed_sms()
    scores = score_paged(queries, kv_cache, weights, context_lens, block_tables, max_model_len, sms)
    if not step.only_selected.get():
        return scores.compute()
    if shared := _shared_keys(block_tables):
        scores.share_keys(*shared)
    return scores


def _shared_keys(table: Tensor) -> tuple[Tensor, Tensor] | None:
    """Find the running step's record of the decodes with this table, and from it which rows share their keys."""
    context = module("vllm.forward_context")
    layers = context.get_forward_context().attn_metadata if context.is_forward_context_available() else None
    for metadata in layers.values() if isinstance(layers, dict) else ():
        if getattr(getattr(metadata, "decode", None), "block_table", None) is table:
            return step.shared_keys(metadata)
    return None


@PLUGIN.instead_of(f"{_TOP_K}:SparseIndexerTopk.forward_prefill")
def _select_prefill(
    self: Any, logits: Scores, row_starts: Tensor | None, row_ends: Tensor, topk_indices: Tensor, topk_tokens: int
) -> None:
    _require_selection(self, topk_tokens, logits.dtype)
    if row_starts is not None:
        raise Refusal("it has starts, which only Intel's GPUs give")
    select(logits, row_ends, topk_tokens, out=topk_indices)


@PLUGIN.instead_of(f"{_TOP_K}:SparseIndexerTopk.forward")
def _select_decode(
    self: Any, logits: Scores, seq_lens: Tensor, next_n: int, topk_indices: Tensor, topk_tokens: int, max_seq_len: int
) -> None:
    _require_selection(self, topk_tokens, logits.dtype)
    select(logits, seq_lens, topk_tokens, next_n=next_n, out=topk_indices)


def plain_fp8(q: tuple[Tensor, Tensor | None], logits_dtype: torch.dtype) -> Tensor:
    """Return the queries, or refuse the formats of Blackwell."""
    queries, block_scales = q
    if block_scales is not None or logits_dtype != torch.float32:
        raise Refusal("FP4, MXFP8 and bf16 scores are not covered")
    return queries


def _require_selection(selector: Any, k: int, dtype: torch.dtype) -> None:
    """Refuse unless this selection is ours. Some models select without the op, and so are first seen here."""
    backend = getattr(selector, "_backend", None)
    if backend != "auto":  # a model that names a backend may count on its order of slots
        raise Refusal(f"the backend {backend!r} was asked for by name")
    if not PLUGIN.prepare(startup.start_selection, k, dtype, _selection_checks):
        raise Refusal("it was turned off at start-up")


def _is_prepared(k: int, query_shape: torch.Size) -> bool:
    return PLUGIN.prepare(_start_op, k, query_shape, False)


def _context_ranks() -> int:
    return module(_PARALLEL).get_dcp_world_size_and_rank()[0]


def _start_op(device: torch.device, k: int, query_shape: tuple[int, int], has_fp4_keys: bool) -> Iterable[Check]:
    """Load all the binaries that the op will use, prepare its selections, and return the checks of its scoring."""
    heads, dim = query_shape
    scoring = startup.Scoring(heads, heads, dim)
    is_scored = not has_fp4_keys and startup.is_scored(device, scoring)
    dtypes = _selected_dtypes(device, k)
    startup.start_model(PLUGIN, device, k, dtypes, scoring if is_scored else None, _selection_checks)
    return _scoring_checks(device, heads, dim) if is_scored else []


def _selected_dtypes(device: torch.device, k: int) -> set[torch.dtype]:
    """Return the dtypes in which the op will hand its scores to the dispatcher, by asking what it asks."""
    config = module("vllm.config").get_current_vllm_config_or_none()
    if config is None:
        return {torch.float32}
    if config.kernel_config.sparse_indexer_topk_backend != "auto":
        return set()
    dtype = getattr(torch, config.attention_config.resolve_indexer_logits_dtype("float32"))
    selector = module(_TOP_K).get_indexer_topk("auto")
    row = torch.empty(1, 1024, dtype=dtype, device=device)
    decodes_in_bf16 = _context_ranks() == 1 and selector.takes_bf16_logits(row, k, 1)
    dtypes = {torch.bfloat16 if decodes_in_bf16 else torch.float32}
    if not selector.prefill_takes_bf16_logits(row, k, _context_ranks()):  # or else DeepSelect serves the prefill
        dtypes.add(torch.float32)
    return dtypes


def _scoring_checks(device: torch.device, heads: int, dim: int) -> Iterator[Check]:
    op = module(OP)
    trial = startup.TrialKeys(device, heads, dim)

    def prefill() -> Tensor:
        q = (trial.queries, None)
        scores = op.fp8_fp4_mqa_logits(q, trial.kv, trial.weights, trial.starts, trial.ends, trial.width)
        return trial.within_windows(scores)

    yield "a prefill's scores", prefill
    yield decode_check(op, trial)


def decode_check(caller: ModuleType, trial: startup.TrialKeys) -> Check:
    """Return the check of the paged scorer, as a module of the server has imported it."""

    def decode() -> Tensor:
        q = (trial.queries[:, None], None)
        lengths = trial.lengths[:, None]
        schedule = caller.get_paged_mqa_logits_metadata(lengths, PAGE_SIZE, allowed_sms())
        inputs = (q, trial.cache, trial.weights, lengths, trial.table, schedule, trial.width)
        return trial.within_windows(caller.fp8_fp4_paged_mqa_logits(*inputs))

    return "a decode step's scores", decode


def _selection_checks(trial: startup.TrialScores) -> Iterator[Check]:
    k = trial.k
    cols = trial.scores.shape[1]
    dtype = trial.scores.dtype
    selector = module(_TOP_K).get_indexer_topk("auto")

    def prefill() -> Tensor:
        columns = trial.new_slots()
        selector.forward_prefill(trial.scores, None, trial.lengths, columns, k)
        return trial.chosen(columns)

    def decode(next_n: int) -> Tensor:
        columns = trial.new_slots()
        selector(trial.scores, trial.lengths.view(-1, next_n), next_n, columns, k, cols)
        return trial.chosen(columns)

    if dtype == torch.float32:  # the server's kernel takes no other
        yield f"a prefill's selection from {cols} scores", prefill
    yield f"a decode step's selection from {cols} scores", functools.partial(decode, 1)
    yield f"the drafts' selection from {cols} scores", functools.partial(decode, 2)
