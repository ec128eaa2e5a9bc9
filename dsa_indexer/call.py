"""What one selection reads and what it writes, as every layer below `top_k` passes them around."""

from typing import NamedTuple

import torch
from torch import Tensor


class Call(NamedTuple):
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


class TopKResult(NamedTuple):
    """A row's first `counts[row]` slots are valid. The rest hold -1, and -inf in `values`."""

    indices: Tensor
    values: Tensor | None = None
    counts: Tensor | None = None


def new_result(call: Call, values: bool, counts: bool, given: tuple[Tensor | None, ...] = (None,) * 3) -> TopKResult:
    """The `given` buffers, and unwritten ones for the other outputs that are wanted."""
    scores, (out, out_values, out_counts) = call.scores, given
    if out is None:
        out = scores.new_empty((scores.shape[0], call.k), dtype=torch.int32)
    if values and out_values is None:
        out_values = scores.new_empty(out.shape)
    if counts and out_counts is None:
        out_counts = out.new_empty(out.shape[:1])
    return TopKResult(out, out_values, out_counts)
