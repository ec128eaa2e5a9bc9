"""The example against dense attention over each request's own keys, masked by the reference selection."""

import serving_example as example
import torch

from dsa_indexer.ops.top_k import reference
from dsa_indexer.ops.top_k.call import Call

K, CONTEXT = 48, 512


def dense_step(cache, queries, requests, ends):
    """Row r belongs to `requests[r]` and sees its first `ends[r]` tokens."""
    position = torch.arange(CONTEXT, device=cache.page_table.device)
    outputs = []
    for index, weights, query, request, end in zip(*queries, requests, ends, strict=True):
        slots = cache.page_table[request, position // example.PAGE_SIZE] * example.PAGE_SIZE
        keys, latents = (part[slots + position % example.PAGE_SIZE][:end] for part in (cache.index_keys, cache.latents))
        scores = (weights[:, None] * (index @ keys.T).relu()).sum(0)
        chosen = reference.top_k(Call(scores[None], None, K)).indices[0]
        mask = torch.isin(position[:end], chosen.long())
        outputs.append(
            (query @ latents.T / example.LATENT_DIM**0.5).masked_fill(~mask, -torch.inf).softmax(-1) @ latents
        )
    return torch.stack(outputs)


def test_packed_prefill(device):
    lengths, new_tokens = [500, 30, 131], [70, 30, 5]
    cache = example.random_cache(3, CONTEXT, device, torch.float32)
    queries = example.random_queries(sum(new_tokens), cache)
    output = example.step(cache, queries, example.prefill_batch(cache, lengths, new_tokens), K)
    requests, ends = [0] * 70 + [1] * 30 + [2] * 5, [*range(431, 501), *range(1, 31), *range(127, 132)]
    torch.testing.assert_close(output, dense_step(cache, queries, requests, ends), rtol=1e-3, atol=1e-3)


def test_speculative_decode_while_the_lengths_grow(device):
    cache = example.random_cache(3, CONTEXT, device, torch.float32)
    seq_lens, queries = cache.page_table.new_tensor([2, 2, 2]), example.random_queries(6, cache)
    batch = example.decode_batch(cache, seq_lens, next_n=2)

    def decode():
        return example.step(cache, queries, batch, K)

    run = example.graphed(decode) if device == "cuda" else decode
    for lengths in [3, 47, 63], [5, 49, 65], [200, 50, CONTEXT]:
        seq_lens.copy_(torch.tensor(lengths))
        for buffer in queries:
            buffer.normal_()
        ends = [end for length in lengths for end in (length - 1, length)]
        torch.testing.assert_close(run(), dense_step(cache, queries, [0, 0, 1, 1, 2, 2], ends), rtol=1e-3, atol=1e-3)


def test_the_example_runs(capsys):
    example.main()
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["prefill"] + ["decode"] * 3
