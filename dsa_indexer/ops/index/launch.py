"""From a call of `index` to its chunks and their launches: score some rows into a scratch, and select from it.

    | top_k's spill, if a row can be long | a chunk's scores, each row padded to a cache line |

A wide call that would take several chunks goes to the fused kernels. Then the scratch holds a list for each row.
The stream's order alone keeps one chunk from overwriting the scores of the one before.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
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
from dsa_indexer.ops.device import usable_sms
from dsa_indexer.ops.results import AnyResult, TopKOutputs, rows_of, workspace_address
from dsa_indexer.ops.score.launch import launch_scoring_of_index, model_of, readable_scoring, score_config
from dsa_indexer.ops.score.reference import write_windows
from dsa_indexer.ops.top_k.launch import SPILL_BYTES, bucket, describe_top_k, top_k_planner, workspace_bytes
from dsa_indexer.ops.top_k.reference import fill_reference
from dsa_indexer.ops.windows import is_staggered

SCRATCH_BYTES = 128 * 2**20
MAX_INDEX_COLS = (SCRATCH_BYTES - SPILL_BYTES) // 4

# torch's allocator keeps a block of every larger size that it is asked for, so a growing context must ask for few.
_ALLOCATION_BYTES = (2**20, 8 * 2**20, SPILL_BYTES + 4 * 2**20, SCRATCH_BYTES)
_LINE_SCORES = 32
_TILE_ROWS = 16  # the scorer multiplies a tile of keys by so many rows at once, if they have 32 heads

# The fused kernels' sizes.
SPARSITY = 32
_STACK_DEPTH = 16  # a deeper stack is flushed less often
_LEAST_STAGES = 4
_MAX_ITEMS = 256  # the scratch holds the lists of few more row tiles
_SPARE_CANDIDATES = 3072  # beyond 2 k. The number that pass is then eight standard deviations short of the capacity.
# By the bytes of a key's item. In shorter rows so many scores pass that listing them costs more than storing all.
# 16-bit keys leave room for only shallow stacks.
_LEAST_COLS = {1: 48 * 1024, 2: 256 * 1024}


class IndexVariant(NamedTuple):
    """What the gate sets in place of the plan's choice."""

    scorer: ScoreConfig | None = None
    selector: TopKConfig | None = None
    fused: IndexConfig | None = None  # in place of both. The scratch then holds each row's list, and not its scores.


@dataclass
class IndexPlan:
    """How a shape is cut into chunks, and how they use the scratch."""

    rows: int
    request_rows: int
    cols: int
    chunk_rows: int
    pitch: int  # of a row's scores or list, in words
    spill_bytes: int
    allocation_bytes: int
    fused: IndexConfig | None
    scorer: Callable[[], ScoreConfig]  # not called for CPU tensors

    @functools.cached_property
    def binary(self) -> cache.Kernel:
        """The fused kernels, or else the scorer. It is loaded, or compiled, only once it is wanted."""
        return cache.load(self.fused or self.scorer())


_PLANNED = IndexVariant()


def launch_index(
    call: IndexCall,
    result: AnyResult,
    workspace: Tensor | None = None,
    variant: IndexVariant = _PLANNED,
    before_cutting: Callable[[], None] | None = None,
) -> None:
    """Fill the buffers of `result`, for CPU tensors or on the current stream. A smaller workspace takes more chunks.

    The binaries check a call of one chunk before either launches. They cannot check a longer one whole, so a caller
    who has not validated it does so in `before_cutting`.
    """
    call = readable_scoring(call)
    if call.page_table is not None and call.page_table.stride()[1] != 1:
        call = call._replace(page_table=call.page_table.contiguous())
    device = call.queries.device
    if workspace is not None:
        workspace_address(workspace, device)
    plan = plan_of(call, SCRATCH_BYTES if workspace is None else workspace.nbytes, variant)
    if not plan.rows:
        return
    # A storage, since torch's deterministic mode would fill a new tensor.
    scratch = torch.UntypedStorage(plan.allocation_bytes, device=device) if workspace is None else workspace
    if plan.chunk_rows == plan.rows:
        _run_chunk(call, result if len(result) == 4 else TopKOutputs(*result), scratch, plan, variant, is_chunk=False)
        return
    if before_cutting:
        before_cutting()
    for chunk in _cut(plan.rows, plan.request_rows, plan.chunk_rows):
        part = _take(call, chunk, plan.rows, plan.request_rows)
        _run_chunk(part, rows_of(result, chunk), scratch, plan, variant, is_chunk=True)


