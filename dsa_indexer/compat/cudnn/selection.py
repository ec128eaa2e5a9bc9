"""cuDNN's two ways to select: a function that allocates its outputs, and a plan that fills the caller's."""

from typing import Any

import torch
from torch import Tensor

import dsa_indexer
from dsa_indexer.compat.cudnn.outputs import Outputs
from dsa_indexer.compat.cudnn.streams import Stream, running_on
from dsa_indexer.ops.arguments import require_tensor
from dsa_indexer.ops.calls import TopKCall
from dsa_indexer.ops.results import WORKSPACE_ALIGNMENT
from dsa_indexer.ops.top_k.api import validate_top_k
from dsa_indexer.ops.top_k.launch import SPILL_BYTES, workspace_bytes


def indexer_top_k_wrapper(
    input_values: Tensor,
    seq_lens: Tensor,
    top_k: int,
    next_n: int = 1,
    return_val: bool = True,
    num_copy_bits: int = 256,
    stream: Stream = None,
    tie_break: int = 0,
    deterministic: bool | None = None,
    *,
    starts: Tensor | None = None,
) -> Outputs:
    """`dsa_indexer.top_k` under cuDNN's names. Returns `indices` and `values`, which is None without `return_val`.

    `tie_break` is 0 (any), 1 (lower column) or 2 (higher column). `num_copy_bits` is unused. cuDNN's default for
    `deterministic` is False, and ours is `top_k`'s, which is safe under activation checkpointing.
    """
    options = _options(top_k, next_n, tie_break, deterministic)
    with running_on(stream, input_values, seq_lens, starts):
        result = dsa_indexer.top_k(input_values.detach(), seq_lens, starts=starts, return_values=return_val, **options)
    return Outputs(indices=result.indices, values=result.values)


class IndexerTopK:
    """A selection for tensors like the samples, whose storage it does not keep. Options are the wrapper's."""

    def __init__(
        self,
        sample_input_values: Tensor,
        sample_seq_lens: Tensor,
        top_k: int,
        next_n: int = 1,
        return_val: bool = True,
        num_copy_bits: int = 256,
        tie_break: int = 0,
        deterministic: bool | None = None,
        *,
        has_starts: bool = False,
    ) -> None:
        self.top_k, self.next_n, self.tie_break, self.deterministic = top_k, next_n, tie_break, deterministic
        self.return_val, self.has_starts = bool(return_val), bool(has_starts)
        # One row stands for all, so the plan holds next to no memory.
        one_row = sample_input_values.new_zeros(sample_input_values.shape[-1:])
        self._scores = one_row.expand(sample_input_values.shape)
        self._seq_lens = torch.zeros_like(sample_seq_lens)

    def check_support(self) -> bool:
        """True, or an error that names the unsupported argument."""
        validate_top_k(TopKCall(self._scores, self._seq_lens, **self._options()))
        return True

    def scratch_workspace_bytes(self) -> int:
        """The size of a `workspace` with which `execute` allocates nothing, for tensors like the samples."""
        self.check_support()
        rows, cols = self._scores.shape
        return workspace_bytes(rows, cols, self._scores.dtype, int(self.top_k), self._scores.device)

    def compile(self) -> None:
        """Select once from empty rows, so that `execute` finds its binary loaded, also during graph capture."""
        starts = self._seq_lens.new_zeros(self._scores.shape[:1]) if self.has_starts else None
        dsa_indexer.top_k(self._scores, self._seq_lens, starts=starts, return_values=self.return_val, **self._options())

    def execute(
        self,
        input_values: Tensor,
        seq_lens: Tensor,
        current_stream: Stream = None,
        *,
        out_indices: Tensor,
        out_values: Tensor | None = None,
        workspace: Tensor | None = None,
        starts: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Fill and return `out_indices` and `out_values`. Without a `workspace` that fits, torch gives the scratch."""
        require_tensor("out_indices", out_indices, (torch.int32,), None)
        _require_as_planned("out_values", out_values, "return_val", self.return_val)
        _require_as_planned("starts", starts, "has_starts", self.has_starts)
        scores = input_values.detach()
        workspace = workspace if _can_serve(workspace, scores) else None
        with running_on(current_stream, scores, seq_lens, starts, out_indices, out_values, workspace):
            buffers: dict[str, Any] = {"out": out_indices, "out_values": out_values, "workspace": workspace}
            dsa_indexer.top_k(scores, seq_lens, starts=starts, **buffers, **self._options())
        return out_indices, out_values

    __call__ = execute

    def _options(self) -> dict[str, Any]:
        return _options(self.top_k, self.next_n, self.tie_break, self.deterministic)


def _options(top_k: int, next_n: int, tie_break: int, deterministic: bool | None) -> dict[str, Any]:
    """cuDNN's options as ours. A tie rule is a promise that only a deterministic call makes."""
    if tie_break not in (0, 1, 2):
        raise ValueError(f"tie_break must be 0 (any), 1 (lower column) or 2 (higher column), got {tie_break!r}")
    return {
        "k": int(top_k),
        "next_n": int(next_n),
        "deterministic": True if tie_break else deterministic,
        "ties": "last" if tie_break == 2 else "first",
    }


def _require_as_planned(name: str, tensor: Tensor | None, flag: str, planned: bool) -> None:
    if (tensor is not None) != planned:
        need = "is required" if planned else "must be None"
        raise ValueError(f"{name} {need}: this IndexerTopK was built with {flag}={planned}")


def _can_serve(workspace: Tensor | None, scores: Tensor) -> bool:
    """A call needs all of the scratch or none. Version 0.1.0 ignored the workspace, so an unfit one is no error."""
    return (
        isinstance(workspace, Tensor)
        and (workspace.dtype, workspace.device) == (torch.uint8, scores.device)
        and workspace.numel() >= SPILL_BYTES
        and workspace.is_contiguous()
        and workspace.storage_offset() % WORKSPACE_ALIGNMENT == 0
    )
