"""What one selection reads, as every layer below `top_k` passes it around."""

from typing import NamedTuple

from torch import Tensor

from dsa_indexer.ops.windows import RELATIVE_LENGTHS


class TopKCall(NamedTuple):
    """The inputs of `top_k`, under its own names, so that `top_k(**call._asdict())` repeats it."""

    scores: Tensor
    seq_lens: Tensor | None
    k: int
    starts: Tensor | None = None
    next_n: int = 1
    compress_ratio: int = 1
    deterministic: bool | None = False  # None only on the way into the custom op, which decides when it runs
    ties: str = "first"
    offsets: Tensor | None = None
    page_table: Tensor | None = None
    page_size: int | None = None
    requests: Tensor | None = None
    relative: str | None = None
    drop_masked: bool = False


class ScoreCall(NamedTuple):
    """The inputs of `score`, under its own names, so that `score(**call._asdict())` repeats it."""

    queries: Tensor
    keys: Tensor
    weights: Tensor | None
    seq_lens: Tensor | None
    key_scales: Tensor | None = None
    key_table: Tensor | None = None
    starts: Tensor | None = None
    next_n: int = 1
    compress_ratio: int = 1
    requests: Tensor | None = None
    relative: str | None = None


class ScoreResult(NamedTuple):
    scores: Tensor


def count_key_sets(call: ScoreCall) -> int:
    """Into how many equal runs the rows fall, each of which shares its keys."""
    if call.key_table is None:
        return 1
    return (call.key_table if call.requests is None else call.requests).shape[0]


def shape_of(call: ScoreCall) -> tuple[int, int]:
    """The rows and columns of its scores."""
    table = call.key_table
    return call.queries.shape[0], call.keys.shape[0] if table is None else table.shape[1] * call.keys.shape[1]


class IndexCall(NamedTuple):
    """The inputs of `index`, under its own names, so that `index(**call._asdict())` repeats it."""

    queries: Tensor
    keys: Tensor
    weights: Tensor | None
    seq_lens: Tensor | None
    k: int
    key_scales: Tensor | None = None
    key_table: Tensor | None = None
    starts: Tensor | None = None
    next_n: int = 1
    compress_ratio: int = 1
    deterministic: bool | None = False  # None only on the way into the custom op, which decides when it runs
    ties: str = "first"
    offsets: Tensor | None = None
    page_table: Tensor | None = None
    page_size: int | None = None
    requests: Tensor | None = None
    relative: str | None = None
    drop_masked: bool = False


def scoring_of(call: IndexCall) -> ScoreCall:
    requests = None if call.key_table is None else call.requests
    relative = "lengths" if call.relative in RELATIVE_LENGTHS else None
    return ScoreCall._make(call[:4] + call[5:10] + (requests, relative))


def selection_of(call: IndexCall, scores: Tensor) -> TopKCall:
    requests = None if call.page_table is None else call.requests
    return TopKCall._make((scores, call.seq_lens, call.k, *call[7:15], requests, *call[16:]))


def count_requests(call: IndexCall, rows: int) -> int:
    return rows // call.next_n if call.seq_lens is None else call.seq_lens.shape[0]
