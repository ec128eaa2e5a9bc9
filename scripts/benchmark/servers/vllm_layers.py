"""vLLM's own indexer layers and metadata builders, on a config that has only what they read."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from vllm import forward_context
from vllm.config import AttentionConfig, CompilationConfig, CUDAGraphMode, KernelConfig, ParallelConfig
from vllm.config import vllm as current
from vllm.distributed import parallel_state
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerMetadataBuilder
from vllm.v1.kv_cache_interface import MLAAttentionSpec
from vllm.v1.worker.workspace import WorkspaceManager

from .batch import DIM, HIDDEN, PAGE_SIZE, POOL, Batch, Layer

_V41 = "vllm.models.deepseek_v41.nvidia"
_V41_CLASSES = {
    "shared": "vllm.model_executor.layers.sparse_attn_indexer:SparseAttnIndexer",
    "hopper": f"{_V41}.specialized_decode.hopper.indexer:HopperSparseAttnIndexer",
    "sparse": f"{_V41}.ops.candidate_indexer:CandidateIndexer",
}


def glm_flash(batch: Batch) -> Layer:
    """Build GLM-5.3-Flash's op, from after its keys are stored."""
    table = batch.table(PAGE_SIZE * POOL)
    cache = _cache_layer(batch, table, POOL)
    slots = batch.ints(-1).repeat(batch.rows, batch.k * POOL + 2 * PAGE_SIZE)
    keys = batch.longest // POOL
    with building(batch):
        op = _find("vllm.models.glm5next.nvidia.sparse_indexer:SparseAttnIndexerKpool")(
            cache, DIM, "ue8m0", batch.k * POOL, DIM, keys, keys * len(table), slots, skip_k_cache_insert=True
        )
    queries, weights, positions = batch.vectors(batch.rows, 32, DIM), batch.weights(32), batch.positions()
    metadata = {"layer": _metadata(batch, table, POOL)}
    run = functools.partial(op.forward_cuda, weights, queries, None, weights, index_kpool=POOL, positions=positions)
    return Layer(in_step(metadata, run), [metadata, positions])


def hy4_flash(batch: Batch) -> Layer:
    """Build Hy4-Flash's whole indexer, which also pools and stores the new keys."""
    sizes = {"compress_ratio": POOL, "group_topk": batch.k, "num_attention_heads": 16}
    config = SimpleNamespace(
        **{f"compressed_indexer_{name}": size for name, size in sizes.items()},
        qk_rope_head_dim=64, rope_parameters={}, rms_norm_eps=1e-6, q_lora_rank=HIDDEN, hidden_size=HIDDEN,
    )  # fmt: skip
    slots = batch.ints(-1).repeat(batch.rows, batch.k * POOL)
    with building(batch) as server:
        layer = _find("vllm.models.hy_v4_flash.nvidia.compressed_indexer:FlashCompressedIndexer")(
            server, config, slots, "layer"
        )
    for parameter in layer.parameters():
        parameter.data.normal_()
    table = batch.table(PAGE_SIZE * POOL)
    layer.k_cache.kv_cache = _cache_layer(batch, table, POOL).kv_cache
    layer.tail_cache.kv_cache = torch.zeros(len(table) + 1, 16, DIM + 3, device=batch.device)
    record = _find("vllm.models.hy_v4_flash.common.indexpool_cache:IndexPoolMetadata")
    tails = batch.ints(range(1, len(table) + 1))[:, None]
    metadata = {
        cache.prefix: record(batch.bounds(), batch.ints(batch.lengths), pages, batch.rows, _longest_now(batch))
        for cache, pages in ((layer.k_cache, table), (layer.tail_cache, tails))
    }
    hidden, positions = torch.randn(batch.rows, HIDDEN, device=batch.device), batch.positions()
    return Layer(in_step(metadata, lambda: layer(hidden, hidden, positions)), [metadata, positions])


