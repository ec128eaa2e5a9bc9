"""Does the work of `index`: scores a chunk of rows into a scratch and selects from it, chunk after chunk.

    | top_k's spill, if a row can be long | a chunk's scores, each row padded to a cache line |

A wide call that would take several chunks goes to the fused kernels. Then the scratch holds a list for each row.
The stream's order alone keeps one chunk from overwriting the scores of the one before.
"""

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_indexer.jit import cache
from dsa_indexer.kernels.archs import DRIVER_SHARED_BYTES
from dsa_indexer.kernels.index.config import OWNER_LEVELS, IndexConfig, level_bytes
from dsa_indexer.kernels.score.config import ScoreConfig
from dsa_indexer.kernels.select.sizes import MAX_ITEMS_PER_THREAD
from dsa_indexer.kernels.top_k.config import TopKConfig
from dsa_indexer.ops.arguments import ArgumentValueError
from dsa_indexer.ops.calls import IndexCall, count_requests, scoring_of, selection_of, shape_of
from dsa_indexer.ops.results import AnyResult, require_aligned_workspace, rows_of
from dsa_indexer.ops.score.launch import (
    ScoreLauncher,
    addresses,
    describe_score,
    launch_score,
    pack,
    prepare_score,
    readable,
    reads_in_place,
    score_config_for,
)
from dsa_indexer.ops.score.reference import write_windows
from dsa_indexer.ops.top_k.launch import (
    SPILL_BYTES,
    TIE_FLIPS,
    bucket,
    describe_top_k,
    launch_top_k,
    pack_outputs,
    workspace_bytes,
)
from dsa_indexer.ops.top_k.reference import fill_reference
from dsa_indexer.ops.windows import is_staggered

SCRATCH_BYTES = 128 * 2**20
MAX_INDEX_COLS = (SCRATCH_BYTES - SPILL_BYTES) // 4

# torch's allocator keeps a block of every larger size that it is asked for, so a growing context must ask for few.
_ALLOCATION_BYTES = (2**20, 8 * 2**20, SPILL_BYTES + 4 * 2**20, SCRATCH_BYTES)
_LINE_SCORES = 32
_TILE_ROWS = 16  # the scorer multiplies a tile of keys by so many rows at once, if they have 32 heads


class IndexVariant(NamedTuple):
    """What the gate sets in place of the plan's choice."""

    scorer: ScoreConfig | None = None
    selector: TopKConfig | None = None
    fused: IndexConfig | None = None  # in place of both. The scratch then holds each row's list, and not its scores.


class IndexPlan(NamedTuple):
    rows: int
    request_rows: int
    cols: int
    chunk_rows: int
    pitch: int  # in scores
    spill_bytes: int
    allocation_bytes: int
    fused: IndexConfig | None


_PLANNED = IndexVariant()


