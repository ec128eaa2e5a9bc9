"""From a CUDA call of `top_k` to a kernel variant, its grid and its launch."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_indexer.jit import cache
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
    pipeline_bytes,
)
from dsa_indexer.ops.arguments import ArgumentValueError, require_int
from dsa_indexer.ops.calls import TopKCall
from dsa_indexer.ops.device import Target, stream_target, target_of
from dsa_indexer.ops.dispatch import Buffers
from dsa_indexer.ops.results import workspace_address

MAX_K = 4096
MAX_ROWS = 2**31 - 1
SPILL_BYTES = 32 * 2**20  # all the spill buffers of one launch

_THREADS_PER_SM = 1024  # leaves each thread 64 registers
_MERGE_COST = 22_000  # a block streams so many scores in the time that a cluster takes to merge its lists
_UNEVEN_ROW_BYTES = 2**20  # from here on, waiting for the SMs that got one more row costs more than merging halves
_OUTLIER_COLS = 2**19  # from here on, one full row among short ones would take several times as long without help
_CLUSTERED_SHARE = 0.8  # of the SMs that clusters can use, since each must lie within one GPC of some 16
_DTYPE_NAMES = {getattr(torch, name): name for name in ITEM_BYTES}


Chunk = tuple[int, int, int, int]  # the rows and columns of a call, and then a launch's first row and its end


class TopKGrid(NamedTuple):
    clusters: int  # or single blocks. With fewer than there are rows, a cluster takes up to one for each block.
    cluster_size: int
    scratch_bytes: int


@dataclass
class TopKPlan:
    """The variant and the grid with which a shape runs on a device."""

    config: TopKConfig
    grid: TopKGrid
    one_wave: bool  # whether the GPU holds all blocks at once
    device: int
    whole: Chunk

    @functools.cached_property
    def binary(self) -> cache.Kernel:
        """It is loaded, or compiled, only once it is wanted."""
        return cache.load(self.config)

    def launch(
        self, call: TopKCall, outputs: Buffers, scratch: int, signals: bool = False, chunk: Chunk | None = None
    ) -> None:
        """Launch on a `readable_top_k` call and all four outputs, with `grid.scratch_bytes` at `scratch`.

        Only `index` `signals`, to a kernel of its own, and has just a `chunk` of its rows in `call.scores`.
        """
        clusters, cluster_size, _ = self.grid
        grid = (clusters, cluster_size, self.one_wave)
        self.binary(*call, *outputs, self.device, scratch, *grid, signals, *(chunk or self.whole))

    def check(self, call: TopKCall, outputs: Buffers, rows: int, cols: int) -> None:
        """Raise where `launch` would for a chunk of a call of this shape, but launch nothing."""
        self.binary(*call, *outputs, self.device, 0, 0, 1, False, False, rows, cols, 0, 1)


def launch_top_k(
    call: TopKCall,
    result: Buffers,
    config: TopKConfig | None = None,
    sms: int | None = None,
    workspace: Tensor | None = None,
) -> None:
    """Fill a `TopKResult` or `TopKOutputs` on the current stream. The gate picks the config, and plans for fewer SMs.

    The binary raises for a call outside the contract, though without saying why.
    """
    scores = call.scores
    rows, cols = scores.shape
    scratch = 0 if workspace is None else workspace_address(workspace, scores.device)
    if not rows:
        return
    call = readable_top_k(call)
    plan = top_k_planner(rows, cols, scores.dtype, call.k, scores.get_device(), config, sms)()
    scratch_bytes = plan.grid.scratch_bytes
    if workspace is not None and workspace.nbytes < scratch_bytes:
        raise ArgumentValueError(f"workspace must have {scratch_bytes} bytes, got {workspace.nbytes}")
    if workspace is None and scratch_bytes:
        # Anew for every call, so that streams share nothing. Once it is dropped, torch hands it out again on this
        # stream only, so behind the kernel. A tensor would cost more, and be filled in torch's deterministic mode.
        storage = torch.UntypedStorage(scratch_bytes, device=scores.device)
        scratch = storage.data_ptr()
    plan.launch(call, result if len(result) == 4 else (*result, None), scratch)


def readable_top_k(call: TopKCall) -> TopKCall:
    """Return `call` with a copy of its scores or its page table, if their rows are not contiguous."""
    if call.scores.stride()[1] != 1:
        call = call._replace(scores=call.scores.contiguous())
    if call.page_table is not None and call.page_table.stride()[1] != 1:
        call = call._replace(page_table=call.page_table.contiguous())
    return call


@functools.lru_cache(maxsize=4096)
def top_k_planner(
    rows: int,
    cols: int,
    dtype: torch.dtype,
    k: int,
    device: int,
    config: TopKConfig | None,
    sms: int | None,
    spill_bytes: int = SPILL_BYTES,
) -> Callable[[], TopKPlan]:
    """Return a function that gives a shape's plan for the current stream.

    Plain blocks run in any context, so only a plan with clusters asks which part of the GPU the stream can use.
    """
    plans: dict[Target, TopKPlan] = {}

    def plan_for(target: Target) -> TopKPlan:
        if target not in plans:
            usable = target._replace(sms=sms) if sms else target
            chosen = config or choose_top_k(rows, cols, _DTYPE_NAMES[dtype], k, usable)
            grid = top_k_grid(chosen, rows, cols, usable, spill_bytes)
            one_wave = grid.clusters * grid.cluster_size <= wave_of(chosen, usable)
            plans[target] = TopKPlan(chosen, grid, one_wave, device, (rows, cols, 0, rows))
        return plans[target]

    whole_gpu = plan_for(target_of(device))
    if not whole_gpu.config.clustered:
        return lambda: whole_gpu
    threads = whole_gpu.config.threads
    shared_bytes = whole_gpu.config.shared_bytes
    return lambda: plan_for(stream_target(device, threads, shared_bytes))


def workspace_bytes(rows: int, cols: int, dtype: torch.dtype, k: int, device: torch.device) -> int:
    """Return the scratch that a shape needs on any stream: `SPILL_BYTES`, or 0 if no row can be long."""
    if device.type != "cuda" or not rows:
        return 0
    target = target_of(device)
    return top_k_grid(choose_top_k(rows, cols, _DTYPE_NAMES[dtype], k, target), rows, cols, target).scratch_bytes


def describe_top_k(call: TopKCall) -> str:
    """Say which kernel runs `call` on the current stream, and on which GPU."""
    rows, cols = call.scores.shape
    device = call.scores.get_device()
    plan = top_k_planner(max(rows, 1), cols, call.scores.dtype, call.k, device, None, None)()
    return f"kernel {plan.config.label} on {torch.cuda.get_device_name(device)}"


def bucket(k: int) -> int:
    """Return the `max_k` of the binaries that serve k."""
    require_int("k", k, MAX_K)
    return max(512, 1 << (k - 1).bit_length())


@functools.cache
def top_k_variants(dtype: str, k: int, arch: str, like: str | None = None) -> tuple[TopKConfig, ...]:
    """Return every config that a dtype and k can get: plain blocks from small to large, then any cluster.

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
    """Shrink a config's buffers, so that small rows reach the spill, the refinement and the overflow."""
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
    """Choose clusters for long rows that would load the SMs unevenly, and else the smallest block that suits."""
    configs = top_k_variants(dtype, k, target.arch)
    cluster_size = _cluster_size(rows, cols, target)
    few_rows = 2 * rows <= target.sms and cols - cols / cluster_size > _MERGE_COST
    uneven = target.sms < rows <= 1.5 * target.sms and cols * ITEM_BYTES[dtype] >= _UNEVEN_ROW_BYTES
    may_hold_outliers = rows <= 2 * target.sms and cols >= _OUTLIER_COLS
    if cluster_size > 1 and (few_rows or uneven or may_hold_outliers):
        return configs[-1]
    blocks = [config for config in configs if not config.clustered]
    suited = (config for config in blocks if _holds(config, cols, k) and _fills(config, rows, cols, target))
    return next(suited, blocks[-1])


