"""Which columns each row may use, from its length and start. docs/api.md has the rule; the kernels follow it too."""

from typing import Protocol

import torch
from torch import Tensor

from dsa_indexer.ops.arguments import (
    INDEX_DTYPES,
    INT32_MAX,
    ArgumentValueError,
    require_int,
    require_row_vector,
    require_tensor,
)
from dsa_indexer.ops.operator import AnyCall

# The values of `relative` under which lengths, and indices, count from the window's start.
RELATIVE_LENGTHS = ("lengths", "both")
RELATIVE_INDICES = ("indices", "both")


class Windowed(Protocol):
    """The part of any operator's call that gives its windows."""

    @property
    def seq_lens(self) -> Tensor | None: ...
    @property
    def starts(self) -> Tensor | None: ...
    @property
    def next_n(self) -> int: ...
    @property
    def compress_ratio(self) -> int: ...
    @property
    def relative(self) -> str | None: ...


def validate_windows(call: Windowed, rows: int, device: torch.device) -> int:
    """Raise TypeError or ValueError unless `call` describes `rows` windows. Returns the number of requests."""
    next_n, compress_ratio = call.next_n, call.compress_ratio
    if not (type(next_n) is type(compress_ratio) is int and next_n == compress_ratio == 1):  # spares the usual call
        require_int("next_n", next_n, INT32_MAX)
        require_int("compress_ratio", compress_ratio, INT32_MAX)
    batch = _count_requests(call.seq_lens, rows, next_n, device)
    if call.starts is not None:
        require_row_vector("starts", call.starts, rows, device)
    return batch


def bounds(call: Windowed, rows: int, cols: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return each row's `[start, end)` as int64, with `0 <= start <= end <= cols`."""
    end = torch.full((rows,), cols, device=device) if call.seq_lens is None else stated_ends(call).clamp(0, cols)
    start = torch.zeros_like(end) if call.starts is None else call.starts.long().clamp(0, cols)
    if call.relative in RELATIVE_LENGTHS:
        end = (start + end).clamp(max=cols)
    return start.minimum(end), end


def with_bounds(call: AnyCall, start: Tensor, end: Tensor) -> AnyCall:
    """Return `call` with windows that `bounds` gave in place of its own lengths and starts."""
    relative = "indices" if call.relative in RELATIVE_INDICES else None
    return call._replace(seq_lens=end, starts=start, next_n=1, compress_ratio=1, relative=relative)


def is_staggered(seq_lens: Tensor, next_n: int) -> bool:
    """Whether the rows of a request share one length, and end one after the other."""
    return seq_lens.dim() == 1 or (next_n != 1 and seq_lens.shape[1] == 1)


def stated_ends(call: Windowed) -> Tensor:
    """Where `seq_lens` says that each row ends, before clamping or adding a start. A negative length stays negative."""
    assert call.seq_lens is not None
    length = call.seq_lens.long().clamp(min=-1)  # first, so that the stagger cannot wrap
    if is_staggered(length, call.next_n):
        length = length.reshape(-1, 1) - torch.arange(call.next_n - 1, -1, -1, device=length.device)
    return length.flatten() // call.compress_ratio


def _count_requests(seq_lens: Tensor | None, rows: int, next_n: int, device: torch.device) -> int:
    if seq_lens is None:
        if rows % next_n:
            raise ArgumentValueError(f"next_n must divide the {rows} rows, got {next_n}")
        return rows // next_n
    require_tensor("seq_lens", seq_lens, INDEX_DTYPES, device)
    shape = seq_lens.shape
    staggered = (len(shape) == 1 or (len(shape) == 2 and shape[1] == 1)) and shape[0] * next_n == rows
    per_row = len(shape) == 2 and shape[0] * shape[1] == rows
    if not staggered and not (per_row and (next_n == 1 or next_n == shape[1])):  # Dynamo's `in` misses a symbolic size
        raise ArgumentValueError(
            f"seq_lens must have shape [batch], [batch, 1] or [batch, next_n] with batch * next_n == {rows} rows, "
            f"got {list(shape)} with next_n={next_n}"
        )
    return shape[0]