def launch_index(
    call: IndexCall, result: AnyResult, workspace: Tensor | None = None, variant: IndexVariant = _PLANNED
) -> None:
    """Fill the buffers of `result`, for CPU tensors or on the current stream. A smaller workspace takes more chunks."""
    plan = plan_of(call, bytes_of(workspace), variant)
    rows, request_rows, chunk_rows = plan.rows, plan.request_rows, plan.chunk_rows
    if not rows:
        return
    if plan.fused:
        variant = IndexVariant(fused=plan.fused)
    scores, scratch = scratch_of(call, plan, workspace)
    if chunk_rows == rows:
        _run_chunk(call, result, scores, scratch, variant)
        return
    spill = scratch[: plan.spill_bytes // 4]
    for chunk in _cut(rows, request_rows, chunk_rows):
        part = _take(call, chunk, rows, request_rows)
        _run_chunk(part, rows_of(result, chunk), scores[: chunk.stop - chunk.start], spill, variant)


def bytes_of(workspace: Tensor | None) -> int:
    return SCRATCH_BYTES if workspace is None else workspace.nbytes


def scratch_of(call: IndexCall, plan: IndexPlan, workspace: Tensor | None) -> tuple[Tensor, Tensor]:
    """A chunk's scores, and the whole scratch as fp32, which starts with the spill."""
    if workspace is None:
        # Through a storage, since torch's deterministic mode would fill a new tensor.
        storage = torch.UntypedStorage(plan.allocation_bytes, device=call.queries.device)
        scratch = call.queries.new_empty(0, dtype=torch.float32).set_(storage)
    else:
        scratch = workspace.flatten()[: workspace.nbytes // 4 * 4].view(torch.float32)
    offset = scratch.storage_offset() + plan.spill_bytes // 4
    return scratch.as_strided((plan.chunk_rows, plan.cols), (plan.pitch, 1), offset), scratch


def min_length_of(call: IndexCall, result: AnyResult) -> int:
    """A window of at most k is listed without its scores, unless they decide what is written."""
    return 1 if result.values is not None or call.drop_masked else call.k + 1


def plan_of(call: IndexCall, available: int = SCRATCH_BYTES, variant: IndexVariant = _PLANNED) -> IndexPlan:
    """Within `available` bytes of scratch. Raises ValueError if they hold no row."""
    rows, cols = shape_of(scoring_of(call))
    requests, packed = count_requests(call, rows), call.key_table is None
    queries, config = call.queries, variant.fused if cols else None
    if rows * cols > MAX_INDEX_COLS and variant == _PLANNED and queries.is_cuda and fusing_pays(cols, queries.itemsize):
        config = fused_config_for(call)
    return _plan(rows, requests, cols, call.k, packed, queries.device, available, bool(variant.selector), config)


def describe_index(call: IndexCall) -> str:
    """How many chunks a CUDA call takes, which kernels run the first, and on which GPU."""
    plan, device = plan_of(call), call.queries.device
    if not plan.rows:
        return f"no kernel on {torch.cuda.get_device_name(device)}"
    chunks = list(_cut(plan.rows, plan.request_rows, plan.chunk_rows))
    if plan.fused:
        return f"{len(chunks)} x kernels {plan.fused.label} on {torch.cuda.get_device_name(device)}"
    first = _take(call, chunks[0], plan.rows, plan.request_rows)
    scores = torch.empty(1, device=device).expand(plan.chunk_rows, plan.cols)
    scoring = describe_score(scoring_of(first)).partition(" on ")[0]
    return f"{len(chunks)} x {scoring} and {describe_top_k(selection_of(first, scores))}"


def _run_chunk(call: IndexCall, result: AnyResult, scores: Tensor, spill: Tensor, variant: IndexVariant) -> None:
    min_length = min_length_of(call, result)
    if scores.is_cuda and variant.fused and scores.numel():
        launch_fused(call, result, scores, variant.fused, min_length)
    elif scores.is_cuda:
        launch_score(scoring_of(call), scores, config=variant.scorer, min_length=min_length)
        launch_top_k(selection_of(call, scores), result, variant.selector, workspace=spill)
    else:
        fill_reference(selection_of(call, write_windows(scoring_of(call), scores)), result)


@functools.lru_cache(maxsize=4096)
def _plan(
    rows: int, requests: int, cols: int, k: int, packed: bool, device: torch.device, available: int,
    any_selector: bool, config: IndexConfig | None = None,
) -> IndexPlan:  # fmt: skip
    pitch, request_rows = _round_up(max(cols, 1), _LINE_SCORES), rows // max(requests, 1)
    # Fewer rows never get smaller blocks, so a chunk needs no spill unless the whole call would.
    spill_bytes = workspace_bytes(rows, cols, torch.float32, k, device)
    if any_selector and device.type == "cuda":
        spill_bytes = SPILL_BYTES
    max_rows = min(MAX_INDEX_COLS // pitch, (available - spill_bytes) // (4 * pitch))
    if config:  # the lists take the place of the scores, and nothing spills
        cols = pitch = config.list_bytes(cols) // 4
        spill_bytes, max_rows = 0, min(available, SCRATCH_BYTES) // (4 * pitch)
    if rows <= max_rows:
        allocation_bytes = next(size for size in _ALLOCATION_BYTES if size >= spill_bytes + 4 * pitch * rows)
        return IndexPlan(rows, request_rows, cols, rows, pitch, spill_bytes, allocation_bytes, config)
    if max_rows < 1:
        raise ArgumentValueError(f"workspace must have at least {spill_bytes + 4 * pitch} bytes, got {available}")
    if request_rows > max_rows:
        chunk_rows = _even_share(request_rows, max_rows, _TILE_ROWS)
    else:  # paged requests share no tile of keys
        multiple = _TILE_ROWS // math.gcd(_TILE_ROWS, request_rows) if packed else 1
        chunk_rows = request_rows * _even_share(requests, max_rows // request_rows, multiple)
    return IndexPlan(rows, request_rows, cols, chunk_rows, pitch, spill_bytes, SCRATCH_BYTES, config)


def _even_share(total: int, limit: int, multiple: int) -> int:
    """The size of the fewest parts, as equal as can be, that stay within `limit` and, if it allows, are multiples."""
    multiple = multiple if multiple <= limit else 1
    parts = math.ceil(total / (limit - limit % multiple))
    return _round_up(math.ceil(total / parts), multiple)


def _cut(rows: int, request_rows: int, chunk_rows: int) -> Iterator[slice]:
    """Each chunk holds whole requests, or lies within one."""
    span = request_rows if chunk_rows < request_rows else rows
    for start in range(0, rows, span):
        for first in range(start, start + span, chunk_rows):
            yield slice(first, min(first + chunk_rows, start + span))


def _take(call: IndexCall, chunk: slice, rows: int, request_rows: int) -> IndexCall:
    """The call of one chunk, made of views: nothing is launched or copied."""
    request, done = divmod(chunk.start, request_rows)
    requests = slice(request, math.ceil(chunk.stop / request_rows))

    def own(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else tensor[chunk if tensor.shape[0] == rows else requests]

    def own_table(table: Tensor | None) -> Tensor | None:
        return own(table) if call.requests is None else table

    # Staggered ends count back from a request's last row. So a chunk within one is the first rows of all that remain.
    seq_lens, next_n = own(call.seq_lens), request_rows - done
    if seq_lens is not None and not is_staggered(seq_lens, call.next_n):
        seq_lens, next_n = seq_lens[:, done : done + chunk.stop - chunk.start], 1
    return call._replace(
        queries=call.queries[chunk],
        weights=own(call.weights),
        seq_lens=seq_lens,
        key_table=own_table(call.key_table),
        starts=own(call.starts),
        next_n=next_n,
        offsets=own(call.offsets),
        page_table=own_table(call.page_table),
        requests=own(call.requests),
    )


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


SPARSITY = 32
_STACK_DEPTH = 16  # a deeper stack is flushed less often
_LEAST_STAGES = 4
_MAX_ITEMS = 256  # the scratch holds the lists of few more row tiles
_SPARE_CANDIDATES = 3072  # beyond 2 k. The number that pass is then eight standard deviations short of the capacity.
# By the bytes of a key's item. In shorter rows so many scores pass that listing them costs more than storing all.
# 16-bit keys leave room for only shallow stacks.
_LEAST_COLS = {1: 48 * 1024, 2: 256 * 1024}


def fusing_pays(cols: int, item_bytes: int) -> bool:
    """Whether they beat a matrix of scores that must be cut into chunks."""
    return cols >= _LEAST_COLS[item_bytes]


@functools.cache
def fused_variant(scorer: ScoreConfig, k: int) -> IndexConfig | None:
    """The ring gives up stages for the sieve's stacks. None if even so every candidate would force a flush."""
    if scorer.mma != "wgmma":
        return None
    scorer = replace(scorer, max_items=min(scorer.max_items, _MAX_ITEMS))
    while _stack_depth(scorer) < _STACK_DEPTH and (stages := scorer.max_stages - scorer.warpgroups) >= _LEAST_STAGES:
        arena_bytes = scorer.warpgroups * scorer.query_tile_bytes + stages * scorer.key_tile_bytes
        scorer = replace(scorer, max_stages=stages, arena_bytes=min(scorer.arena_bytes, arena_bytes))
    if _stack_depth(scorer) <= scorer.lane_keys:
        return None
    max_k = bucket(k)
    capacity = 2 * max_k + _SPARE_CANDIDATES
    threads = next(count for count in (128, 256, 512) if capacity <= MAX_ITEMS_PER_THREAD * count)
    return IndexConfig(scorer, max_k, SPARSITY, _stack_depth(scorer), capacity, threads, min(capacity, 16 * threads))


def fused_variants(scorers: Iterable[ScoreConfig], k: int) -> list[IndexConfig]:
    """Those that go with any of these scorers."""
    return list(dict.fromkeys(filter(None, (fused_variant(scorer, k) for scorer in scorers))))


def shrunken_fused(config: IndexConfig) -> IndexConfig:
    """The same kernels with buffers so small that every candidate is flushed at once, and most rows are rescored."""
    depth, capacity = config.scorer.lane_keys, config.max_k + 256
    return replace(config, stack_depth=depth, capacity=capacity, shared_capacity=config.threads, risk=0.5)


@functools.cache
def sample_rank(k: int, sparsity: int, risk: float) -> int:
    """The sample holds a Poisson number of winners, or a steadier one. But for `risk`, it holds fewer than this."""
    expected, rank, tail = k / sparsity, 0, 1.0
    while tail > risk:
        tail -= math.exp(rank * math.log(expected) - expected - math.lgamma(rank + 1))
        rank += 1
    return rank


def _stack_depth(scorer: ScoreConfig) -> int:
    room = scorer.limits.shared_per_sm - DRIVER_SHARED_BYTES - scorer.shared_bytes
    return min(_STACK_DEPTH, room // (scorer.lane_rows * level_bytes(scorer)) - OWNER_LEVELS)


def fused_config_for(call: IndexCall) -> IndexConfig | None:
    """That which goes with the scorer of a CUDA call, if there is one."""
    return fused_variant(score_config_for(scoring_of(call)), call.k)


def launch_fused(call: IndexCall, result: AnyResult, lists: Tensor, config: IndexConfig, min_length: int) -> None:
    """`lists` is fp32, with `config.list_bytes` for each row. A window under `min_length` is listed, and not scored."""
    if call.page_table is not None and call.page_table.stride()[1] != 1:
        call = call._replace(page_table=call.page_table.contiguous())
    scoring = readable(scoring_of(call))
    _, scored = pack(scoring, config.scorer, None, min_length)
    written, options = pack_outputs(selection_of(call, lists), result, len(lists))
    rank = sample_rank(call.k, config.sparsity, config.risk)
    cache.load(config)(
        lists,
        call.k, TIE_FLIPS[call.ties], call.deterministic, rank,
        *addresses(scoring), *scored, *written, *options,
    )  # fmt: skip


class Launcher(NamedTuple):
    """It serves any tensors with the same shapes, strides, dtypes and device."""

    plan: IndexPlan
    scorer: ScoreLauncher

    def run(self, call: IndexCall, result: AnyResult, workspace: Tensor | None) -> None:
        if workspace is not None:
            require_aligned_workspace(workspace)
        scores, spill = scratch_of(call, self.plan, workspace)
        self.scorer.run(scoring_of(call), scores)
        launch_top_k(selection_of(call, scores), result, workspace=spill)


def prepare(call: IndexCall, result: AnyResult, workspace: Tensor | None) -> Launcher | None:
    """For a valid call. None unless it is one chunk on a GPU, of queries that are read in place."""
    if not (call.queries.is_cuda and reads_in_place(call.queries)):
        return None
    plan = plan_of(call, bytes_of(workspace))
    if plan.fused or plan.chunk_rows != plan.rows or not (plan.rows and plan.cols):
        return None
    return Launcher(plan, prepare_score(scoring_of(call), False, min_length=min_length_of(call, result)))
