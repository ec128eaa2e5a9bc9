"""The kernels at hand: this project's, torch's and the peers'."""

import functools
import importlib.util
import runpy
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import dsa_indexer

from .peers import MODULES, Adapter, Launchers

PAGE_SIZE = 64


def ours(
    scores: Tensor, lengths: Tensor, k: int, out: Tensor, deterministic: bool = False, **options: Any
) -> Launchers:
    """In free order, as the peers run and as a call under `torch.inference_mode` does."""
    return [functools.partial(dsa_indexer.top_k, scores, lengths, k, out=out, deterministic=deterministic, **options)]


def paged(scores: Tensor, lengths: Tensor, k: int, out: Tensor) -> Launchers:
    """Each row has its own table. It maps every page to itself, so the answer is checked like any other."""
    rows, cols = scores.shape
    table = torch.arange(cols // PAGE_SIZE + 1, dtype=torch.int32, device=scores.device).repeat(rows, 1)
    return ours(scores, lengths, k, out, page_table=table, page_size=PAGE_SIZE)


def torch_topk(scores: Tensor, lengths: Tensor, k: int, out: Tensor) -> Launchers:
    """A lower bound for `torch.topk`: it ignores the lengths, so its answer goes unchecked."""
    return [lambda: scores.topk(k, sorted=False)]


OURS: dict[str, Adapter] = {"ours": ours, "ordered": functools.partial(ours, deterministic=True), "paged": paged}


def all_kernels(peers_file: Path | None) -> dict[str, Adapter]:
    return OURS | find_peers(peers_file) | {"torch": torch_topk}


@functools.cache
def find_peers(peers_file: Path | None) -> dict[str, Adapter]:
    """The `PEERS` of the file, or else those that are on the path."""
    if peers_file is None:
        return {adapter.__name__: adapter for adapter, module in MODULES.items() if importlib.util.find_spec(module)}
    peers = runpy.run_path(str(peers_file)).get("PEERS")
    if not isinstance(peers, dict):
        raise ValueError(f"{peers_file} must define PEERS, a dict from names to adapters")
    return peers


def describe_peers(peers_file: Path | None) -> str:
    if peers_file is not None:
        return f"Peers: {', '.join(find_peers(peers_file))}, through adapters from a file."
    return list_peers("Peers", [adapter.__name__ for adapter in MODULES], find_peers(None))


def list_peers(title: str, wanted: list[str], found: Collection[str]) -> str:
    skipped = [name for name in wanted if name not in found]
    remedy = f" Skipped: {', '.join(skipped)}, which `python -m scripts.benchmark.build_peers` builds."
    return f"{title}: {', '.join(found) or 'none'}.{remedy if skipped else ''}"
