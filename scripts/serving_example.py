"""Sparse attention as a server runs it: indexer scores, `top_k`, then attention over the chosen slots of a paged cache.

Scoring and attention are plain torch on random data, standing in for a server's fused kernels.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import dsa_indexer

INDEX_HEADS, INDEX_DIM = 64, 128
HEADS, LATENT_DIM = 16, 512
PAGE_SIZE = 64
CHUNK_ROWS = 64  # scoring takes 64 heads' worth of memory for each row in flight


class Cache(NamedTuple):
    index_keys: Tensor  # [slots, INDEX_DIM]
    latents: Tensor  # [slots, LATENT_DIM], both key and value
    page_table: Tensor  # [requests, pages]

    def slots(self) -> Tensor:
        """The slot of every position of every request."""
        in_page = torch.arange(PAGE_SIZE, device=self.page_table.device)
        return (self.page_table[:, :, None] * PAGE_SIZE + in_page).flatten(1)


class Queries(NamedTuple):
    indexer: Tensor  # [rows, INDEX_HEADS, INDEX_DIM]
    head_weights: Tensor  # [rows, INDEX_HEADS]
    attention: Tensor  # [rows, HEADS, LATENT_DIM]


class Batch(NamedTuple):
    column_slots: Tensor  # [groups, cols]: the slot behind each score column, for equal groups of rows
    selection: dict  # the arguments that tell top_k each row's window and pages


def prefill_batch(cache: Cache, lengths: list[int], new_tokens: list[int]) -> Batch:
    """All requests' keys share one axis. Each new token sees its own request's stretch of it, up to itself."""
    column_slots = torch.cat([slots[:length] for slots, length in zip(cache.slots(), lengths, strict=True)])
    rows = [
        (request, sum(lengths[:request]), position)
        for request, (length, new) in enumerate(zip(lengths, new_tokens, strict=True))
        for position in range(length - new, length)
    ]
    request, start, position = cache.page_table.new_tensor(rows).T.contiguous()
    window = {"starts": start, "seq_lens": start + position + 1}
    return Batch(column_slots[None], {**window, "offsets": -start, "page_table": cache.page_table[request]})


def decode_batch(cache: Cache, seq_lens: Tensor, next_n: int) -> Batch:
    """Each request has `next_n` draft tokens, and rows as wide as the longest context, whatever its length."""
    return Batch(cache.slots(), {"seq_lens": seq_lens, "next_n": next_n, "page_table": cache.page_table})


def score(cache: Cache, queries: Queries, batch: Batch) -> Tensor:
    """The lightning indexer: the weighted sum over heads of ReLU(q . k), as fp32 `[rows, cols]`."""
    keys = cache.index_keys[batch.column_slots]
    indexer, weights = (part.unflatten(0, (len(keys), -1)) for part in (queries.indexer, queries.head_weights))
    chunks = []
    for q, w in zip(indexer.split(CHUNK_ROWS, dim=1), weights.split(CHUNK_ROWS, dim=1), strict=True):
        per_head = torch.einsum("grhd,gcd->grhc", q, keys).relu_()
        chunks.append(torch.einsum("grh,grhc->grc", w.float(), per_head.float()))
    return torch.cat(chunks, dim=1).flatten(0, 1)


def select(scores: Tensor, batch: Batch, k: int) -> Tensor:
    """One launch turns scores into cache slots."""
    return dsa_indexer.top_k(scores, k=k, page_size=PAGE_SIZE, **batch.selection).indices


def attend(cache: Cache, queries: Queries, slots: Tensor) -> Tensor:
    latents = cache.latents[slots.clamp(min=0)]
    logits = queries.attention @ latents.mT * LATENT_DIM**-0.5
    return logits.masked_fill(slots[:, None] < 0, -torch.inf).softmax(-1) @ latents


def step(cache: Cache, queries: Queries, batch: Batch, k: int) -> Tensor:
    return attend(cache, queries, select(score(cache, queries, batch), batch, k))


def graphed(function: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """`function` as one CUDA graph. Each replay reads what its input tensors hold by then."""
    function()  # loads the kernels
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = function()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


def random_cache(requests: int, context: int, device: str, dtype: torch.dtype) -> Cache:
    pages = torch.randperm(requests * context // PAGE_SIZE, dtype=torch.int32, device=device)
    keys, latents = (
        torch.randn(requests * context, dim, device=device, dtype=dtype) for dim in (INDEX_DIM, LATENT_DIM)
    )
    return Cache(keys, latents, pages.view(requests, -1))


def random_queries(rows: int, cache: Cache) -> Queries:
    shapes = (INDEX_HEADS, INDEX_DIM), (INDEX_HEADS,), (HEADS, LATENT_DIM)
    return Queries(*(cache.latents.new_empty(rows, *shape).normal_() for shape in shapes))


@torch.inference_mode()  # as in a server, and here top_k may leave the order of its slots free
def main(k: int = 512, next_n: int = 2) -> None:
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    lengths, new_tokens = [1500, 40, 700], [60, 40, 10]
    cache = random_cache(len(lengths), 2048, device, dtype)
    output = step(cache, random_queries(sum(new_tokens), cache), prefill_batch(cache, lengths, new_tokens), k)
    print(f"prefill on {device}: lengths {lengths} -> output {list(output.shape)}")

    seq_lens, queries = cache.page_table.new_tensor(lengths), random_queries(len(lengths) * next_n, cache)
    batch = decode_batch(cache, seq_lens, next_n)

    def decode() -> Tensor:
        return step(cache, queries, batch, k)

    run = graphed(decode) if device == "cuda" else decode
    for _ in range(3):
        seq_lens += torch.randint_like(seq_lens, 1, next_n + 1)  # the accepted tokens, never read by the host
        for buffer in queries:
            buffer.normal_()
        print(f"decode on {device}: lengths {seq_lens.tolist()} -> output {list(run().shape)}")


if __name__ == "__main__":
    main()
