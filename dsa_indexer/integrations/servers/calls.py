"""The calls that both servers make, in this library's terms: score packed keys, score paged keys, and select.

A server scores and then selects. So that one call of `index` can do both, scoring only returns `PendingScores`.
A step with any prefill runs all of this eagerly in every layer, so it leaves checking the tensors to the operators.
Scratch comes from torch's allocator, as the servers' own scores do, so it is as safe as theirs in a graph's pool.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from dsa_indexer import index, top_k
from dsa_indexer.compat import deep_gemm
from dsa_indexer.kernels.score.config import DIMS, MAX_HEADS, PART_KEYS
from dsa_indexer.ops.arguments import Refusal
from dsa_indexer.ops.calls import ScoreCall
from dsa_indexer.ops.device import SM_LIMIT, target_of

PAGE_SIZE = 64  # that both servers' kernels take


class PendingScores:
    """Stands in for a score matrix that is not computed unless something other than `select` reads it.

    It is no tensor, on purpose. Python code and torch's operators get the real scores through it, and a kernel that
    bypasses both raises an error, where a tensor would have given it unwritten memory.

    Attributes:
        call: What to score. With `starts`, each row's window begins at column 0 of the matrix.
        sms: How many SMs the server allowed when it asked. It has restored the setting by the time that it selects.
        scores: The matrix, once it has been computed.
        blocks: The keywords with which `index` does a step that was put off.
        fall_back: Reports a refusal, and returns the server's own scores.
    """

    dtype = torch.float32
    scores: Tensor | None = None
    fall_back: Callable[[Refusal], Tensor] | None = None

    def __init__(self, call: ScoreCall, shape: tuple[int, int], sms: int | None, scorer: Callable[[], Tensor]) -> None:
        self.call = call
        self.shape = shape
        self.sms = sms
        self.blocks: dict[str, Any] = {}
        self._scorer = scorer
        self._step: Callable[[Tensor], None] | None = None

    def share_keys(self, table: Tensor, requests: Tensor) -> None:
        """Say which row of a table each row uses, so that neighbours read their keys together."""
        self.call = self.call._replace(key_table=table[:, : self.call.key_table.shape[1]], requests=requests)  # type: ignore[union-attr]

    def put_off(self, step: Callable[[Tensor], None], **blocks: Any) -> None:
        """Leave a step on candidate blocks to `index`. If the scores are computed after all, the server's step runs."""
        self._step = step
        self.blocks = blocks

    def compute(self) -> Tensor:
        """Return the real scores, the same tensor each time."""
        if self.scores is None:
            with setting(SM_LIMIT, self.sms):
                try:
                    self.scores = self._scorer()
                except Refusal as refusal:
                    if self.fall_back is None:
                        raise
                    self.scores = self.fall_back(refusal)
            if self._step:
                self._step(self.scores)
        return self.scores

    @property
    def device(self) -> torch.device:
        return self.call.queries.device

    def stride(self, dim: int) -> int:
        if self.scores is not None:
            return self.scores.stride(dim)
        return (deep_gemm.padded(self.shape[1]), 1)[dim]

    def new_empty(self, size: tuple[int, ...], dtype: torch.dtype = dtype) -> Tensor:
        return self.call.queries.new_empty(size, dtype=dtype)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.compute(), name)

    def __getitem__(self, key: Any) -> Tensor:
        return self.compute()[key]

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*tree_map(computed, args), **tree_map(computed, kwargs or {}))


Scores = Tensor | PendingScores


@contextlib.contextmanager
def setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    """Set a context variable for the length of a `with` block, on this thread alone."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def computed(value: Any) -> Any:
    """Return the real scores in place of pending ones, and any other value as it is."""
    return value.compute() if type(value) is PendingScores else value


def score_packed(
    queries: Tensor,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    sms: int | None,
    compressed_width: int = 0,
) -> PendingScores:
    """Stand in for DeepGEMM's `fp8_mqa_logits`. With a `compressed_width`, each window begins at column 0."""
    rows, heads, dim = queries.shape
    require_faster_scoring(queries.device, heads, dim)
    keys, scales = kv
    call = ScoreCall(queries, keys, weights, None, scales, None, starts if compressed_width else None)
    scorer = functools.partial(deep_gemm.fp8_mqa_logits, queries, kv, weights, starts, ends, False, compressed_width)
    return PendingScores(call, (rows, compressed_width or keys.shape[0]), sms, scorer)