def _run_chunk(
    call: IndexCall,
    outputs: AnyResult,
    scratch: Tensor | torch.UntypedStorage,
    plan: IndexPlan,
    variant: IndexVariant,
    is_chunk: bool,
) -> None:
    """Score and select the rows of one chunk. `is_chunk` is False if they are all of the caller's."""
    queries = call.queries
    device = queries.get_device()
    # A window of at most k is listed without its scores, unless they decide what is written.
    min_length = 1 if outputs.values is not None or call.drop_masked else call.k + 1
    if plan.fused and queries.is_cuda:
        rank = sample_rank(call.k, plan.fused.sparsity, plan.fused.risk)
        sms = usable_sms(device)
        plan.binary(*call, *outputs, device, *sms, min_length, is_chunk, scratch.data_ptr(), 4 * plan.pitch, rank)
        return

    rows = queries.shape[0]
    scores = _scores_in(scratch, queries, rows, plan)
    selection = selection_of(call, scores)
    if not queries.is_cuda:
        write_windows(scoring_of(call), scores)
        fill_reference(selection, outputs)
        return
    selector = top_k_planner(rows, plan.cols, torch.float32, call.k, device, variant.selector, None)()
    assert selector.grid.scratch_bytes <= plan.spill_bytes, "the spill would overwrite the scores"
    if not is_chunk:
        selector.check(selection, outputs)
    launch_scoring_of_index(plan.binary, scoring_of(call), scores, device, min_length, is_chunk)
    selector.launch(selection, outputs, scratch.data_ptr(), is_chunk)


