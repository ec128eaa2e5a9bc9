"""The top-k kernels that the plugin replaces in vLLM, for the benchmark. It needs vLLM installed.

python -m scripts.benchmark --peers-from scripts/vllm_peers.py
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from vllm.model_executor.layers.indexer_topk import get_indexer_topk
from vllm.v1.worker.workspace import init_workspace_manager, is_workspace_manager_initialized


def decode(scores: Tensor, lengths: Tensor, k: int, out: Tensor) -> list[Callable[[], object]]:
    """Launch the kernel that vLLM picks by default, with the longest row known beforehand as it is there."""
    if not is_workspace_manager_initialized():
        init_workspace_manager(scores.device)
    selector = get_indexer_topk("auto")
    if scores.dtype != torch.float32 and not selector.takes_bf16_logits(scores, k, len(scores)):
        return []
    return [functools.partial(selector, scores, lengths, 1, out, k, int(lengths.max()))]


def prefill(scores: Tensor, lengths: Tensor, k: int, out: Tensor) -> list[Callable[[], object]]:
    launch = functools.partial(get_indexer_topk("auto").forward_prefill, scores, torch.zeros_like(lengths))
    return [functools.partial(launch, lengths, out, k)] if scores.dtype == torch.float32 else []


PEERS = {"vllm_decode": decode, "vllm_prefill": prefill}