def qwen(batch: Batch, page_size: int = 16, dtype: torch.dtype = torch.bfloat16) -> Layer:
    """Make the call in which Qwen's indexer scores and selects."""
    kernels = importlib.import_module("vllm.models.qwen4_exp.nvidia.ops.qsa_indexer")
    table = batch.table(page_size * POOL)
    cache = batch.vectors(table.numel() + 1, page_size, 1, DIM, dtype=dtype)
    inputs = (batch.vectors(batch.rows, 4, DIM, dtype=dtype), cache, table)
    visible, bounds = ((batch.positions() + 1) // POOL).int(), batch.bounds()
    slots = batch.ints(-1).repeat(batch.rows, batch.k)
    sizes = (visible, batch.k * POOL, POOL, max(batch.counts), slots)

    def run() -> Tensor:
        if batch.is_decode:
            kernels.qsa_select_paged_decode(*inputs, *sizes)
        else:
            kernels.qsa_select_paged_prefill(*inputs, bounds, *sizes, max(batch.lengths))
        return slots

    return Layer(run, visible)


def v41(batch: Batch, role: str, option: str = "hopper", ratio: int = 1) -> Layer:
    """Build a layer of DeepSeek V4.1 that `writes` blocks, `reads` them, or is `plain`.

    On Hopper a reader is `sparse`, or `hopper` as the others are if `indexer_sparse_logits` is off. With an attention
    backend by name those are the `shared` op, to which both other classes also leave some steps.
    """
    table = batch.table(PAGE_SIZE)
    cache = _cache_layer(batch, table, ratio, PAGE_SIZE // ratio)
    slots, blocks = (batch.ints(-1).repeat(batch.rows, width) for width in (batch.k, batch.blocks))
    keys = batch.longest // ratio
    weights = batch.weights(32)
    candidates = {} if role == "plain" else {"candidate_blocks": blocks, "candidate_block_size": 8}

    def layer(kind: str, writes: bool) -> Callable[[], Tensor]:
        with building(batch):
            if kind == "sparse":
                op = _find(_V41_CLASSES[kind])(cache, batch.k, DIM, keys * len(table), slots, blocks, 8)
            else:
                sizes = (DIM, "ue8m0", batch.k, DIM, keys, keys * len(table), slots, True, False, ratio)
                op = _find(_V41_CLASSES[kind])(cache, *sizes, **candidates, candidate_write=writes)
        return functools.partial(op.forward_cuda, weights, batch.vectors(batch.rows, 32, DIM), None, weights)

    builder = f"{_V41}.ops.candidate_indexer:CandidateIndexerMetadataBuilder" if option == "sparse" else None
    metadata = {"layer": _metadata(batch, table, ratio, PAGE_SIZE // ratio, builder)}
    if role == "reads":
        in_step(metadata, layer("shared", writes=True))()
    run = in_step(metadata, layer(option, writes=role == "writes"))
    return Layer(run, [metadata, blocks])


LAYERS: dict[str, Callable[[Batch], Layer]] = {
    "glm-5.3-flash": glm_flash,
    "hy4-flash": hy4_flash,
    "qwen": qwen,
    "qwen-page144": functools.partial(qwen, page_size=144),  # as an engine sizes them by its recurrent state
    "v4.1-halved": functools.partial(v41, role="plain", ratio=2),
    "v4.1-writes": functools.partial(v41, role="writes"),
    "v4.1-reads": functools.partial(v41, role="reads", option="sparse"),
    "v4.1-reads-compact": functools.partial(v41, role="reads"),
}


@contextlib.contextmanager
def building(batch: Batch) -> Iterator[Any]:
    """Stand in for an engine on one GPU while its layers are built, and give its config."""
    speculation = SimpleNamespace(
        num_speculative_tokens=batch.drafts, enable_adaptive_verification=False, max_num_new_slots_for_drafting=0
    )
    model = SimpleNamespace(
        index_n_heads=32, index_head_dim=DIM, index_topk=batch.k, candidate_topk_blocks=batch.blocks,
        candidate_block_size=8,
    )  # fmt: skip
    config = SimpleNamespace(
        model_config=SimpleNamespace(
            max_model_len=batch.longest, hf_text_config=model, dtype=torch.bfloat16, uses_mrope=False, architectures=[]
        ),
        scheduler_config=SimpleNamespace(max_num_batched_tokens=max(batch.rows, 256), max_num_seqs=len(batch.requests)),
        attention_config=AttentionConfig(sparse_mla_prefill_workspace_factor=5),
        parallel_config=ParallelConfig(),
        kernel_config=KernelConfig(enable_jit_warmup=False),
        compilation_config=CompilationConfig(custom_ops=["none"]),
        cache_config=SimpleNamespace(block_size=PAGE_SIZE),
        quant_config=None,
        speculative_config=speculation if batch.drafts else None,
        num_speculative_tokens=batch.drafts,
    )
    alone = SimpleNamespace(world_size=1, rank_in_group=0)
    with (
        mock.patch.object(current, "_current_vllm_config", config),
        mock.patch.object(parallel_state, "_TP", alone),
        torch.device(batch.device),
    ):
        yield config


def in_step(metadata: dict[str, Any], run: Callable[[], Tensor]) -> Callable[[], Tensor]:
    context = SimpleNamespace(attn_metadata=metadata, no_compile_layers={}, cudagraph_runtime_mode=CUDAGraphMode.NONE)

    def run_in_context() -> Tensor:
        with forward_context.override_forward_context(context), torch.no_grad():
            return run()

    return run_in_context


def common_metadata(batch: Batch, table: Tensor) -> CommonAttentionMetadata:
    bounds = batch.bounds()
    return CommonAttentionMetadata(
        query_start_loc=bounds, query_start_loc_cpu=bounds.cpu(), seq_lens=batch.ints(batch.lengths),
        seq_lens_cpu_upper_bound=batch.ints(batch.lengths).cpu(), num_reqs=len(table), num_actual_tokens=batch.rows,
        max_query_len=max(batch.counts), max_seq_len=_longest_now(batch), block_table_tensor=table,
        slot_mapping=batch.positions(),
    )  # fmt: skip


def _metadata(batch: Batch, table: Tensor, ratio: int, page_size: int = PAGE_SIZE, builder: str | None = None) -> Any:
    spec = MLAAttentionSpec(
        block_size=page_size * ratio, num_kv_heads=1, head_size=DIM + 4, dtype=torch.uint8, tokens_per_state=ratio
    )
    kind = _find(builder) if builder else DeepseekV32IndexerMetadataBuilder
    common = common_metadata(batch, table)
    # A model's readers share one plan and its buffers. These layers have other blocks each, so they must not.
    unshared = mock.patch.object(WorkspaceManager, "get_persistent_resource", lambda _, key, allocate: allocate())
    with building(batch) as config, torch.device("cpu"), unshared:
        return kind(spec, ["layer"], config, table.device, block_table_width=table.shape[1]).build(0, common)


def _cache_layer(batch: Batch, table: Tensor, ratio: int, page_size: int = PAGE_SIZE) -> Any:
    pages = batch.fp8_cache(table, page_size).view(-1, page_size, DIM + 4)
    return SimpleNamespace(prefix="layer", kv_cache=pages, compress_ratio=ratio)


def _longest_now(batch: Batch) -> int:
    """Return the longest request as the host knows it. A decode graph must allow for any."""
    return batch.longest if batch.is_decode else max(batch.lengths)


def _find(target: str) -> Any:
    module, _, name = target.partition(":")
    return getattr(importlib.import_module(module), name)
