"""The usual call of vLLM's `sparse_attn_indexer` op, served whole: FP8 keys, decodes, and at most one chunk of prefill.

A step with any prefill runs the op eagerly in every layer, and if it is short, the host bounds its time. Most of that
time is the op's own, spent on views and on questions that only other models need. This does without them.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from dsa_indexer.compat.deep_gemm import split_cache
from dsa_indexer.integrations.servers import calls, tables
from dsa_indexer.integrations.servers.plugin import module
from dsa_indexer.integrations.servers.vllm.plugin import OP, allowed_sms
from dsa_indexer.ops.device import SM_LIMIT

# Of the op's source in vLLM 0.36.0. `serve_step` restates a part of it, and so is right for no other.
OP_DIGEST = "b1eb2edaa8f5472b0ffaffead474eb729721acb4f002966c3938f62f86b75c9e"

# Whether the running op's scores reach nothing but our hooks. Overlapped batches run it on two threads.
only_selected = ContextVar("only_selected", default=False)


def serve_step(
    is_prepared: Callable[[int, torch.Size], bool],
    hidden_states: Tensor,
    k_cache_prefix: Any,
    kv_cache: Tensor,
    q_quant: Tensor,
    q_scale: Tensor | None,
    k: Tensor | None,
    weights: Tensor,
    quant_block_size: int,
    scale_fmt: str | None,
    topk_tokens: int,
    head_dim: int,
    max_model_len: int,
    total_seq_lens: int,
    topk_indices_buffer: Tensor,
    skip_k_cache_insert: bool,
    use_pcp: bool,
    pcp_shard_decode_requests: bool,
    dense_mha_metadata_layer_name: Any,
    use_fp4_cache: bool = False,
    dcp_rank: int = 0,
    dcp_world_size: int = 1,
    cp_kv_cache_interleave_size: int = 1,
    skip_topk_buffer_clear: bool = False,
    candidate_blocks: Tensor | None = None,
    candidate_block_size: int = 0,
    candidate_write: bool = False,
    topk_backend: str = "auto",
    logits_dtype: torch.dtype = torch.float32,
    dcp_direct_topk_max_rows: int = 0,
) -> Tensor | None:
    """Do the op's work and return its buffer. After None or a `Refusal`, the op must run, and writes it all anew.

    `is_prepared` takes k and a query's shape, and says whether the plugin's start-up has left it on. The other
    arguments are the op's.
    """
    is_plain_fp8 = q_scale is None and not use_fp4_cache and logits_dtype == torch.float32
    is_only_selected = candidate_blocks is None and dcp_world_size == 1 and not use_pcp
    if not (is_plain_fp8 and is_only_selected and skip_k_cache_insert and topk_backend == "auto"):
        return None
    op = module(OP)
    context = op.get_forward_context()
    if not isinstance(context.attn_metadata, dict):  # the run that profiles memory
        return None
    query_shape = q_quant.shape[1:]
    if not is_prepared(topk_tokens, query_shape):
        return None
    device = q_quant.device
    calls.require_faster_scoring(device, query_shape[0], head_dim, kv_cache.shape[1])
    dense_layer = op._resolve_layer_name(dense_mha_metadata_layer_name)
    if op.should_skip_indexer_scoring(context.attn_metadata.get(dense_layer), context.cudagraph_runtime_mode):
        return None
    metadata = context.attn_metadata[op._resolve_layer_name(k_cache_prefix)]
    if not _is_usual_prefill(metadata.prefill) or not is_usual_decode(metadata):
        return None

    if not skip_topk_buffer_clear:
        topk_indices_buffer[: hidden_states.shape[0]] = -1
    slots = topk_indices_buffer
    if slots.shape[1] != topk_tokens:
        slots = slots[:, :topk_tokens]
    with calls.setting(SM_LIMIT, allowed_sms()):
        if metadata.prefill is not None:
            chunk = metadata.prefill.chunks[0]
            count = chunk.max_local_total_seq_lens
            keys, scale_bytes = op.current_workspace_manager().get_simultaneous(
                ((count, head_dim), torch.float8_e4m3fn), ((count, 4), torch.uint8)
            )
            op.ops.cp_gather_indexer_k_quant_cache(
                kv_cache, keys, scale_bytes, chunk.block_table, chunk.local_cu_seq_lens
            )
            rows = slice(chunk.token_start, chunk.token_end)
            calls.index(
                q_quant[rows],
                keys,
                weights[rows],
                chunk.cu_seqlen_ke,
                topk_tokens,
                key_scales=scale_bytes.view(torch.float32).squeeze(1),
                starts=chunk.cu_seqlen_ks,
                relative="indices",
                deterministic=True,
                out=slots[rows],
            )
        if metadata.num_decodes:
            serve_decodes(metadata, kv_cache, q_quant, weights, slots)
    return topk_indices_buffer


def serve_decodes(metadata: Any, cache: Tensor, queries: Tensor, weights: Tensor, slots: Tensor, **blocks: Any) -> None:
    """Fill the first rows of `slots`, which are those of the decodes."""
    decode = metadata.decode
    tokens = metadata.num_decode_tokens
    keys, scales = split_cache(cache.unsqueeze(2), queries.shape[2], queries.device)
    table, requests = shared_keys(metadata) or (decode.block_table, None)
    calls.index(
        queries[:tokens],
        keys,
        weights[:tokens],
        decode.seq_lens,
        slots.shape[1],
        key_scales=scales,
        key_table=table,
        requests=requests,
        next_n=decode.seq_lens.shape[1],
        deterministic=True,
        out=slots[:tokens],
        **blocks,
    )


def shared_keys(metadata: Any) -> tuple[Tensor, Tensor] | None:
    """Return a table with a row for each request, and each row's request, if the server has made each draft a request.

    It does so for more drafts than DeepGEMM takes. A graph's replay may have other requests, so the device finds them.
    """
    decode = metadata.decode
    if metadata.num_decodes >= len(decode.block_table) or getattr(decode, "query_start_loc", None) is None:
        return None
    requests = tables.requests_of_rows(decode.query_start_loc, len(decode.block_table))
    return metadata.block_table[: metadata.num_decodes], requests


def _is_usual_prefill(prefill: Any) -> bool:
    """Say whether there is no prefill, or one chunk with keys and rows of its own."""
    if prefill is None:
        return True
    if len(prefill.chunks) != 1 or prefill.shardq_gather_indices is not None:
        return False
    chunk = prefill.chunks[0]
    if chunk.skip_kv_gather or chunk.pcp_deinterleave_idx is not None:
        return False
    return chunk.token_end > chunk.token_start and bool(chunk.local_total_seq_lens)


def is_usual_decode(metadata: Any) -> bool:
    """Say whether there is no decode, or each request has a length for equally many rows."""
    if not metadata.num_decodes:
        return True
    decode = metadata.decode
    requests, next_n = decode.seq_lens.shape
    rows = metadata.num_decode_tokens
    if decode.requires_padding or decode.global_seq_lens is not None or requests != decode.decode_lens.shape[0]:
        return False
    return rows > 0 and rows == requests * next_n
