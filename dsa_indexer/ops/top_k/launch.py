"""Runs a validated CUDA call: plan, find the binary, pass the arguments. Every microsecond here is the caller's."""

import functools
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from dsa_indexer.ops.planned import Planned
from dsa_indexer.ops.results import AnyResult
from dsa_indexer.ops.tables import NO_LENGTHS, NO_TABLE, pack_lengths, pack_table
from dsa_indexer.ops.target import Target, stream_target, target_of
from dsa_indexer.ops.top_k import plan
from dsa_indexer.ops.top_k.call import Call
from dsa_indexer.ops.windows import RELATIVE_INDICES, RELATIVE_LENGTHS

_DTYPE_NAMES = {getattr(torch, name): name for name in plan.ITEM_BYTES}
TIE_FLIPS = {"first": 2**31 - 1, "last": 0}
_NO_PAGING = (*NO_TABLE, 1, 0, 0)
_NO_OPTIONS = (*NO_TABLE, 0, 0, 0, False, False)

_Planned = Planned[plan.Config, tuple[plan.Grid, bool]]  # and whether the grid is one wave


def launch(
    call: Call,
    result: AnyResult,
    config: plan.Config | None = None,
    sms: int | None = None,
    workspace: Tensor | None = None,
) -> None:
    """Fill the buffers of `result` on the current stream. The gate picks the config, and plans for fewer SMs.

    A call that needs an extended binary gets that form of the config.
    A `workspace` serves as the scratch. It has at least `workspace_bytes`, aligned to `WORKSPACE_ALIGNMENT`.
    """
    scores, seq_lens, k, start_table, next_n, compress_ratio, deterministic, ties = call[:8]
    (rows, cols), device, page_table = scores.shape, scores.get_device(), call.page_table
    if not rows:
        return
    if not scores.is_contiguous() and scores.stride()[1] != 1:
        scores = scores.contiguous()
    if page_table is not None and page_table.stride()[1] != 1:
        call = call._replace(page_table=page_table.contiguous())
    (written, options), relative_lengths = pack_outputs(call, result, rows), _has_relative_lengths(call)
    planned = _planner(rows, cols, scores.dtype, k, device, config, sms, relative_lengths or options != _NO_OPTIONS)()
    (teams, team_size, scratch_bytes), one_wave = planned.grid
    scratch = 0
    if workspace is not None:
        if workspace.nbytes < scratch_bytes:
            raise ValueError(f"workspace must have {scratch_bytes} bytes, got {workspace.nbytes}")
        scratch = workspace.data_ptr()
    elif scratch_bytes:
        # Anew for every call, so that streams share nothing. Once it is dropped, torch hands it out again on this
        # stream only, so behind the kernel. A tensor would cost more, and be filled in torch's deterministic mode.
        storage = torch.UntypedStorage(scratch_bytes, device=scores.device)
        scratch = storage.data_ptr()
    lengths, lengths_stride, lengths_bytes, draft_stride, rows_per_length, staggered = (
        NO_LENGTHS if seq_lens is None else pack_lengths(seq_lens, next_n)
    )
    starts, starts_stride, starts_bytes = NO_TABLE if start_table is None else pack_table(start_table)
    planned.kernel(  # the parameters of kernels/top_k/entry.py, by position since keywords cost host time
        scores.detach() if scores.requires_grad else scores,
        teams, team_size, one_wave, scratch,
        k, compress_ratio, TIE_FLIPS[ties], deterministic,
        lengths, lengths_stride, lengths_bytes, draft_stride, rows_per_length, staggered,
        starts, starts_stride, starts_bytes, relative_lengths,
        *written, *options,
    )  # fmt: skip


def pack_outputs(call: Call, result: AnyResult, rows: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The parameters of the entry's `make_outputs`: those of every binary, and those that an extended one reads.

    The page table's rows must be contiguous.
    """
    offsets, page_table, page_size, requests, relative, drop_masked = call[8:]
    indices, values, counts = result[:3]
    written = (
        indices.data_ptr(), indices.stride()[0],
        *((0, 0) if values is None else (values.data_ptr(), values.stride()[0])),
        0 if counts is None else counts.data_ptr(),
        *(NO_TABLE if offsets is None else pack_table(offsets)),
        *(_NO_PAGING if page_table is None else _pack_paging(page_table, page_size or 0, requests, rows)),
    )  # fmt: skip
    has_options = requests is not None or relative or drop_masked or len(result) > 3  # spares the usual call
    return written, _pack_options(call, *result[3:]) if has_options else _NO_OPTIONS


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
    extended = _has_relative_lengths(call) or _pack_options(call) != _NO_OPTIONS
    planned = _planner(max(rows, 1), cols, call.scores.dtype, call.k, device, None, None, extended)()
    return f"kernel {planned.config.label} on {torch.cuda.get_device_name(device)}"


@functools.lru_cache(maxsize=4096)
def _planner(
    rows: int, cols: int, dtype: torch.dtype, k: int, device: int, config: plan.Config | None, sms: int | None,
    extended: bool = False,
) -> Callable[[], _Planned]:  # fmt: skip
    """Gives a shape's plan for the current stream. Plain blocks run in any context, so only clusters look it up."""

    @functools.cache
    def plan_for(target: Target) -> _Planned:
        target = target._replace(sms=sms or target.sms)
        chosen = config or plan.choose(rows, cols, _DTYPE_NAMES[dtype], k, target)
        if extended:
            chosen = replace(chosen, extended=True)
        grid = plan.lay_out(chosen, rows, cols, target)
        return Planned(chosen, (grid, grid.teams * grid.team_size <= plan.wave_of(chosen, target)))

    whole_gpu = plan_for(target_of(device))
    if not whole_gpu.config.clustered:
        return lambda: whole_gpu
    threads, shared_bytes = whole_gpu.config.threads, whole_gpu.config.shared_bytes
    return lambda: plan_for(stream_target(device, threads, shared_bytes))


def _pack_paging(page_table: Tensor, page_size: int, requests: Tensor | None, rows: int) -> tuple[int, ...]:
    table_rows, pages = page_table.shape
    rows_per_request = rows // (table_rows if requests is None else requests.shape[0])
    return *pack_table(page_table), rows_per_request, page_size, pages * page_size


def _has_relative_lengths(call: Call) -> bool:
    return call.starts is not None and call.relative in RELATIVE_LENGTHS


def _pack_options(call: Call, columns: Tensor | None = None) -> tuple[int, ...]:
    """Without starts, `relative` changes nothing."""
    requests, table, relative = call.requests, call.page_table, None if call.starts is None else call.relative
    return (
        *((*NO_TABLE, 0) if requests is None or table is None else (*pack_table(requests), table.shape[0])),
        *((0, 0) if columns is None else (columns.data_ptr(), columns.stride()[0])),
        relative in RELATIVE_INDICES,
        call.drop_masked,
    )
