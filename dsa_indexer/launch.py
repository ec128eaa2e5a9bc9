"""Runs a validated CUDA call: plan, find the binary, pass the arguments. Every microsecond here is the caller's."""

import functools

import torch
from torch import Tensor

from dsa_indexer import plan
from dsa_indexer.call import Call, TopKResult
from dsa_indexer.jit import cache

_DTYPE_NAMES = {getattr(torch, name): name for name in plan.ITEM_BYTES}
_TIE_FLIPS = {"first": 2**31 - 1, "last": 0}


def launch(call: Call, result: TopKResult, config: plan.Config | None = None) -> None:
    """Fill the buffers of `result` on the current stream, with the planned config or else the one given."""
    scores, seq_lens, k, starts, next_n, compress_ratio, deterministic, ties, offsets, page_table, page_size = call
    indices, values, counts = result
    rows, cols = scores.shape
    if rows == 0:
        return
    if cols > 1 and scores.stride(1) != 1:
        scores = scores.contiguous()
    if page_table is not None and page_table.stride(1) != 1:
        page_table = page_table.contiguous()
    device = scores.device
    if config is None:
        config, teams, cluster, scratch_bytes = plan.plan(rows, cols, _DTYPE_NAMES[scores.dtype], k, target_of(device))
    else:
        config, teams, cluster, scratch_bytes = plan.lay_out(config, rows, cols, target_of(device))
    # From torch's allocator on every call, so that streams and graphs never share it.
    scratch = torch.empty(scratch_bytes, dtype=torch.uint8, device=device) if scratch_bytes else None
    rows_per_length, stagger, lens = _lengths(seq_lens, next_n)
    cache.load(config)(
        scores.detach() if scores.requires_grad else scores,
        teams, cluster, 0 if scratch is None else scratch.data_ptr(),
        k, rows_per_length, stagger, compress_ratio, _TIE_FLIPS[ties], int(deterministic),
        indices.data_ptr(), indices.stride(0),
        *((0, 0) if values is None else (values.data_ptr(), values.stride(0))),
        0 if counts is None else counts.data_ptr(),
        *lens,
        *((0, 0, 0) if starts is None else _table(starts)),
        *((0, 0, 0) if offsets is None else _table(offsets)),
        *((0, 0, 0, 1, 0, 0) if page_table is None else _paging(page_table, page_size or 0, rows)),
    )  # fmt: skip


def describe(call: Call) -> str:
    """Which kernel runs `call`, and on which GPU."""
    (rows, cols), device = call.scores.shape, call.scores.device
    config = plan.plan(rows, cols, _DTYPE_NAMES[call.scores.dtype], call.k, target_of(device)).config
    return f"kernel {config.label} on {torch.cuda.get_device_name(device)}"


@functools.cache
def target_of(device: torch.device | str | int) -> plan.Target:
    gpu = torch.cuda.get_device_properties(device)
    arch = f"sm_{gpu.major}{gpu.minor}a"
    if arch not in plan.ARCHS:
        raise RuntimeError(
            f"dsa_indexer has no kernel for {gpu.name} ({arch[:-1]}): use a GPU of {', '.join(plan.ARCHS)}, "
            "or move the tensors to the CPU, where the reference runs"
        )
    return plan.Target(arch, gpu.multi_processor_count)


def _lengths(seq_lens: Tensor | None, next_n: int) -> tuple[int, int, tuple[int, ...]]:
    """The rows that one row of `seq_lens` describes, whether they are staggered, and its table."""
    if seq_lens is None:
        return 1, 0, (0, 0, 0, 0)
    if seq_lens.dim() == 2:
        return seq_lens.shape[1], 0, _table(seq_lens)
    return next_n, 1, (seq_lens.data_ptr(), seq_lens.stride(0), 0, seq_lens.itemsize)


def _paging(page_table: Tensor, page_size: int, rows: int) -> tuple[int, ...]:
    requests, pages = page_table.shape
    return page_table.data_ptr(), page_table.stride(0), page_table.itemsize, rows // requests, page_size, pages * page_size


def _table(tensor: Tensor) -> tuple[int, ...]:
    return tensor.data_ptr(), *tensor.stride(), tensor.itemsize
