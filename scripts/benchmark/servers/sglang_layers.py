"""SGLang's own indexer layers, from after their projections. Records stand in for its pools and its backend."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from sglang.kernels.ops.attention.dsv4 import plan_topk_v2
from sglang.srt.layers.attention.dsa import dsa_indexer_kpool, kpool_fp8_index
from sglang.srt.layers.attention.dsa.dsa_topk_backend import DSATopKBackend, TopkTransformMethod
from sglang.srt.layers.attention.dsv4 import indexer as v4_indexer
from sglang.srt.layers.attention.dsv4 import v41_indexer
from sglang.srt.layers.attention.dsv4.dsv41_sparse import DeepseekV41Indexer
from sglang.srt.layers.attention.dsv4.metadata import PagedIndexerMetadata
from sglang.srt.layers.attention.qsa.qsa_indexer import QSAIndexer
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4IndexerPool
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.models import hunyuan_v4_flash
from torch import Tensor

from dsa_indexer.integrations.servers.sglang import PLUGIN

from .batch import DIM, HIDDEN, PAGE_SIZE, POOL, Batch, Layer


def glm_flash(batch: Batch, heads: int = 32) -> Layer:
    config = SimpleNamespace(index_kpool=POOL, index_kpool_always_select_tail=True, index_kpool_compress=True)
    layer = dsa_indexer_kpool.IndexerKPool(
        HIDDEN, heads, DIM, 0, batch.k * POOL, HIDDEN, batch.longest, 1e4, 0, None, skip_rope=True, config=config
    )
    table = batch.table(PAGE_SIZE * POOL)
    pool = _pool(batch.fp8_cache(table, PAGE_SIZE))
    queries, weights = batch.vectors(batch.rows, heads, DIM), batch.weights(heads)[..., None]
    owners = batch.owners()
    lengths = batch.ints(batch.positions() + 1)
    pools = lengths // POOL
    slots = _slots(batch.table(PAGE_SIZE))
    if batch.is_decode:
        record = SimpleNamespace(
            kpool_write_plan=None, pooled_cache_seqlens_int32=pools, pooled_real_page_table=table[owners],
            pooled_index_kpool=POOL, page_table_1=slots[owners], pooled_paged_mqa_schedule_metadata=_schedule(pools),
            pooled_topk_v2_plan=kpool_fp8_index.build_kpool_topk_v2_plan(pools),
        )  # fmt: skip
    else:
        pages = [-(-length // POOL // PAGE_SIZE) for length in batch.lengths]
        keys = PAGE_SIZE * sum(pages)
        starts = (PAGE_SIZE * batch.ints([0, *pages]).cumsum(0, dtype=torch.int32))[owners]
        plan = SimpleNamespace(
            seq_lens_expanded=lengths, pooled_seq_lens_expanded=pools, ragged_q_ks=starts, ragged_q_ke=starts + pools,
            ragged_total_k_rows=keys, ragged_k_u8=pool.cache.new_empty(keys, DIM),
            ragged_k_scale=weights.new_empty(keys),
            ragged_concat_page_table=torch.cat([row[:count] for row, count in zip(table, pages, strict=True)]),
            ragged_paged_page_table=slots, ragged_paged_page_table_row_index=owners,
        )  # fmt: skip
        record = SimpleNamespace(kpool_extend_plan=plan)
    metadata = _indexer_metadata(batch, record, lengths, slots[:, ::PAGE_SIZE][owners] // PAGE_SIZE)
    select = layer._get_topk_paged if batch.is_decode else layer._get_topk_ragged_kpool_plan
    step = SimpleNamespace(forward_mode=_mode(batch))
    return Layer(_with_pool(pool, lambda: select(step, 0, queries, weights, metadata)), [record, lengths])


def hy4_flash(batch: Batch) -> Layer:
    sizes = {"compress_ratio": POOL, "group_topk": batch.k, "num_attention_heads": 16}
    config = SimpleNamespace(
        **{f"compressed_indexer_{name}": size for name, size in sizes.items()},
        index_topk=batch.k * POOL, rms_norm_eps=1e-6, qk_rope_head_dim=64, q_lora_rank=HIDDEN, hidden_size=HIDDEN,
        rope_for_layer_type=lambda kind: {"rope_theta": 1e4},
    )  # fmt: skip
    layer = hunyuan_v4_flash.FlashIndexPool(config, 0, "layer")
    table = batch.table(PAGE_SIZE)
    pool = _pool(batch.fp8_cache(table, PAGE_SIZE))
    pages = table[batch.owners()] if batch.is_decode else table
    metadata = _indexer_metadata(batch, None, batch.ints(batch.positions() + 1), pages)
    layout = hunyuan_v4_flash._RowLayout(_forward_batch(batch), metadata, batch.rows)
    inputs = (layout, batch.vectors(batch.rows, 16, DIM), batch.weights(16), batch.is_decode)
    return Layer(_with_pool(pool, lambda: layer._select(*inputs)), layout.positions)


def qwen(batch: Batch, dtype: torch.dtype = torch.bfloat16) -> Layer:
    config = SimpleNamespace(
        hidden_size=HIDDEN, indexer_n_heads=4, indexer_kv_heads=1, indexer_head_dim=DIM, indexer_budget=batch.k * POOL,
        indexer_compress_ratio=POOL,
    )  # fmt: skip
    layer = QSAIndexer(config, 0, rotary_emb=SimpleNamespace(rotary_dim=64))
    queries = batch.vectors(batch.rows, 4, DIM, dtype=dtype)
    positions, owners = batch.positions(), batch.owners()
    visible = batch.ints((positions + 1) // POOL)
    if batch.is_decode:
        table = batch.table(PAGE_SIZE)
        cache = batch.vectors(table.numel() + 1, PAGE_SIZE // POOL, 1, DIM, dtype=dtype)
        lengths = batch.ints(positions + 1)
        padded = torch.cat([queries, torch.zeros_like(queries)], 1)  # as its fused preparation leaves them
        inputs = (padded, cache, table[owners], visible, batch.longest // POOL, positions, lengths)
        run = lambda: layer.select_decode_tokens(*inputs, rows_per_request=batch.drafts + 1)  # noqa: E731
        return Layer(run, [visible, positions, lengths])
    counts = [length // POOL for length in batch.lengths]
    starts = batch.ints([0, *counts]).cumsum(0, dtype=torch.int32)[owners]
    keys = batch.vectors(sum(counts), 1, DIM, dtype=dtype)
    packed = (queries, keys, starts, starts + visible, positions, batch.ints(batch.lengths)[owners], max(counts))
    return Layer(lambda: layer.select_prefill_tokens(*packed), None)


def v4(batch: Batch) -> Layer:
    table = batch.table(PAGE_SIZE * POOL)
    pool = _pool(batch.fp8_cache(table, PAGE_SIZE))
    pool.get_index_k_scale_buffer = functools.partial(DeepSeekV4IndexerPool.get_index_k_scale_buffer, pool)
    prepared = (batch.vectors(batch.rows, 64, DIM), batch.weights(64)[..., None])
    slots = batch.ints(-1).repeat(batch.rows, batch.k)
    metadata = _paged_metadata(batch, table, POOL, rows_per_request=1)
    core = SimpleNamespace(positions=batch.positions(), c4_sparse_page_indices=slots, c4_sparse_raw_indices=None)
    backend = v4_indexer.C4IndexerBackendMixin()
    vars(backend).update(
        token_to_kv_pool=pool, hisparse_coordinator=None, dsa_topk_backend=DSATopKBackend.SGL_KERNEL,
        forward_metadata=SimpleNamespace(indexer_metadata=metadata, core_metadata=core),
        _forward_prepare_normal=lambda **_: prepared,
    )  # fmt: skip
    layer = SimpleNamespace(use_fp4_indexer=False, layer_id=0, index_topk=batch.k)
    step = _forward_batch(batch)

    def run() -> Tensor:
        backend.forward_c4_indexer(slots, slots, layer, step)
        return slots

    return Layer(run, metadata)


def v41(batch: Batch, role: str, ratio: int = 1) -> Layer:
    """Build a layer of DeepSeek V4.1 that `writes` blocks, `reads` them, or is `plain`, with its projections."""
    config = SimpleNamespace(
        index_n_heads=32, index_head_dim=DIM, qk_rope_head_dim=64, index_topk=batch.k, kv_source_layer_ids=[],
        candidate_source_layer_id=0, candidate_topk_blocks=batch.blocks, candidate_block_size=8, q_lora_rank=HIDDEN,
        hidden_size=HIDDEN,
    )  # fmt: skip
    layer = DeepseekV41Indexer(config, 0, DIM, None, "layer").to(batch.device)
    for parameter in layer.parameters():
        parameter.data.normal_()
    table = batch.table(PAGE_SIZE * ratio)
    pool = _mxfp4_pool(batch, table)
    tokens = _slots(table, PAGE_SIZE * ratio)
    shared = {"token_to_kv_pool": pool, "req_to_token": tokens}
    shared["selector"] = v41_indexer.TopKSelector(DSATopKBackend.SGL_KERNEL)
    plain = v41_indexer.make_full_topk_indexer(**shared, index_heads=32, index_topk=batch.k)
    blocks, _ = v41_indexer.make_candidate_indexer(
        **shared, page_size=256, candidate_topk_blocks=batch.blocks, candidate_block_size=8
    )
    slots = batch.ints(-1).repeat(batch.rows, batch.k)
    positions = batch.positions()
    angles = torch.rand(batch.longest, 32, device=batch.device)
    rows: dict[str, Any] = {"positions": positions, "req_rows": batch.owners().long(), "out_page_indices": slots}
    rows |= {"indexer": layer, "layer_id": 0, "compress_ratio": ratio, "freqs_cis": torch.polar(angles**0, angles)}
    if batch.is_decode:
        rows |= {
            "paged_metadata": _paged_metadata(batch, table, ratio, batch.drafts + 1),
            "is_verify": batch.drafts > 0,
        }
    else:
        requests = batch.ints(range(len(table)))
        k_slots = v41_indexer.scoring.prefill_k_slots(
            req_to_token=tokens, req_pool_indices=requests, seq_lens_cpu=batch.lengths, ratio=ratio
        )
        rows |= {"req_pool_indices": requests, "k_slots": k_slots, "index_plans": {}, "kv_page_table": table}
        rows |= {"seq_lens_cpu": batch.lengths, "rows_per_request": batch.counts, "out_raw_indices": slots.clone()}
        rows |= {"rows_per_request_device": batch.ints(batch.counts)}

    def inputs() -> Any:
        hidden = torch.randn(batch.rows, HIDDEN, dtype=torch.bfloat16, device=batch.device)
        return (v41_indexer.DecodeInputs if batch.is_decode else v41_indexer.PrefillInputs)(
            **rows, x=hidden, q_lora=hidden
        )

    phase = "decode" if batch.is_decode else "prefill"
    own, of_source = inputs(), inputs()
    published: dict[bool, Any] = {}

    @torch.no_grad()
    def run() -> Tensor:
        if role == "plain":
            getattr(plain, f"topk_{phase}")(own)
        elif role == "writes":
            getattr(blocks, f"publish_{phase}")(own)
        else:  # the plugin and the server keep their blocks in different forms
            if PLUGIN.is_on not in published:
                published[PLUGIN.is_on] = getattr(blocks, f"publish_{phase}")(of_source)
            getattr(blocks, f"consume_{phase}")(own, published[PLUGIN.is_on])
        return slots

    return Layer(run, [positions, rows.get("paged_metadata"), published])


LAYERS: dict[str, Callable[[Batch], Layer]] = {
    "glm-5.3-flash": glm_flash,
    "hy4-flash": hy4_flash,
    "qwen": qwen,
    "v4": v4,
    "v4.1-halved": functools.partial(v41, role="plain", ratio=2),
    "v4.1-writes": functools.partial(v41, role="writes"),
    "v4.1-reads": functools.partial(v41, role="reads"),
}


def _mode(batch: Batch) -> ForwardMode:
    if not batch.is_decode:
        return ForwardMode.EXTEND
    return ForwardMode.TARGET_VERIFY if batch.drafts else ForwardMode.DECODE


def _forward_batch(batch: Batch) -> SimpleNamespace:
    return SimpleNamespace(
        forward_mode=_mode(batch), batch_size=len(batch.requests), seq_lens=batch.ints(batch.lengths),
        seq_lens_cpu=torch.tensor(batch.lengths), extend_seq_lens=batch.ints(batch.counts),
        extend_seq_lens_cpu=batch.counts, extend_start_loc=batch.bounds()[:-1], extend_num_tokens=batch.rows,
        _original_forward_mode=None, tbo_parent_token_range=None,
    )  # fmt: skip


def _indexer_metadata(batch: Batch, record: Any, lengths: Tensor, pages: Tensor) -> SimpleNamespace:
    of_requests = batch.ints(batch.lengths) if batch.drafts or not batch.is_decode else lengths
    return SimpleNamespace(
        attn_metadata=record, topk_transform_method=TopkTransformMethod.PAGED, get_page_table_1=lambda: None,
        get_page_table_64=lambda: pages, get_seqlens_int32=lambda: of_requests, get_seqlens_expanded=lambda: lengths,
        get_dsa_extend_len_cpu=lambda: batch.counts,
    )  # fmt: skip


def _paged_metadata(batch: Batch, table: Tensor, ratio: int, rows_per_request: int) -> PagedIndexerMetadata:
    lengths = batch.ints((batch.positions() + 1) // ratio).clamp(min=1)
    metadata = object.__new__(PagedIndexerMetadata)  # its own planning takes one row of a request at a time on Hopper
    vars(metadata).update(
        page_size=256, compressed_page_size=PAGE_SIZE, page_table=table[batch.owners()], compressed_seq_lens=lengths,
        use_topk_v2=True, compress_ratio=ratio, rows_per_request=rows_per_request,
        deep_gemm_metadata=_schedule(lengths) if ratio == POOL else None, topk_metadata=plan_topk_v2(lengths),
    )  # fmt: skip
    return metadata


def _schedule(lengths: Tensor) -> Tensor:
    import deep_gemm

    return deep_gemm.get_paged_mqa_logits_metadata(lengths[:, None].clamp(min=1), PAGE_SIZE, deep_gemm.get_num_sms())


def _slots(table: Tensor, page_tokens: int = PAGE_SIZE) -> Tensor:
    """Return the slot of each request's each token."""
    return (table[:, :, None] * page_tokens + torch.arange(page_tokens, device=table.device).int()).flatten(1)


