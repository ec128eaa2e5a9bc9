"""What one scoring reads and what it writes, as every layer below `score` passes them around."""

from typing import NamedTuple

from torch import Tensor


class Call(NamedTuple):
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


class Result(NamedTuple):
    scores: Tensor


def count_key_sets(call: Call) -> int:
    """Into how many equal runs the rows fall, each of which shares its keys."""
    if call.key_table is None:
        return 1
    return (call.key_table if call.requests is None else call.requests).shape[0]


def shape_of(call: Call) -> tuple[int, int]:
    """The rows and columns of its scores."""
    table = call.key_table
    return call.queries.shape[0], call.keys.shape[0] if table is None else table.shape[1] * call.keys.shape[1]
