"""The example against dense attention over each request's own keys, and the timing script on stand-ins."""

import serving_example as example
import serving_timing as timing
import torch

import dsa_indexer

K, CONTEXT = 48, 512


def dense_step(cache, queries, requests, ends):
    """Row r belongs to `requests[r]` and sees its first `ends[r]` tokens, whose keys are scored as packed ones."""
    pages, outputs = cache.index_pages, []
    all_keys, all_scales = pages[:, : 64 * 128].reshape(-1, 128), pages[:, 64 * 128 :].view(torch.float32).flatten()
    for indexer, weights, query, request, end in zip(*queries, requests, ends, strict=True):
        position = torch.arange(end, device=pages.device)
        slots = cache.page_table[request, position // 64] * 64 + position % 64
        keys, latents = all_keys[slots].view(example.FP8), cache.latents[slots]
        scores = dsa_indexer.score(indexer[None], keys, weights[None], None, key_scales=all_scales[slots])[0]
        mask = torch.isin(position, scores.topk(min(K, end)).indices)
        logits = query @ latents.T / example.LATENT_DIM**0.5
        outputs.append(logits.masked_fill(~mask, -torch.inf).softmax(-1) @ latents)
    return torch.stack(outputs)


def test_prefill_of_unequal_requests(device):
    lengths, new_tokens = [500, 30, 131], [70, 30, 5]
    cache = example.random_cache(3, CONTEXT, device, torch.float32)
    queries = example.random_queries(sum(new_tokens), cache)
    output = example.prefill(cache, queries, lengths, new_tokens, K)
    requests, ends = [0] * 70 + [1] * 30 + [2] * 5, [*range(431, 501), *range(1, 31), *range(127, 132)]
    torch.testing.assert_close(output, dense_step(cache, queries, requests, ends), rtol=1e-3, atol=1e-3)


def test_speculative_decode_while_the_lengths_grow(device):
    cache = example.random_cache(3, CONTEXT, device, torch.float32)
    seq_lens, queries = cache.page_table.new_tensor([2, 2, 2]), example.random_queries(6, cache)

    def decode():
        return example.decode(cache, queries, seq_lens, K)

    run = example.graphed(decode) if device == "cuda" else decode
    for lengths in [3, 47, 63], [5, 49, 65], [200, 50, CONTEXT]:
        seq_lens.copy_(torch.tensor(lengths))
        for buffer, fresh in zip(queries, example.random_queries(6, cache), strict=True):
            buffer.copy_(fresh)
        ends = [end for length in lengths for end in (length - 1, length)]
        torch.testing.assert_close(run(), dense_step(cache, queries, [0, 0, 1, 1, 2, 2], ends), rtol=1e-3, atol=1e-3)


def test_the_example_runs(capsys):
    example.main()
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["prefill"] + ["decode"] * 3


def test_the_timing_gives_deepgemm_the_same_work_in_chunks(monkeypatch):
    shapes = []

    def deepgemm(inputs, out):
        shapes.append((inputs.case.rows, inputs.cache is None))
        return timing.peers.Scoring(lambda: out.copy_(dsa_indexer.score(**inputs.arguments())[:, :256]))

    monkeypatch.setattr(timing.peers, "deepgemm", deepgemm)
    monkeypatch.setattr(timing.peers, "find_score_peers", lambda: ["deepgemm"])
    monkeypatch.setattr(timing.clocks, "capture", lambda steps: (None, [steps[0]()]))
    monkeypatch.setattr(timing.clocks, "time_in_turn", lambda graphs, rounds: [100, 200])
    monkeypatch.setattr(timing.clocks, "peak_bytes", lambda launch: 2**20)
    monkeypatch.setattr(timing, "CHUNK_BYTES", 16 * 256 * 4)
    monkeypatch.setattr(timing, "K", K)
    prefill, decode = (
        timing.ScoreCase("prefill", 1, 32, 256, 64, page_size=64),
        timing.ScoreCase("decode", 8, 2, 256, 64, page_size=64),
    )
    assert timing.measure(timing.make_inputs(prefill, "cpu")) == ["100", "200", "1", "1", "100.00%"]
    assert timing.measure(timing.make_inputs(decode, "cpu")) == ["10", "20", "1", "1", "100.00%"]
    assert shapes == [(16, True), (16, True), (16, False)]
