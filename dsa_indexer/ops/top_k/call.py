"""What one selection reads, as every layer below `top_k` passes it around."""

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
    deterministic: bool | None = False  # None only on the way into the custom op, which decides when it runs
    ties: str = "first"
    offsets: Tensor | None = None
    page_table: Tensor | None = None
    page_size: int | None = None
    requests: Tensor | None = None
    relative: str | None = None
    drop_masked: bool = False