def top_k_grid(config: TopKConfig, rows: int, cols: int, target: Target, spill_bytes: int = SPILL_BYTES) -> TopKGrid:
    """Lay out the grid and the scratch with which `config` runs a shape. Every block owns a spill buffer."""
    cluster_size = _cluster_size(rows, cols, target) if config.clustered else 1
    if config.clustered and cluster_size < 2:
        raise ValueError(f"{config.label} needs clusters, and none fits the current stream's part of the GPU")
    blocks = (spill_bytes - config.counter_bytes) // (config.spill_capacity * CANDIDATE_BYTES)
    wave = wave_of(config, target)
    if blocks > wave and not config.clustered:
        blocks = _round_down(blocks, wave)
    may_stream = cols + MAX_SKEW * config.clustered > config.resident_capacity
    clusters = rows
    if config.clustered and _has_a_row_for_each_block(rows, cols, target):
        # As many clusters as fit at once, or a few of them would be left with all the long rows.
        clusters = max(-(-rows // cluster_size), int(_CLUSTERED_SHARE * wave) // cluster_size)
    return TopKGrid(min(clusters, rows, blocks // cluster_size), cluster_size, spill_bytes if may_stream else 0)


def wave_of(config: TopKConfig, target: Target) -> int:
    """Return how many blocks the GPU holds at once."""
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
    if cols <= ITEMS_PER_BATCH * config.threads and config.threads >= 256:
        return True  # more threads would be idle, and fewer slow on the histogram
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
    """Whether the rows fill the GPU, so that a cluster takes several and shares just those that are worth it."""
    halves_pay = target.sms < rows <= 1.5 * target.sms and cols < _OUTLIER_COLS
    return 2 * rows > target.sms and not halves_pay


@functools.cache
def _size(dtype: str, max_k: int, arch: str, threads: int, clustered: bool) -> TopKConfig:
    """Share the SM's memory among as many blocks as can each hold a batch of candidates for every thread."""
    shared_per_sm = ARCHS[arch].shared_per_sm
    batch = ITEMS_PER_BATCH * threads
    largest_pool = MAX_ITEMS_PER_THREAD * threads
    stages = 2 if threads == 512 and shared_per_sm > 200 * 1024 else 1  # fewer blocks need more in flight each
    winner_bytes = 4 * max_k
    overlay_bytes = max(pipeline_bytes(threads, stages), winner_bytes)  # they share the arena's end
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
