"""The three calls that both servers make, in this library's terms.

Scratch comes from torch's allocator, as the servers' own scores do, so it is as safe as theirs in a graph's pool.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from dsa_indexer import index, top_k
from dsa_indexer.compat import deep_gemm
from dsa_indexer.integrations.servers import binaries, coverage
from dsa_indexer.integrations.servers.pending import PendingScores, computed
from dsa_indexer.ops.calls import ScoreCall
from dsa_indexer.ops.score.api import require_aligned_keys, validate_score

Scores = Tensor | PendingScores


def score_packed(
    queries: Tensor,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    *,
    compressed_width: int = 0,
    may_wait: bool = True,
) -> Scores:
    """DeepGEMM's `fp8_mqa_logits`, not cleaned. With a `compressed_width`, each window begins at column 0."""
    coverage.require_faster_scoring(queries.device)
    keys, scales = kv
    call = ScoreCall(queries, keys, weights, None, scales, starts=starts if compressed_width else None)
    compute = functools.partial(deep_gemm.fp8_mqa_logits, queries, kv, weights, starts, ends, False, compressed_width)
    return _now_or_later(call, compressed_width or keys.shape[0], compute, may_wait)


def score_paged(
    queries: Tensor,
    cache: Tensor,
    weights: Tensor,
    lengths: Tensor,
    table: Tensor,
    width: int,
    *,
    deterministic: bool,
    may_wait: bool = True,
) -> Scores:
    """DeepGEMM's `fp8_paged_mqa_logits`, not cleaned."""
    coverage.require_faster_scoring(queries.device, cache.shape[1], deterministic)
    keys, scales = deep_gemm.split_cache(cache, queries.shape[-1], queries.device)
    call = ScoreCall(queries.flatten(0, 1), keys, weights, lengths, scales, table, next_n=queries.shape[1])
    compute = functools.partial(deep_gemm.fp8_paged_mqa_logits, queries, cache, weights, lengths, table, None, width)
    return _now_or_later(call, width, compute, may_wait)


def select(
    scores: Scores, lengths: Tensor, k: int, *, starts: Tensor | None = None, next_n: int = 1, **options: Any
) -> Tensor:
    """One call of `index` or of `top_k`. In both servers, lengths and indices count from the starts."""
    binaries.load_selectors(k, scores.dtype, scores.device)
    if isinstance(scores, PendingScores) and _can_join(scores, starts):
        call = scores.call
        starts = call.starts if starts is None else starts
        if next_n != call.next_n:  # a length for each row, though a request's rows read its keys together
            lengths = lengths.reshape(-1, call.next_n)
        return index(
            call.queries, call.keys, call.weights, lengths, k, key_scales=call.key_scales, key_table=call.key_table,
            starts=starts, next_n=call.next_n, relative=_relative(starts), **options,
        ).indices  # fmt: skip
    relative = _relative(starts)
    return top_k(computed(scores), lengths, k, starts=starts, next_n=next_n, relative=relative, **options).indices


def _now_or_later(call: ScoreCall, width: int, compute: Callable[[], Tensor], may_wait: bool) -> Scores:
    """Any refusal comes now, while the server can still score for itself."""
    rows, cols = validate_score(call)
    require_aligned_keys(call.keys)
    _, heads, dim = call.queries.shape
    binaries.load_scorers(heads, dim, None if call.key_table is None else call.keys.shape[1], call.queries.device)
    waits = may_wait and coverage.index_is_fastest(rows, cols, packed=call.key_table is None)
    return PendingScores(call, width, compute) if waits else compute()


def _can_join(pending: PendingScores, starts: Tensor | None) -> bool:
    """Scores that have been read may have been changed too. Starts must count the keys of a plain packed call."""
    call = pending.call
    return pending.scores is None and (starts is None or (call.starts is None and call.key_table is None))


def _relative(starts: Tensor | None) -> str | None:
    return None if starts is None else "both"
