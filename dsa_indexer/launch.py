"""Runs a validated CUDA call: plan, find the binary, pass the arguments. Every microsecond here is the caller's."""

import functools

import torch
from torch import Tensor

from dsa_indexer import plan
from dsa_indexer.call import Call, TopKResult
from dsa_indexer.jit import cache

_DTYPE_NAMES = {getattr(torch, name): name for name in plan.ITEM_BYTES}
_TIE_FLIPS = {"first": 2**31 - 1, "last": 0}
_NO_LENGTHS, _NO_EXTRAS, _NO_PAGING = (0, 0, 0, 0, 1, 0), (0,) * 9, (0, 0, 0, 1, 0, 0)


def launch(call: Call, result: TopKResult, config: plan.Config | None = None, sms: int | None = None) -> None:
    """Fill the buffers of `result` on the current stream. The gate picks the config, and plans for fewer SMs."""
    scores, seq_lens, k, starts, next_n, compress_ratio, deterministic, ties, offsets, page_table, page_size = call
    indices, values, counts = result
    (rows, cols), device = scores.shape, scores.get_device()
    if not rows:
        return
    if not scores.is_contiguous() and scores.stride()[1] != 1:
        scores = scores.contiguous()
    if page_table is not None and page_table.stride()[1] != 1:
        page_table = page_table.contiguous()
    kernel, teams, team_size, scratch_bytes = _prepare(rows, cols, scores.dtype, k, device, config, sms)
    bare = values is counts is starts is offsets is None
    scratch = _allocate(scratch_bytes, device) if scratch_bytes else 0
    try:
        kernel(
            scores.detach() if scores.requires_grad else scores,
            teams, team_size, scratch,
            k, compress_ratio, _TIE_FLIPS[ties], deterministic,
            indices.data_ptr(), indices.stride()[0],
            *(_NO_LENGTHS if seq_lens is None else _lengths(seq_lens, next_n)),
            *(_NO_EXTRAS if bare else _extras(values, counts, starts, offsets)),
            *(_NO_PAGING if page_table is None else _paging(page_table, page_size or 0, rows)),
        )  # fmt: skip
    finally:
        if scratch:  # the allocator hands it out again on this stream only, so behind the kernel
            torch._C._cuda_cudaCachingAllocator_raw_delete(scratch)


def describe(call: Call) -> str:
    """Which kernel runs `call`, and on which GPU."""
    (rows, cols), device = call.scores.shape, call.scores.device
    config = plan.choose(rows, cols, _DTYPE_NAMES[call.scores.dtype], call.k, target_of(device))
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


@functools.lru_cache(maxsize=4096)
def _prepare(
    rows: int, cols: int, dtype: torch.dtype, k: int, device: int, config: plan.Config | None, sms: int | None
) -> tuple[cache.Kernel, int, int, int]:
    target = target_of(device)._replace(sms=sms) if sms else target_of(device)
    config = config or plan.choose(rows, cols, _DTYPE_NAMES[dtype], k, target)
    return cache.load(config), *plan.lay_out(config, rows, cols, target)


def _allocate(size: int, device: int) -> int:
    """`torch.cuda.caching_allocator_alloc`, less its overhead. On every call, so streams and graphs share nothing."""
    previous = torch._C._cuda_exchangeDevice(device)
    try:
        return torch._C._cuda_cudaCachingAllocator_raw_alloc(size, torch._C._cuda_getCurrentRawStream(device))
    finally:
        if previous != device:
            torch._C._cuda_maybeExchangeDevice(previous)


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