def score_paged(
    queries: Tensor, cache: Tensor, weights: Tensor, lengths: Tensor, table: Tensor, width: int, sms: int | None
) -> PendingScores:
    """Stand in for DeepGEMM's `fp8_paged_mqa_logits`."""
    batch, next_n, heads, dim = queries.shape
    device = queries.device
    require_faster_scoring(device, heads, dim, cache.shape[1])
    keys, scales = deep_gemm.split_cache(cache, dim, device)
    pages = -(-width // cache.shape[1])
    within_width = table if table.shape[1] <= pages else table[:, :pages]
    call = ScoreCall(queries.flatten(0, 1), keys, weights, lengths, scales, within_width, None, next_n)
    scorer = functools.partial(deep_gemm.fp8_paged_mqa_logits, queries, cache, weights, lengths, table, None, width)
    return PendingScores(call, (batch * next_n, width), sms, scorer)


def select(
    scores: Scores, lengths: Tensor, k: int, *, starts: Tensor | None = None, next_n: int = 1, **options: Any
) -> Tensor:
    """Select with one call of `index` or of `top_k`. In both servers, lengths and indices count from the starts."""
    if isinstance(scores, PendingScores):
        indices = _score_and_select(scores, lengths, k, starts, next_n, options)
        if indices is not None:
            return indices
        scores = scores.compute()
    relative = None if starts is None else "both"
    result = top_k(scores, lengths, k, starts=starts, next_n=next_n, relative=relative, deterministic=True, **options)
    return result.indices


def _score_and_select(
    pending: PendingScores, lengths: Tensor, k: int, starts: Tensor | None, next_n: int, options: dict[str, Any]
) -> Tensor | None:
    """Run `index` in place of the server's two calls, or return None if they must stay apart."""
    call = pending.call
    is_packed = call.key_table is None
    if pending.scores is not None:  # scores that have been read may have been changed too
        return None
    if starts is None:
        starts = call.starts
    elif call.starts is not None or not is_packed:  # the selection's starts do not count the keys
        return None
    if next_n != call.next_n:  # a length for each row, though a request's rows read its keys together
        lengths = lengths.reshape(-1, call.next_n)
    if call.requests is not None:  # a page table has the rows of the key table, as in the one model that has both
        options = options | {"requests": call.requests}
    # After a refusal, the half that is at fault will say why, and the other is still served.
    with setting(SM_LIMIT, pending.sms), contextlib.suppress(Refusal):
        return index(
            call.queries,
            call.keys,
            call.weights,
            lengths,
            k,
            key_scales=call.key_scales,
            key_table=call.key_table,
            starts=starts,
            next_n=call.next_n,
            relative=None if starts is None else "both",
            deterministic=True,
            **options,
            **pending.blocks,
        ).indices
    return None


def require_faster_scoring(device: torch.device, heads: int, dim: int, page_size: int = PAGE_SIZE) -> None:
    """Raise a `Refusal` where DeepGEMM should score.

    The size of a batch has no say, since the two scorers' bits differ and a row's must not depend on its batch.
    """
    require_scoring(device, heads, dim)
    if page_size < PART_KEYS:
        raise Refusal(f"our scorer is slower on pages of {page_size} keys")


def require_scoring(device: torch.device, heads: int, dim: int) -> None:
    """Raise a `Refusal` unless our scorer is tuned for this GPU and takes such queries."""
    arch = arch_of(device)
    if arch not in ("sm_90a", None):
        raise Refusal(f"our scorer is tuned for sm_90a, and this GPU is {arch}")
    if heads > MAX_HEADS or dim not in DIMS:
        raise Refusal(f"our scorer takes 1 to {MAX_HEADS} heads with a dim in {DIMS}, not {heads} of {dim}")


@functools.cache
def arch_of(device: torch.device) -> str | None:
    """Return a GPU's arch, or None for the CPU, where the references run. Refuse a device without kernels."""
    if device.type == "cpu":
        return None
    if device.type != "cuda" or torch.version.hip:  # torch calls AMD's GPUs "cuda" too, and gfx90a 9.0
        raise Refusal(f"there are kernels for NVIDIA's GPUs only, and {device} is none")
    try:
        return target_of(device).arch
    except RuntimeError as error:
        raise Refusal(str(error)) from None
