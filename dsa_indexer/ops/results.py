"""What a selection returns, and the tensors that it overwrites: the caller's, or new ones."""

from typing import NamedTuple

import torch
from torch import Tensor

from dsa_indexer.ops.arguments import ArgumentValueError, require_tensor, validate_buffer

WORKSPACE_ALIGNMENT = 16


class TopKResult(NamedTuple):
    """A row's first `counts[row]` slots are valid. The rest hold -1, and -inf in `values`."""

    indices: Tensor
    values: Tensor | None = None
    counts: Tensor | None = None


class TopKOutputs(NamedTuple):
    """A `TopKResult`, and the plain columns, which only a caller's buffer receives."""

    indices: Tensor
    values: Tensor | None = None
    counts: Tensor | None = None
    columns: Tensor | None = None


AnyResult = TopKResult | TopKOutputs  # `TopKOutputs(*result)` takes either
Buffers = tuple[Tensor | None, ...]  # `out`, `out_values`, `out_counts` and `out_columns`


def rows_of(result: AnyResult, rows: slice) -> TopKOutputs:
    return TopKOutputs(result.indices[rows], *(None if output is None else output[rows] for output in result[1:]))


def validate_written(
    buffers: Buffers, workspace: Tensor | None, shape: tuple[int, int], dtype: torch.dtype, like: Tensor
) -> list[Tensor]:
    """Check the caller's tensors for `[rows, k]` slots with values of `dtype`, and return those that were given."""
    (out, out_values, out_counts, out_columns), written = buffers, []
    if out is not None:
        validate_buffer("out", out, shape, torch.int32, like)
        written.append(out)
    if out_values is not None:
        validate_buffer("out_values", out_values, shape, dtype, like)
        written.append(out_values)
    if out_counts is not None:
        validate_buffer("out_counts", out_counts, shape[:1], torch.int32, like)
        written.append(out_counts)
    if out_columns is not None:
        validate_buffer("out_columns", out_columns, shape, torch.int32, like)
        written.append(out_columns)
    if workspace is not None:
        require_tensor("workspace", workspace, (torch.uint8,), like.device)
        if not workspace.is_contiguous():
            raise ArgumentValueError(f"workspace must be contiguous, got strides {list(workspace.stride())}")
        written.append(workspace)
    return written


def require_aligned_workspace(workspace: Tensor) -> None:
    """Apart from the other checks, since a traced tensor has no address."""
    if workspace.data_ptr() % WORKSPACE_ALIGNMENT:
        raise ArgumentValueError(
            f"workspace must start on {WORKSPACE_ALIGNMENT} bytes, got address {workspace.data_ptr():#x}"
        )


def new_result(
    like: Tensor, shape: tuple[int, int], dtype: torch.dtype, values: bool, counts: bool, given: Buffers = (None,) * 4
) -> TopKResult:
    """The `given` buffers, and unwritten ones on the device of `like` for the other outputs that are wanted."""
    out, out_values, out_counts, _ = given
    if out is None:
        out = like.new_empty(shape, dtype=torch.int32)
    if values and out_values is None:
        out_values = like.new_empty(shape, dtype=dtype)
    if counts and out_counts is None:
        out_counts = like.new_empty(shape[:1], dtype=torch.int32)
    return TopKResult(out, out_values, out_counts)
