"""Sparse attention as a server runs it: `index` on an FP8 paged cache, then attention over the slots that it chose.

The attention is plain torch on random data, standing in for a server's fused kernel.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import dsa_indexer

FP8 = torch.float8_e4m3fn
INDEX_HEADS = 64
INDEX_DIM = 128
HEADS = 16
LATENT_DIM = 512
PAGE_SIZE = 64


class Cache(NamedTuple):
    index_pages: Tensor  # uint8 [pages, PAGE_SIZE * (INDEX_DIM + 4)]: a page's FP8 keys, then their fp32 scales
    latents: Tensor  # [slots, LATENT_DIM], both key and value
    page_table: Tensor  # [requests, pages]


class Queries(NamedTuple):
    indexer: Tensor  # FP8 [rows, INDEX_HEADS, INDEX_DIM]
    head_weights: Tensor  # [rows, INDEX_HEADS], with the queries' scales multiplied in
    attention: Tensor  # [rows, HEADS, LATENT_DIM]


def split_pages(index_pages: Tensor) -> tuple[Tensor, Tensor]:
    """Return views of the pages' keys and of their scales."""
    keys, scales = index_pages.split([PAGE_SIZE * INDEX_DIM, PAGE_SIZE * 4], dim=1)
    return keys.view(FP8).unflatten(1, (PAGE_SIZE, INDEX_DIM)), scales.view(torch.float32)


def select(
    index_pages: Tensor,
    page_table: Tensor,
    queries: Tensor,
    weights: Tensor,
    seq_lens: Tensor,
    k: int,
    requests: Tensor | None = None,
) -> Tensor:
    """Return the cache slots of each token's k best keys. One table serves for both the keys and the slots.

    Either each token has a length and names its request, or the requests have a length each and equally many tokens.
    """
    keys, scales = split_pages(index_pages)
    return dsa_indexer.index(
        queries,
        keys,
        weights,
        seq_lens,
        k,
        key_scales=scales,
        key_table=page_table,
        next_n=len(queries) // len(seq_lens),
        requests=requests,
        page_table=page_table,
        page_size=PAGE_SIZE,
    ).indices


def attend(cache: Cache, queries: Queries, slots: Tensor) -> Tensor:
    latents = cache.latents[slots.clamp(min=0)]
    logits = queries.attention @ latents.mT * LATENT_DIM**-0.5
    return logits.masked_fill(slots[:, None] < 0, -torch.inf).softmax(-1) @ latents


def prefill(cache: Cache, queries: Queries, lengths: list[int], new_tokens: list[int], k: int) -> Tensor:
    """Select for all requests at once, however many new tokens each has."""
    table = cache.page_table
    requests = [request for request, count in enumerate(new_tokens) for _ in range(count)]
    ends = [length - later for length, count in zip(lengths, new_tokens, strict=True) for later in range(count)[::-1]]
    seq_lens, named = table.new_tensor([ends, requests])
    slots = select(cache.index_pages, table, queries.indexer, queries.head_weights, seq_lens, k, named)
    return attend(cache, queries, slots)


def decode(cache: Cache, queries: Queries, seq_lens: Tensor, k: int) -> Tensor:
    """Select for all requests' draft tokens at once. No shape depends on the lengths, so a graph can hold it."""
    slots = select(cache.index_pages, cache.page_table, queries.indexer, queries.head_weights, seq_lens, k)
    return attend(cache, queries, slots)


def graphed(function: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Capture `function` as one CUDA graph. Each replay reads what its input tensors hold by then."""
    function()  # loads the kernels
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = function()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


def random_cache(requests: int, context: int, device: str, dtype: torch.dtype) -> Cache:
    pages = requests * context // PAGE_SIZE
    index_pages = torch.empty(pages, PAGE_SIZE * (INDEX_DIM + 4), dtype=torch.uint8, device=device)
    keys, scales = split_pages(index_pages)
    keys.copy_(torch.randn(keys.shape, device=device))
    scales.uniform_(0.5, 1.5)
    latents = torch.randn(requests * context, LATENT_DIM, device=device, dtype=dtype)
    return Cache(index_pages, latents, torch.randperm(pages, dtype=torch.int32, device=device).view(requests, -1))


def random_queries(rows: int, cache: Cache) -> Queries:
    shapes = (INDEX_HEADS, INDEX_DIM), (INDEX_HEADS,), (HEADS, LATENT_DIM)
    indexer, weights, attention = (cache.latents.new_empty(rows, *shape).normal_() for shape in shapes)
    return Queries(indexer.to(FP8), weights, attention)


@torch.inference_mode()
def main(k: int = 512, next_n: int = 2) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    lengths = [1500, 40, 700]
    new_tokens = [60, 40, 10]
    cache = random_cache(len(lengths), 2048, device, dtype)
    output = prefill(cache, random_queries(sum(new_tokens), cache), lengths, new_tokens, k)
    print(f"prefill on {device}: lengths {lengths} -> output {list(output.shape)}")

    seq_lens = cache.page_table.new_tensor(lengths)
    queries = random_queries(len(lengths) * next_n, cache)

    def step() -> Tensor:
        return decode(cache, queries, seq_lens, k)

    run = graphed(step) if device == "cuda" else step
    for _ in range(3):
        seq_lens += torch.randint_like(seq_lens, 1, next_n + 1)  # the accepted tokens, never read by the host
        for buffer, fresh in zip(queries, random_queries(len(lengths) * next_n, cache), strict=True):
            buffer.copy_(fresh)
        print(f"decode on {device}: lengths {seq_lens.tolist()} -> output {list(run().shape)}")


if __name__ == "__main__":
    main()
