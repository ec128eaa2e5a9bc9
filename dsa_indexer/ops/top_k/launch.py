"""From a shape, dtype, k and target to a frozen kernel config and its grid. No DSL in here."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_indexer.kernels.archs import ARCHS, DRIVER_SHARED_BYTES, check_can_imitate
from dsa_indexer.kernels.select.sizes import CANDIDATE_BYTES, ITEMS_PER_BATCH, MAX_ITEMS_PER_THREAD
from dsa_indexer.kernels.top_k.config import (
    ITEM_BYTES,
    LINE_ITEMS,
    MAX_SKEW,
    TILE_BYTES,
    TopKConfig,
    fixed_regions,
    least_candidates,
    ring_bytes,
)
from dsa_indexer.ops.arguments import ArgumentValueError
from dsa_indexer.ops.calls import TopKCall
from dsa_indexer.ops.device import Target, stream_target, target_of
from dsa_indexer.ops.planned import Planned
from dsa_indexer.ops.results import AnyResult
from dsa_indexer.ops.tables import NO_LENGTHS, NO_TABLE, pack_lengths, pack_table
from dsa_indexer.ops.windows import RELATIVE_INDICES, RELATIVE_LENGTHS

MAX_K = 4096
MAX_ROWS = 2**31 - 1
SPILL_BYTES = 32 * 2**20  # all the spill buffers of one launch

_THREADS_PER_SM = 1024  # leaves each thread 64 registers
_MERGE_COST = 22_000  # a block streams so many scores in the time that a cluster takes to merge its lists
_UNEVEN_ROW_BYTES = 2**20  # from here on, waiting for the SMs that got one more row costs more than merging halves
_OUTLIER_COLS = 2**19  # from here on, one full row among short ones would take several times as long without help
_CLUSTERED_SHARE = 0.8  # of the SMs that clusters can use, since each must lie within one GPC of some 16


class TopKGrid(NamedTuple):
    teams: int  # blocks, or clusters of them. With fewer than there are rows, a cluster takes up to one for each block.
    team_size: int
    scratch_bytes: int


def bucket(k: int) -> int:
    """The `max_k` of the binaries that serve k."""
    return max(512, 1 << (k - 1).bit_length())


def top_k_variants(dtype: str, k: int, arch: str, like: str | None = None) -> tuple[TopKConfig, ...]:
    """Every config that `choose` can give for this dtype and k: plain blocks from small to large, then any cluster.

    With `like`, they are that arch's configs, built for `arch`.
    """
    if like and like != arch:
        check_can_imitate(arch, like)
        return tuple(replace(config, arch=arch, like=like) for config in top_k_variants(dtype, k, like))
    max_k = bucket(k)
    block_sizes = [threads for threads in (128, 256, 512) if max_k <= ITEMS_PER_BATCH * threads]
    blocks = [_size(dtype, max_k, arch, threads, False) for threads in block_sizes]
    clusters = [_size(dtype, max_k, arch, 512, True)] if ARCHS[arch].max_cluster > 1 else []
    return (*blocks, *clusters)


def shrunken_top_k(config: TopKConfig) -> TopKConfig:
    """The same kernel with buffers so small that small rows reach the spill, the refinement and the overflow."""
    return replace(
        config,
        resident_capacity=config.max_k + 128,
        candidate_capacity=config.threads,
        spill_capacity=config.max_k + TILE_BYTES // 2,
        sample_capacity=512,
        finalist_capacity=4,
        safety_margin=0.0,
        guesses_twice=config.threads == 256,  # one variant guesses again, and the others overflow often
        sharing_cost=0,
        misreads=True,
    )


def choose_top_k(rows: int, cols: int, dtype: str, k: int, target: Target) -> TopKConfig:
    """Long rows that would load the SMs unevenly get clusters. Others get the smallest block that suits them."""
    configs, cluster_size = top_k_variants(dtype, k, target.arch), _cluster_size(rows, cols, target)
    few_rows = 2 * rows <= target.sms and cols - cols / cluster_size > _MERGE_COST
    uneven = target.sms < rows <= 1.5 * target.sms and cols * ITEM_BYTES[dtype] >= _UNEVEN_ROW_BYTES
    may_hold_outliers = rows <= 2 * target.sms and cols >= _OUTLIER_COLS
    if cluster_size > 1 and (few_rows or uneven or may_hold_outliers):
        return configs[-1]
    blocks = [config for config in configs if not config.clustered]
    suited = (config for config in blocks if _holds(config, cols, k) and _fills(config, rows, cols, target))
    return next(suited, blocks[-1])


def top_k_grid(config: TopKConfig, rows: int, cols: int, target: Target) -> TopKGrid:
    """The grid and the scratch with which `config` runs a shape. Every block owns a spill buffer."""
    team_size = _cluster_size(rows, cols, target) if config.clustered else 1
    if config.clustered and team_size < 2:
        raise ArgumentValueError(f"{config.label} needs clusters, and none fits the current stream's part of the GPU")
    blocks = (SPILL_BYTES - config.counter_bytes) // (config.spill_capacity * CANDIDATE_BYTES)
    wave = wave_of(config, target)
    if blocks > wave and not config.clustered:
        blocks = _round_down(blocks, wave)
    may_stream = cols + MAX_SKEW * config.clustered > config.resident_capacity
    teams = rows
    if config.clustered and _has_a_row_for_each_block(rows, cols, target):
        # As many clusters as fit at once, or a few of them would be left with all the long rows.
        teams = max(-(-rows // team_size), int(_CLUSTERED_SHARE * wave) // team_size)
    return TopKGrid(min(teams, rows, blocks // team_size), team_size, SPILL_BYTES if may_stream else 0)


def wave_of(config: TopKConfig, target: Target) -> int:
    """The blocks that the GPU holds at once."""
    return target.sms * config.blocks_per_sm


def _holds(config: TopKConfig, cols: int, k: int) -> bool:
    """Whether a row fits whole, or else the most candidates that its sample is likely to let pass."""
    sparsity = max(
        min(cols / (ITEMS_PER_BATCH * config.threads), config.sample_sparsity), cols / config.sample_capacity
    )
    candidates = 2 * k + 32 * sparsity
    return cols <= config.resident_capacity or candidates <= config.candidate_capacity + config.spill_capacity


def _fills(config: TopKConfig, rows: int, cols: int, target: Target) -> bool:
    """Whether so small a block keeps the GPU as busy as a larger one would."""
    wave = wave_of(config, target)
    if (
        cols <= ITEMS_PER_BATCH * config.threads and config.threads >= 256
    ):  # more would be idle, and fewer slow on the histogram
        return True
    if cols * config.item_bytes > 128 * 1024:  # a last, partial wave of slow blocks would leave memory idle
        return wave / 2 < rows <= wave
    return wave / 2 < rows


def _cluster_size(rows: int, cols: int, target: Target) -> int:
    usable_sms = _CLUSTERED_SHARE * target.sms
    size = next((size for size in (16, 8, 6, 5, 4, 3) if rows * size <= usable_sms), 2)  # other sizes waste more
    if _has_a_row_for_each_block(rows, cols, target):
        size = 8 if rows <= 2 * usable_sms else 4
    return min(size, target.max_cluster, ARCHS[target.arch].max_cluster)


def _has_a_row_for_each_block(rows: int, cols: int, target: Target) -> bool:
    """Such rows fill the GPU, so a cluster takes several, and shares just those that are worth it."""
    halves_pay = target.sms < rows <= 1.5 * target.sms and cols < _OUTLIER_COLS
    return 2 * rows > target.sms and not halves_pay


@functools.cache
def _size(dtype: str, max_k: int, arch: str, threads: int, clustered: bool) -> TopKConfig:
    """Share the SM's memory among as many blocks as can each hold a batch of candidates for every thread."""
    shared_per_sm = ARCHS[arch].shared_per_sm
    batch, largest_pool = ITEMS_PER_BATCH * threads, MAX_ITEMS_PER_THREAD * threads
    stages = 2 if threads == 512 and shared_per_sm > 200 * 1024 else 1  # fewer blocks need more in flight each
    winner_bytes = 4 * max_k
    overlay_bytes = max(ring_bytes(threads, stages), winner_bytes)  # they share the arena's end
    fixed_bytes = DRIVER_SHARED_BYTES + sum(fixed_regions(threads).values())
    least_bytes = fixed_bytes + overlay_bytes + batch * CANDIDATE_BYTES
    blocks_per_sm = min(_THREADS_PER_SM // threads, shared_per_sm // least_bytes)
    arena_bytes = _round_down(shared_per_sm // blocks_per_sm - fixed_bytes, 128)
    candidates = min(_round_down((arena_bytes - overlay_bytes) // CANDIDATE_BYTES, threads), largest_pool - batch)
    least_spill = _round_down(least_candidates(dtype, max_k) - candidates + threads - 1, threads)
    return TopKConfig(
        dtype,
        max_k,
        arch,
        threads,
        blocks_per_sm,
        clustered,
        stages,
        arena_bytes,
        resident_capacity=min(_round_down((arena_bytes - winner_bytes) // ITEM_BYTES[dtype], LINE_ITEMS), largest_pool),
        candidate_capacity=candidates,
        spill_capacity=largest_pool - candidates if clustered else max(batch, least_spill),
        sample_capacity=2 * batch,
        sample_sparsity=max(32, threads // 8),
    )


def _round_down(value: int, multiple: int) -> int:
    return value // multiple * multiple


_DTYPE_NAMES = {getattr(torch, name): name for name in ITEM_BYTES}
TIE_FLIPS = {"first": 2**31 - 1, "last": 0}
_NO_PAGING = (*NO_TABLE, 1, 0, 0)
_NO_OPTIONS = (*NO_TABLE, 0, 0, 0, False, False)

_Planned = Planned[TopKConfig, tuple[TopKGrid, bool]]  # and whether the grid is one wave


def launch_top_k(
    call: TopKCall,
    result: AnyResult,
    config: TopKConfig | None = None,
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
            raise ArgumentValueError(f"workspace must have {scratch_bytes} bytes, got {workspace.nbytes}")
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


def pack_outputs(call: TopKCall, result: AnyResult, rows: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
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
    return top_k_grid(choose_top_k(rows, cols, _DTYPE_NAMES[dtype], k, target), rows, cols, target).scratch_bytes


def describe_top_k(call: TopKCall) -> str:
    """Which kernel runs `call` on the current stream, and on which GPU."""
    (rows, cols), device = call.scores.shape, call.scores.get_device()
    extended = _has_relative_lengths(call) or _pack_options(call) != _NO_OPTIONS
    planned = _planner(max(rows, 1), cols, call.scores.dtype, call.k, device, None, None, extended)()
    return f"kernel {planned.config.label} on {torch.cuda.get_device_name(device)}"


@functools.lru_cache(maxsize=4096)
def _planner(
    rows: int, cols: int, dtype: torch.dtype, k: int, device: int, config: TopKConfig | None, sms: int | None,
    extended: bool = False,
) -> Callable[[], _Planned]:  # fmt: skip
    """Gives a shape's plan for the current stream. Plain blocks run in any context, so only clusters look it up."""

    @functools.cache
    def plan_for(target: Target) -> _Planned:
        target = target._replace(sms=sms or target.sms)
        chosen = config or choose_top_k(rows, cols, _DTYPE_NAMES[dtype], k, target)
        grid = top_k_grid(chosen, rows, cols, target)
        return Planned(chosen, (grid, grid.teams * grid.team_size <= wave_of(chosen, target)))

    whole_gpu = plan_for(target_of(device))
    if not whole_gpu.config.clustered:
        return lambda: whole_gpu
    threads, shared_bytes = whole_gpu.config.threads, whole_gpu.config.shared_bytes
    return lambda: plan_for(stream_target(device, threads, shared_bytes))


def _pack_paging(page_table: Tensor, page_size: int, requests: Tensor | None, rows: int) -> tuple[int, ...]:
    table_rows, pages = page_table.shape
    rows_per_request = rows // (table_rows if requests is None else requests.shape[0])
    return *pack_table(page_table), rows_per_request, page_size, pages * page_size


def _has_relative_lengths(call: TopKCall) -> bool:
    return call.starts is not None and call.relative in RELATIVE_LENGTHS


def _pack_options(call: TopKCall, columns: Tensor | None = None) -> tuple[int, ...]:
    """Without starts, `relative` changes nothing."""
    requests, table, relative = call.requests, call.page_table, None if call.starts is None else call.relative
    return (
        *((*NO_TABLE, 0) if requests is None or table is None else (*pack_table(requests), table.shape[0])),
        *((0, 0) if columns is None else (columns.data_ptr(), columns.stride()[0])),
        relative in RELATIVE_INDICES,
        call.drop_masked,
    )
