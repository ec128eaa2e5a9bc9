"""Loads all the binaries that a model can need, so that no request waits for the DSL or a compile."""

import contextlib
import functools
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from dsa_indexer.integrations.servers import coverage
from dsa_indexer.jit import cache
from dsa_indexer.kernels.score.config import DIMS, FP8, MAX_HEADS
from dsa_indexer.kernels.top_k.config import ITEM_BYTES
from dsa_indexer.ops.index.launch import fused_variants
from dsa_indexer.ops.score.launch import layout_of, score_variants
from dsa_indexer.ops.top_k.launch import MAX_K, top_k_variants


@functools.cache
def load_model(k: int, heads: int, dim: int, has_fp8_keys: bool) -> None:
    """For this process's GPU, at start-up. What is not covered is left out here, and reported by its first call."""
    if not torch.cuda.is_available():
        return
    device = torch.device("cuda", torch.cuda.current_device())
    with contextlib.suppress(NotImplementedError):
        load_selectors(k, torch.float32, device)
        coverage.require_faster_scoring(device)
        if has_fp8_keys and heads <= MAX_HEADS and dim in DIMS:
            for page_size in (None, coverage.FAST_PAGE_SIZE):
                load_scorers(heads, dim, page_size, device)
            if 1 <= k <= MAX_K:
                for config in fused_variants(score_variants(FP8, dim, heads, "packed", "sm_90a"), k):
                    cache.load(config)


@functools.cache
def load_selectors(k: int, dtype: torch.dtype, device: torch.device) -> None:
    arch, name = coverage.arch_of(device), str(dtype).removeprefix("torch.")
    if arch and name in ITEM_BYTES and 1 <= k <= MAX_K:
        _load(top_k_variants(name, k, arch))


@functools.cache
def load_scorers(heads: int, dim: int, page_size: int | None, device: torch.device) -> None:
    if arch := coverage.arch_of(device):
        _load(score_variants(FP8, dim, heads, layout_of(page_size), arch))


def _load(configs: Iterable[Any]) -> None:
    for config in configs:
        for extended in (False, True):
            cache.load(replace(config, extended=extended))