def _pool(cache: Tensor) -> SimpleNamespace:
    return SimpleNamespace(
        cache=cache, index_k_with_scale_buffer=[cache], get_index_k_with_scale_buffer=lambda layer_id: cache,
        index_page_size=PAGE_SIZE, page_size=PAGE_SIZE, slots_per_page=PAGE_SIZE, index_head_dim=DIM,
        index_key_bytes_per_token=DIM, quant_block_size=DIM, start_layer=0,
    )  # fmt: skip


def _mxfp4_pool(batch: Batch, table: Tensor) -> SimpleNamespace:
    pages = table.numel() + 1
    codes = torch.randint(256, (pages, PAGE_SIZE * DIM // 2), dtype=torch.uint8, device=batch.device)
    exponents = torch.randint(124, 127, (pages, PAGE_SIZE * 4), dtype=torch.uint8, device=batch.device)
    pool = _pool(torch.cat([codes, exponents], 1))
    pool.use_fp4_indexer = True
    pool.get_low_ratio_index_k_fp4 = functools.partial(DeepSeekV4IndexerPool.get_index_k_fp4, pool)
    pool.get_low_ratio_index_k_dequant = functools.partial(DeepSeekV4IndexerPool.get_index_k_dequant, pool)
    return pool


def _with_pool(pool: Any, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
    def run_in_context() -> Tensor:
        with forward_context(ForwardContext(SimpleNamespace(token_to_kv_pool=pool))), torch.no_grad():
            return run()

    return run_in_context
