"""`score`: validate, allocate, run."""

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from dsa_indexer.ops.checks import validate_buffer
from dsa_indexer.ops.dispatch import is_watched, refuse_gradients
from dsa_indexer.ops.indexer import dispatch, launch
from dsa_indexer.ops.indexer.call import Call
from dsa_indexer.ops.indexer.repeats import Repeats
from dsa_indexer.ops.indexer.validation import validate

_repeats: Repeats[launch.Launcher] = Repeats()


def score(
    queries: Tensor,
    keys: Tensor,
    weights: Tensor | None,
    seq_lens: Tensor | None,
    *,
    key_scales: Tensor | None = None,
    key_table: Tensor | None = None,
    starts: Tensor | None = None,
    next_n: int = 1,
    compress_ratio: int = 1,
    requests: Tensor | None = None,
    relative: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The indexer's scores, as fp32 `[rows, cols]` with -inf outside each row's window.

        score[r, c] = key_scales[c] * sum over h of weights[r, h] * relu(queries[r, h] . keys[c])

    On one GPU architecture, a score's bits depend on its own query, weights, key and scale alone. CUDA tensors run the
    kernel on the current stream with no host sync; CPU tensors run the torch reference. It carries no gradients.

    Args:
        queries: `[rows, heads, dim]` in float8_e4m3fn, bf16 or fp16, with 1 to 64 heads and a dim of 64, 128 or 256.
        keys: In the queries' dtype: packed as `[cols, dim]`, or paged as `[pages, keys per page, dim]` with a power of
            two of keys up to 256. They are read in place, so each starts on 16 bytes.
        weights: `[rows, heads]` in fp32, bf16 or fp16, or None for ones.
        seq_lens: Where rows end, or None for whole rows, as in `top_k`.
        key_scales: fp32 `[cols]` or `[pages, keys per page]`, or None for ones.
        key_table: `[batch, n]` or `[rows, n]`, the page of each run of columns, for paged keys. The columns of an
            entry that names no page score -inf.
        starts: `[rows]`, the first column of each window.
        next_n: Rows per request, for speculative decoding.
        compress_ratio: Tokens per column.
        requests: `[batch]` or `[rows]`, the row of `key_table` that each uses. The table may then have any number of
            rows, and an entry that names none scores -inf.
        relative: "lengths" if they count from the window's start.
        out: An fp32 `[rows, cols]` buffer. Only its windows are written.

    Raises:
        TypeError, ValueError: An argument is outside the contract, or requires gradients. Nothing was launched.
    """
    call = Call(
        queries, keys, weights, seq_lens, key_scales, key_table, starts, next_n, compress_ratio, requests, relative
    )
    watched = is_watched(queries, keys, weights, seq_lens, key_scales, key_table, starts, requests, out)
    shape, launcher = (not watched and _repeats.recall(call, (out,))) or (validate(call), None)
    if out is not None and not launcher:
        validate_buffer("out", out, shape, torch.float32, queries)
    refuse_gradients("score", queries=queries, keys=keys, weights=weights, key_scales=key_scales)
    if watched:
        if out is None:
            return torch.ops.dsa_indexer.score(*call)
        torch.ops.dsa_indexer.score.into(*call, out)
        return out
    scores = queries.new_empty(shape, dtype=torch.float32) if out is None else out
    if launcher:
        launcher.run(call, scores)
    else:
        dispatch.run_now(call, scores, masks=out is None)
        if scores.is_cuda and scores.numel() and launch.reads_in_place(queries):
            _repeats.remember(call, (out,), shape, launch.prepare(call, masks=out is None))
    if out is not None:
        increment_version(out)  # so that a backward pass that saved the old contents raises
    return scores