def _scores_in(scratch: Tensor | torch.UntypedStorage, like: Tensor, rows: int, plan: IndexPlan) -> Tensor:
    """Return the part of the scratch that holds a chunk's scores."""
    shape = (rows, plan.cols)
    if plan.fused:  # CPU tensors, which have no lists
        return like.new_empty(shape, dtype=torch.float32)
    if type(scratch) is torch.UntypedStorage:
        return like.new_empty(0, dtype=torch.float32).set_(scratch, plan.spill_bytes // 4, shape, (plan.pitch, 1))
    assert isinstance(scratch, Tensor)
    scores = scratch.flatten()[plan.spill_bytes : plan.spill_bytes + 4 * rows * plan.pitch]
    return scores.view(torch.float32).view(rows, plan.pitch)[:, : plan.cols]


def plan_of(call: IndexCall, available: int = SCRATCH_BYTES, variant: IndexVariant = _PLANNED) -> IndexPlan:
    """Plan a call within `available` bytes of scratch. Raise a `Refusal` if they hold no row."""
    rows, cols = shape_of(call)
    return _plan(
        rows, count_requests(call, rows), cols, call.k, model_of(call), call.queries.device, available, variant
    )


def describe_index(call: IndexCall) -> str:
    """Say how many chunks a CUDA call takes, which kernels run the first, and on which GPU."""
    plan = plan_of(call)
    device = call.queries.device
    if not plan.rows:
        return f"no kernel on {torch.cuda.get_device_name(device)}"
    chunks = list(_cut(plan.rows, plan.request_rows, plan.chunk_rows))
    if plan.fused:
        return f"{len(chunks)} x kernels {plan.fused.label} on {torch.cuda.get_device_name(device)}"
    first = _take(call, chunks[0], plan.rows, plan.request_rows)
    scores = torch.empty(1, device=device).expand(plan.chunk_rows, plan.cols)
    return f"{len(chunks)} x kernel {plan.scorer().label} and {describe_top_k(selection_of(first, scores))}"


def fused_config_for(call: IndexCall) -> IndexConfig | None:
    """Return the fused config that goes with the scorer of a CUDA call, if there is one."""
    return fused_variant(score_config(*model_of(call), call.queries.device), call.k)


@functools.lru_cache(maxsize=4096)
def _plan(
    rows: int,
    requests: int,
    cols: int,
    k: int,
    model: tuple[torch.dtype, int, int, int | None, int],
    device: torch.device,
    available: int,
    variant: IndexVariant,
) -> IndexPlan:
    if cols > MAX_INDEX_COLS:
        raise ArgumentValueError(f"a row may have at most {MAX_INDEX_COLS} columns, got {cols}")
    dtype, _, _, page_size, _ = model
    on_gpu = device.type == "cuda"

    def scorer() -> ScoreConfig:
        return variant.scorer or score_config(*model, device)

    fused = variant.fused if cols else None
    if on_gpu and variant == _PLANNED and rows * cols > MAX_INDEX_COLS and fusing_pays(cols, dtype.itemsize):
        fused = fused_variant(scorer(), k)

    if fused:  # the lists take the place of the scores, and nothing spills
        pitch = fused.list_bytes(cols) // 4
        spill_bytes = 0
        max_rows = min(available, SCRATCH_BYTES) // (4 * pitch)
    else:
        pitch = _round_up(max(cols, 1), _LINE_SCORES)
        # Fewer rows never get smaller blocks, so a chunk needs no spill unless the whole call would.
        spill_bytes = (
            SPILL_BYTES if variant.selector and on_gpu else workspace_bytes(rows, cols, torch.float32, k, device)
        )
        max_rows = min(MAX_INDEX_COLS // pitch, (available - spill_bytes) // (4 * pitch))

    request_rows = rows // max(requests, 1)
    if rows <= max_rows:
        allocation_bytes = next(size for size in _ALLOCATION_BYTES if size >= spill_bytes + 4 * pitch * rows)
        return IndexPlan(rows, request_rows, cols, rows, pitch, spill_bytes, allocation_bytes, fused, scorer)
    if max_rows < 1:
        raise ArgumentValueError(f"workspace must have at least {spill_bytes + 4 * pitch} bytes, got {available}")
    if request_rows > max_rows:
        chunk_rows = _even_share(request_rows, max_rows, _TILE_ROWS)
    else:  # paged requests share no tile of keys
        multiple = _TILE_ROWS // math.gcd(_TILE_ROWS, request_rows) if page_size is None else 1
        chunk_rows = request_rows * _even_share(requests, max_rows // request_rows, multiple)
    return IndexPlan(rows, request_rows, cols, chunk_rows, pitch, spill_bytes, SCRATCH_BYTES, fused, scorer)


def _even_share(total: int, limit: int, multiple: int) -> int:
    """Return the size of the fewest equal parts that stay within `limit` and, if it allows, are multiples."""
    multiple = multiple if multiple <= limit else 1
    parts = math.ceil(total / (limit - limit % multiple))
    return _round_up(math.ceil(total / parts), multiple)


def _cut(rows: int, request_rows: int, chunk_rows: int) -> Iterator[slice]:
    """Cut the rows into chunks, each of which holds whole requests or lies within one."""
    span = request_rows if chunk_rows < request_rows else rows
    for start in range(0, rows, span):
        for first in range(start, start + span, chunk_rows):
            yield slice(first, min(first + chunk_rows, start + span))


def _take(call: IndexCall, chunk: slice, rows: int, request_rows: int) -> IndexCall:
    """Return the call of one chunk. It is made of views, so nothing is launched or copied."""
    request, done = divmod(chunk.start, request_rows)
    requests = slice(request, math.ceil(chunk.stop / request_rows))

    def own(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else tensor[chunk if tensor.shape[0] == rows else requests]

    def own_table(table: Tensor | None) -> Tensor | None:
        return own(table) if call.requests is None else table

    # Staggered ends count back from a request's last row. So a chunk within one is the first rows of all that remain.
    seq_lens = own(call.seq_lens)
    next_n = request_rows - done
    if seq_lens is not None and not is_staggered(seq_lens, call.next_n):
        seq_lens = seq_lens[:, done : done + chunk.stop - chunk.start]
        next_n = 1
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


def fusing_pays(cols: int, item_bytes: int) -> bool:
    """Whether the fused kernels beat a matrix of scores that must be cut into chunks."""
    return cols >= _LEAST_COLS[item_bytes]


@functools.cache
def fused_variant(scorer: ScoreConfig, k: int) -> IndexConfig | None:
    """Return the fused config that goes with a scorer, whose pipeline gives up stages for the filter's stacks.

    There is none if, even so, every candidate would force a flush.
    """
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
    """Return the fused configs that go with any of these scorers."""
    return list(dict.fromkeys(filter(None, (fused_variant(scorer, k) for scorer in scorers))))


def shrunken_fused(config: IndexConfig) -> IndexConfig:
    """Shrink a config's buffers, so that every candidate is flushed at once and most rows are rescored."""
    depth = config.scorer.lane_keys
    capacity = config.max_k + 256
    return replace(config, stack_depth=depth, capacity=capacity, shared_capacity=config.threads, risk=0.5)


@functools.cache
def sample_rank(k: int, sparsity: int, risk: float) -> int:
    """Return a rank that the sample's winners stay under, but for `risk`. Their number is Poisson, or steadier."""
    expected = k / sparsity
    rank = 0
    tail = 1.0
    while tail > risk:
        tail -= math.exp(rank * math.log(expected) - expected - math.lgamma(rank + 1))
        rank += 1
    return rank


def _stack_depth(scorer: ScoreConfig) -> int:
    room = scorer.limits.shared_per_sm - DRIVER_SHARED_BYTES - scorer.shared_bytes
    return min(_STACK_DEPTH, room // (scorer.lane_rows * level_bytes(scorer)) - OWNER_LEVELS)
