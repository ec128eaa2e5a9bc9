"""Runs a validated CUDA call: plan, find the binary, pass the arguments. Every microsecond here is the caller's."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from dsa_indexer.jit import cache
from dsa_indexer.ops.results import TopKResult
from dsa_indexer.ops.target import Target, stream_target, target_of
from dsa_indexer.ops.top_k import plan
from dsa_indexer.ops.top_k.call import Call

_DTYPE_NAMES = {getattr(torch, name): name for name in plan.ITEM_BYTES}
_TIE_FLIPS = {"first": 2**31 - 1, "last": 0}
_NO_LENGTHS, _NO_EXTRAS, _NO_PAGING = (0, 0, 0, 0, 1, 0), (0,) * 9, (0, 0, 0, 1, 0, 0)


def launch(
    call: Call,
    result: TopKResult,
    config: plan.Config | None = None,
    sms: int | None = None,
    workspace: Tensor | None = None,
) -> None:
    """Fill the buffers of `result` on the current stream. The gate picks the config, and plans for fewer SMs.

    A `workspace` serves as the scratch. It has at least `workspace_bytes`, aligned to `plan.SCRATCH_ALIGNMENT`.
    """
    scores, seq_lens, k, starts, next_n, compress_ratio, deterministic, ties, offsets, page_table, page_size = call
    indices, values, counts = result
    (rows, cols), device = scores.shape, scores.get_device()
    if not rows:
        return
    if not scores.is_contiguous() and scores.stride()[1] != 1:
        scores = scores.contiguous()
    if page_table is not None and page_table.stride()[1] != 1:
        page_table = page_table.contiguous()
    planned = _planner(rows, cols, scores.dtype, k, device, config, sms)()
    teams, team_size, scratch_bytes = planned.grid
    scratch: Tensor | torch.UntypedStorage | None = workspace
    if workspace is None and scratch_bytes:
        # Anew for every call, so that streams share nothing. Once it is dropped, torch hands it out again on this
        # stream only, so behind the kernel. A tensor would cost more, and be filled in torch's deterministic mode.
        scratch = torch.UntypedStorage(scratch_bytes, device=scores.device)
    elif workspace is not None and workspace.nbytes < scratch_bytes:
        raise ValueError(f"workspace must have {scratch_bytes} bytes, got {workspace.nbytes}")
    bare = values is counts is starts is offsets is None
    planned.kernel(
        scores.detach() if scores.requires_grad else scores,
        teams, team_size, 0 if scratch is None else scratch.data_ptr(),
        k, compress_ratio, _TIE_FLIPS[ties], deterministic,
        indices.data_ptr(), indices.stride()[0],
        *(_NO_LENGTHS if seq_lens is None else _lengths(seq_lens, next_n)),
        *(_NO_EXTRAS if bare else _extras(values, counts, starts, offsets)),
        *(_NO_PAGING if page_table is None else _paging(page_table, page_size or 0, rows)),
    )  # fmt: skip


@functools.lru_cache(maxsize=4096)
def workspace_bytes(rows: int, cols: int, dtype: torch.dtype, k: int, device: torch.device) -> int:
    """The scratch that a call of this shape needs on any stream: `plan.SCRATCH_BYTES`, or 0 if no row can be long."""
    if device.type != "cuda" or not rows:
        return 0
    target = target_of(device)
    return plan.lay_out(plan.choose(rows, cols, _DTYPE_NAMES[dtype], k, target), rows, cols, target).scratch_bytes


def describe(call: Call) -> str:
    """Which kernel runs `call` on the current stream, and on which GPU."""
    (rows, cols), device = call.scores.shape, call.scores.get_device()
    planned = _planner(max(rows, 1), cols, call.scores.dtype, call.k, device, None, None)()
    return f"kernel {planned.config.label} on {torch.cuda.get_device_name(device)}"


@dataclass
class _Plan:
    config: plan.Config
    grid: plan.Grid

    @functools.cached_property
    def kernel(self) -> cache.Kernel:
        return cache.load(self.config)


@functools.lru_cache(maxsize=4096)
def _planner(
    rows: int, cols: int, dtype: torch.dtype, k: int, device: int, config: plan.Config | None, sms: int | None
) -> Callable[[], _Plan]:
    """Gives a shape's plan for the current stream. Plain blocks run in any context, so only clusters look it up."""

    @functools.cache
    def plan_for(target: Target) -> _Plan:
        target = target._replace(sms=sms or target.sms)
        chosen = config or plan.choose(rows, cols, _DTYPE_NAMES[dtype], k, target)
        return _Plan(chosen, plan.lay_out(chosen, rows, cols, target))

    whole_gpu = plan_for(target_of(device))
    if not whole_gpu.config.clustered:
        return lambda: whole_gpu
    threads, shared_bytes = whole_gpu.config.threads, whole_gpu.config.shared_bytes
    return lambda: plan_for(stream_target(device, threads, shared_bytes))


def _lengths(seq_lens: Tensor, next_n: int) -> tuple[int, ...]:
    """Its table, how many rows one of its own rows describes, and whether those are staggered."""
    strides = seq_lens.stride()
    if len(strides) == 1:
        return seq_lens.data_ptr(), strides[0], 0, seq_lens.itemsize, next_n, 1
    return seq_lens.data_ptr(), *strides, seq_lens.itemsize, seq_lens.shape[1], 0


def _extras(
    values: Tensor | None, counts: Tensor | None, starts: Tensor | None, offsets: Tensor | None
) -> tuple[int, ...]:
    return (
        *((0, 0) if values is None else (values.data_ptr(), values.stride()[0])),
        0 if counts is None else counts.data_ptr(),
        *((0, 0, 0) if starts is None else (starts.data_ptr(), *starts.stride(), starts.itemsize)),
        *((0, 0, 0) if offsets is None else (offsets.data_ptr(), *offsets.stride(), offsets.itemsize)),
    )


def _paging(page_table: Tensor, page_size: int, rows: int) -> tuple[int, ...]:
    (requests, pages), stride = page_table.shape, page_table.stride()[0]
    return page_table.data_ptr(), stride, page_table.itemsize, rows // requests, page_size, pages * page_size
