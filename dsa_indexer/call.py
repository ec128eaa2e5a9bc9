"""What one selection reads and what it writes, as every layer below `top_k` passes them around."""

from typing import NamedTuple

from torch import Tensor


class Call(NamedTuple):
    """The inputs of `top_k`, under its own names, so that `top_k(**call._asdict())` repeats it."""

    scores: Tensor
    seq_lens: Tensor | None
    k: int
    starts: Tensor | None = None
    next_n: int = 1
    compress_ratio: int = 1
    deterministic: bool = False
    ties: str = "first"
    offsets: Tensor | None = None
    page_table: Tensor | None = None
    page_size: int | None = None


class TopKResult(NamedTuple):
    """A row's first `counts[row]` slots are valid. The rest hold -1, and -inf in `values`."""

    indices: Tensor
    values: Tensor | None = None
    counts: Tensor | None = None
