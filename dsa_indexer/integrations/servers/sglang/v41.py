"""DeepSeek V4.1's three kinds of layer in SGLang: plain ones, the one that picks candidate blocks, and their readers.

The server projects and quantises the queries. A decode step reads the MXFP4 cache in place.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from dsa_indexer.compat import deep_gemm
from dsa_indexer.integrations.servers import calls, startup
from dsa_indexer.integrations.servers.plugin import Check, module
from dsa_indexer.integrations.servers.sglang.plugin import ATTENTION, PLUGIN, allowed_sms
from dsa_indexer.ops.arguments import Refusal
from dsa_indexer.ops.score.widening import MXFP4_DTYPE

_LAYER = f"{ATTENTION}.dsv4.dsv41_sparse"
_SCORING = f"{ATTENTION}.dsv4.v41_indexer.scoring"
_PLAIN = f"{ATTENTION}.dsv4.v41_indexer.full_topk"
_BLOCKS = f"{ATTENTION}.dsv4.v41_indexer.dense_blocks"
_DIM = 128

PLUGIN.optional(_LAYER, _SCORING, _PLAIN, _BLOCKS)


@PLUGIN.once_built(f"{_LAYER}:DeepseekV41Indexer")
def _built(layer: Any) -> None:
    PLUGIN.require_tested()
    PLUGIN.prepare(_start, layer.index_topk, layer.n_heads, max(layer.candidate_topk_blocks, 0))


@PLUGIN.instead_of(f"{_SCORING}:dense_prefill_topk")
def _prefill(data: Any, kv: tuple[Tensor, Tensor], *, out: Tensor, selector: Any) -> None:
    """Serve a plain layer's rows, or this rank's share of them."""
    _require_served(selector, out.device)
    _index_packed(data, kv, out)


@PLUGIN.instead_of(f"{_BLOCKS}:DenseBlocksBackend.publish_prefill")
def _prefill_and_write(self: Any, inputs: Any) -> Any:
    _require_served(self.selector, inputs.x.device)
    longest = max(inputs.seq_lens_cpu, default=0) // inputs.compress_ratio
    slots = min(self.topk_blocks, -(-longest // self.block_size))
    blocks = inputs.out_raw_indices.new_empty(len(inputs.positions), slots)
    data = _prefill_layer(self, inputs, candidate_out=blocks)
    return data and module(_BLOCKS).BlockIds(blocks=blocks, rows_per_request=data.rows_per_request)


@PLUGIN.instead_of(f"{_BLOCKS}:DenseBlocksBackend.consume_prefill")
def _prefill_and_read(self: Any, inputs: Any, published: Any) -> None:
    _require_served(self.selector, inputs.x.device)
    if published is None:  # no row sees a key
        inputs.reset_outputs()
    elif max(inputs.seq_lens_cpu) // inputs.compress_ratio <= published.blocks.shape[1] * self.block_size:
        _prefill_layer(self, inputs)  # every block is a candidate, and the rows can share their keys
    else:
        _prefill_layer(self, inputs, candidate_blocks=published.blocks[: len(inputs.positions)])


@PLUGIN.instead_of(f"{_PLAIN}:FullTopKIndexer.topk_decode")
def _decode(self: Any, inputs: Any) -> None:
    _decode_layer(self, inputs)


@PLUGIN.instead_of(f"{_BLOCKS}:DenseBlocksBackend.publish_decode")
def _decode_and_write(self: Any, inputs: Any) -> Any:
    blocks = inputs.out_page_indices.new_empty(len(inputs.positions), self.topk_blocks)
    _decode_layer(self, inputs, candidate_out=blocks, candidate_block_size=self.block_size)
    return module(_BLOCKS).BlockIds(blocks=blocks)


@PLUGIN.instead_of(f"{_BLOCKS}:DenseBlocksBackend.consume_decode")
def _decode_and_read(self: Any, inputs: Any, published: Any) -> None:
    if published is None:
        raise Refusal("no layer has picked blocks")
    _decode_layer(self, inputs, candidate_blocks=published.blocks, candidate_block_size=self.block_size)


def _prefill_layer(backend: Any, inputs: Any, **blocks: Tensor) -> Any:
    """Fill a layer's outputs, and return the server's record of its rows, which is None if none sees a key."""
    inputs.reset_outputs()
    data = module(_SCORING).get_deep_gemm_prefill_data(inputs)
    if data is not None:
        kv = backend.token_to_kv_pool.get_low_ratio_index_k_fp4(inputs.layer_id, data.k_slots)
        out = inputs.out_raw_indices[: data.num_rows, : inputs.indexer.index_topk]
        _index_packed(data, kv, out, candidate_block_size=backend.block_size, **blocks)
        data.write_page_indices(inputs)
    return data


def _index_packed(data: Any, kv: tuple[Tensor, Tensor], out: Tensor, **blocks: Any) -> None:
    """Select from the copy of the keys that the server has gathered. Widened here, they take none of the scratch."""
    windows = {"seq_lens": data.compress_lens, "starts": data.request_starts, "relative": "both"}
    _index((data.q_fp4, data.q_sf, data.weights), deep_gemm.widen_fp4(*kv), out, **windows, **blocks)


def _decode_layer(backend: Any, inputs: Any, **blocks: Any) -> None:
    """Write the chosen keys' slots. The table has a row for each token, and a request's rows follow each other."""
    _require_served(backend.selector, inputs.x.device)
    rows = len(inputs.positions)
    k = inputs.indexer.index_topk
    if inputs.out_page_indices.shape != (rows, k):
        inputs.reset_outputs()
    if not rows:
        return
    data = module(_SCORING).get_deep_gemm_decode_data(inputs, backend.token_to_kv_pool)
    kv = deep_gemm.as_mxfp4(*deep_gemm.split_cache(data.k_cache, _DIM // 2, inputs.x.device))
    metadata = inputs.paged_metadata
    next_n = 1 if rows % metadata.rows_per_request else metadata.rows_per_request
    table = metadata.page_table[:rows:next_n]
    windows = {"seq_lens": (inputs.positions + 1).view(-1, next_n), "compress_ratio": inputs.compress_ratio}
    pages = {"key_table": table, "page_table": table, "page_size": metadata.compressed_page_size}
    queries = (data.q_fp4[:, 0], data.q_sf[:, 0], data.weights)
    _index(queries, kv, inputs.out_page_indices[:rows, :k], **windows, **pages, **blocks)


def _index(weighted: tuple[Tensor, Tensor, Tensor], kv: tuple[Tensor, Tensor], out: Tensor, **options: Any) -> None:
    """Call `index` on the queries' codes, exponents and weights, and on keys with their scales."""
    queries, weights = deep_gemm.widen_fp4(*weighted)
    keys, scales = kv
    with calls.setting(calls.SM_LIMIT, allowed_sms()):
        calls.index(queries, keys, weights, k=out.shape[1], key_scales=scales, out=out, **options)


def _require_served(selector: Any, device: torch.device) -> None:
    """Refuse for reasons that hold for every layer alike, since our blocks are not in the form of the server's."""
    PLUGIN.require_tested()
    calls.require_scoring(device, 1, _DIM)
    if not selector.backend.is_sgl_kernel():
        raise Refusal(f"the backend {selector.backend.value!r} was asked for by name")


def _start(device: torch.device, k: int, heads: int, slots: int) -> Iterable[Check]:
    startup.load_scoring(device, k, MXFP4_DTYPE, heads, _DIM, "packed", "paged", blocks=slots)
    return []
