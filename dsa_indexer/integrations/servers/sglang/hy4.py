"""Hy4-Flash's indexer in SGLang. It keeps a pooled key in the slot of every fourth token, where we read it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from dsa_indexer.compat.deep_gemm import split_cache
from dsa_indexer.integrations.servers import calls, startup
from dsa_indexer.integrations.servers.plugin import Check, module
from dsa_indexer.integrations.servers.sglang.plugin import PLUGIN
from dsa_indexer.ops.arguments import Refusal

_MODEL = "sglang.srt.models.hunyuan_v4_flash"
_DIM = 128
_PAGE_TOKENS = 64  # that an entry of its table stands for

PLUGIN.optional(_MODEL)


@PLUGIN.once_built(f"{_MODEL}:FlashIndexPool")
def _built(layer: Any) -> None:
    PLUGIN.require_tested()
    PLUGIN.prepare(_start, layer.group_budget, layer.num_heads)


@PLUGIN.instead_of(f"{_MODEL}:FlashIndexPool._select")
def _select(self: Any, layout: Any, q_fp8: Tensor, weights: Tensor, decode: bool) -> Tensor:
    PLUGIN.require_tested()
    calls.require_scoring(q_fp8.device, *q_fp8.shape[1:])
    cache, page_size = self._index_buffer()
    if page_size != _PAGE_TOKENS:
        raise Refusal(f"its cache has pages of {page_size} tokens, and its table of {_PAGE_TOKENS}")
    keys, scales = split_cache(cache.view(len(cache), page_size, 1, -1), _DIM, q_fp8.device)
    pages = layout.metadata.get_page_table_64()
    requests = layout.row_to_batch.contiguous()
    longest = None if decode or layout.seq_lens_cpu is None else int(layout.seq_lens_cpu.max()) // page_size + 1
    chosen = calls.index(
        q_fp8,
        keys[:, :: self.ratio],
        weights,
        layout.positions,  # a row sees the groups before its own
        self.group_budget,
        key_scales=scales[:, :: self.ratio],
        key_table=pages[:, :longest],
        requests=requests,
        compress_ratio=self.ratio,
    ).indices
    model = module(_MODEL)
    offsets = model._ragged_offsets(layout)
    return model.indexpool_kernels.indexpool_expand(
        chosen, None, layout.positions, pages, requests, offsets, self.index_topk
    )


def _start(device: torch.device, k: int, heads: int) -> Iterable[Check]:
    startup.load_scoring(device, k, torch.float8_e4m3fn, heads, _DIM, "paged")
    return []
