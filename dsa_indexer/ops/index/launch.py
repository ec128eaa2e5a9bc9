"""From a call of `index` to its chunks and their launches. Each of a chunk's rows has an equal part of the scratch:

    | top_k's spill, and later the bitmaps of pruning | row 0 | row 1 | ... |

`score` stores a row's window there, and `top_k` selects from it. In a wide call the parts are narrower than the call.
Those two then pass over the windows that do not fit, and the fused kernels take them, with the part as a list. So the
device decides for each row, by its live length. The stream's order keeps a chunk from overwriting the one before.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_indexer.jit import cache
from dsa_indexer.kernels.archs import LINE_SCORES
from dsa_indexer.kernels.index.config import BAND_ROWS, BITMAP_ALIGNMENT, LEAST_KEYS_PER_WINNER, IndexConfig
from dsa_indexer.kernels.score.config import ScoreConfig
from dsa_indexer.kernels.top_k.config import TopKConfig
from dsa_indexer.ops.arguments import ArgumentValueError
from dsa_indexer.ops.calls import IndexCall, scoring_of, selection_of, shape_of
from dsa_indexer.ops.device import usable_sms
from dsa_indexer.ops.index.chunks import (
    MAX_INDEX_COLS,
    SCRATCH_BYTES,
    allocation_for,
    list_chunks,
    require_a_row,
    round_up,
    rows_per_chunk,
)
from dsa_indexer.ops.index.reference import fill_rows
from dsa_indexer.ops.index.variants import fused_variant, sample_rank
from dsa_indexer.ops.operator import AnyCall
from dsa_indexer.ops.results import AnyResult, TopKOutputs, workspace_address
from dsa_indexer.ops.score.launch import KEY_ALIGNMENT, Model, model_of, readable_scoring, score_config
from dsa_indexer.ops.score.widening import widened_bytes, with_widened_keys
from dsa_indexer.ops.top_k.launch import SPILL_BYTES, TopKPlan, top_k_planner, workspace_bytes

# Beside the fused kernels, `top_k` makes do with the spill of one wave of blocks if that spares chunks of many rows.
_MANY_ROWS = 512
_ONE_WAVE_SPILL_BYTES = 9 * 2**20

# Both are by the bytes of a key's item, since 16-bit keys leave room for only shallow stacks.
_LEAST_FUSED_COLS = {1: 48 * 1024, 2: 256 * 1024}  # in shorter rows so many scores pass that storing all is quicker
_LEAST_STORED = {1: 12 * 1024, 2: 16 * 1024}  # windows of up to so many columns are stored however wide the call is
_MOST_PLAIN_CHUNKS = 16  # a pack that would take more is mostly made of columns that no row sees

_LEAST_BESIDE_KEYS = SPILL_BYTES + 16 * 2**20  # of the scratch, if it is to hold widened keys too

_LEAST_PRUNED_PAIRS = 2**27  # of a row and a key. A smaller call would notice the launches where nothing is pruned.
_LEAST_PRUNED_ROWS = 128  # of a chunk. Finding the keys' norms takes as long as scoring a few rows.
_LONGEST_PRUNED = 2**21  # the bitmaps grow with it, and leave room for fewer rows


class IndexVariant(NamedTuple):
    """What the gate sets in place of the plan's choice."""

    scorer: ScoreConfig | None = None
    selector: TopKConfig | None = None
    fused: IndexConfig | None = None  # it takes every window that is longer than both k and `longest`
    longest: int = 0
    forced_screen: int = 0  # above 0, `fused` prunes whatever it can: see `Pruning.forced`


@dataclass
class IndexPlan:
    """How a shape is cut into chunks, and how they use the scratch."""

    rows: int
    request_rows: int  # that share their keys
    cols: int
    k: int
    chunk_rows: int
    pitch: int  # of a row's scores or list, in words
    longest: int  # the longest window that is stored
    spill_bytes: int
    allocation_bytes: int
    scorer: Callable[[], ScoreConfig]  # not called for CPU tensors
    selector: TopKConfig | None  # None leaves the choice to `top_k`
    fused: IndexConfig | None
    span: int  # the most columns that are pruned at once, or 0
    forced_screen: int

    @functools.cached_property
    def chunks(self) -> list[tuple[int, int]]:
        return list_chunks(self.rows, self.request_rows, self.chunk_rows)

    @functools.cached_property
    def binaries(self) -> tuple[cache.Kernel, cache.Kernel | None, int]:
        """Load the scorer and any fused kernels, once they are wanted, and give the rank that those need."""
        fused = self.fused
        if fused is None:
            return cache.load(self.scorer()), None, 0
        return cache.load(self.scorer()), cache.load(fused), sample_rank(self.k, fused.sparsity, fused.risk)

    def selection(self, device: int) -> TopKPlan:
        """Plan a chunk's `top_k` for the current stream."""
        spill_bytes = min(self.spill_bytes or SPILL_BYTES, SPILL_BYTES)
        shape = (self.chunk_rows, self.longest)
        planned = top_k_planner(*shape, torch.float32, self.k, device, self.selector, None, spill_bytes)()
        assert planned.grid.scratch_bytes <= self.spill_bytes, "the spill would overwrite the scores"
        return planned


_PLANNED = IndexVariant()


def launch_index(
    call: IndexCall,
    result: AnyResult,
    workspace: Tensor | None = None,
    variant: IndexVariant = _PLANNED,
    skipped: Tensor | None = None,
) -> None:
    """Fill the buffers of `result`, for CPU tensors or on the current stream. A smaller workspace takes more chunks.

    The binaries check the whole call before any of them launches. For each row that they prune, the int32 tensor
    `skipped` gets a number of its keys that were certainly not scored.
    """
    call = readable_index(call)
    queries = call.queries
    device = queries.device
    if workspace is not None:
        workspace_address(workspace, device)
    if variant == _PLANNED:
        call, workspace = widen_into_scratch(call, workspace)
    plan = plan_of(call, SCRATCH_BYTES if workspace is None else workspace.nbytes, variant)
    if not plan.rows:
        return
    # A storage, since torch's deterministic mode would fill a new tensor.
    scratch = torch.UntypedStorage(plan.allocation_bytes, device=device) if workspace is None else workspace
    scores = _scores_in(scratch, queries, plan)
    if queries.is_cuda:
        outputs = result if len(result) == 4 else TopKOutputs(*result)
        _launch_chunks(call, outputs, scratch.data_ptr(), scores, plan, skipped)
        return
    for first, end in plan.chunks:
        fill_rows(call, result, slice(first, end), scores)


def readable_index(call: AnyCall) -> AnyCall:
    """Return a call with a copy of its queries or its page table, if the kernels cannot read them in place."""
    call = readable_scoring(call)
    if call.page_table is not None and call.page_table.stride()[1] != 1:
        call = call._replace(page_table=call.page_table.contiguous())
    return call


def widen_into_scratch(call: AnyCall, workspace: Tensor | None) -> tuple[AnyCall, Tensor | None]:
    """Widen MXFP4 keys into the end of the scratch if that pays and they fit. Return the call, and the scratch left."""
    size = widened_bytes(call)
    if not size:
        return call, workspace
    available = SCRATCH_BYTES if workspace is None else min(workspace.nbytes, SCRATCH_BYTES)
    left = (available - size) // KEY_ALIGNMENT * KEY_ALIGNMENT
    if left < _LEAST_BESIDE_KEYS:
        return call, workspace
    scratch = new_scratch(call.queries, SCRATCH_BYTES) if workspace is None else workspace.flatten()
    return with_widened_keys(call, scratch[left : left + size]), scratch[:left]


def new_scratch(like: Tensor, size: int) -> Tensor:
    """Allocate bytes by way of a storage, since torch's deterministic mode would fill a new tensor."""
    return like.new_empty(0, dtype=torch.uint8).set_(torch.UntypedStorage(size, device=like.device))


def _launch_chunks(
    call: IndexCall, outputs: AnyResult, scratch: int, scores: Tensor, plan: IndexPlan, skipped: Tensor | None
) -> None:
    """Take one chunk after the other: its stored windows through `score` and `top_k`, and then any others fused."""
    rows = plan.rows
    cols = plan.cols
    device = call.queries.get_device()
    sms = usable_sms(device)
    scoring = scoring_of(call)
    selection = selection_of(call, scores)
    scorer, fused, rank = plan.binaries
    selector = plan.selection(device)
    selector.check(selection, outputs, rows, cols)

    # A window of at most k is listed without its scores, unless they decide what is written.
    min_length = 1 if outputs.values is not None or call.drop_masked else call.k + 1
    origin_mask = -LINE_SCORES if plan.longest < cols else 0
    for first, end in plan.chunks:
        has_more = end < rows
        scorer(*scoring, scores, False, origin_mask, True, None, 0, device, *sms, min_length, first, end)
        selector.launch(selection, outputs, scratch, has_more or fused is not None, (rows, cols, first, end))
        if fused is not None:
            lists = (max(plan.longest, call.k) + 1, first, end, scratch + plan.spill_bytes, 4 * plan.pitch, rank)
            fused(*call, *outputs, device, *sms, *lists, has_more, scratch, plan.span, plan.forced_screen, skipped)


def _scores_in(scratch: Tensor | torch.UntypedStorage, like: Tensor, plan: IndexPlan) -> Tensor:
    """Return the part of the scratch that holds a chunk's scores."""
    rows = plan.chunk_rows
    if plan.fused and not like.is_cuda:  # the reference knows only whole rows
        return like.new_empty(rows, plan.cols, dtype=torch.float32)
    if type(scratch) is torch.UntypedStorage:
        empty = like.new_empty(0, dtype=torch.float32)
        return empty.set_(scratch, plan.spill_bytes // 4, (rows, plan.longest), (plan.pitch, 1))
    assert isinstance(scratch, Tensor)
    scores = scratch.flatten()[plan.spill_bytes : plan.spill_bytes + 4 * rows * plan.pitch]
    return scores.view(torch.float32).view(rows, plan.pitch)[:, : plan.longest]


def plan_of(call: IndexCall, available: int = SCRATCH_BYTES, variant: IndexVariant = _PLANNED) -> IndexPlan:
    """Plan a call within `available` bytes of scratch. Raise a `Refusal` if they hold no row."""
    may_be_ragged = call.starts is not None or call.key_table is not None
    return _plan(*shape_of(call), call.k, model_of(call), may_be_ragged, call.queries.device, available, variant)


def describe_index(call: IndexCall) -> str:
    """Say how many chunks a CUDA call takes, which kernels run them, and on which GPU."""
    plan = plan_of(call)
    device = call.queries.get_device()
    name = torch.cuda.get_device_name(device)
    if not plan.rows:
        return f"no kernel on {name}"
    stored = f"{len(plan.chunks)} x kernel {plan.scorer().label} and kernel {plan.selection(device).config.label}"
    if plan.fused is None:
        return f"{stored} on {name}"
    pruning = ", which may prune" if plan.span else ""
    return f"{stored}, then for windows over {plan.longest} kernels {plan.fused.label}{pruning}, on {name}"


def fused_config_for(call: IndexCall) -> IndexConfig | None:
    """Return the fused config that goes with the scorer of a CUDA call, if there is one."""
    return fused_variant(score_config(*model_of(call), call.queries.device), call.k)


@functools.lru_cache(maxsize=4096)
def _plan(
    rows: int,
    cols: int,
    k: int,
    model: Model,
    may_be_ragged: bool,
    device: torch.device,
    available: int,
    variant: IndexVariant,
) -> IndexPlan:
    if cols > MAX_INDEX_COLS:
        raise ArgumentValueError(f"a row may have at most {MAX_INDEX_COLS} columns, got {cols}")
    dtype, _, _, page_size, request_rows = model
    on_gpu = device.type == "cuda"
    room = min(available, SCRATCH_BYTES)

    def scorer() -> ScoreConfig:
        return variant.scorer or score_config(*model, device)

    fused = variant.fused if cols else None
    if on_gpu and variant == _PLANNED and _fusing_pays(rows, cols, dtype.itemsize, may_be_ragged):
        fused = fused_variant(scorer(), k)

    longest = cols
    pitch = round_up(max(cols, 1), LINE_SCORES)
    if fused:  # a stored window may begin anywhere in its part's first line
        longest = min(max(variant.longest, k) if variant.fused else _LEAST_STORED[dtype.itemsize], cols)
        pitch = round_up(max(longest + LINE_SCORES, fused.list_bytes // 4), LINE_SCORES)

    # Fewer rows never get smaller blocks, so a chunk needs no spill unless the whole call would.
    needs_spill = fused or variant.selector or workspace_bytes(rows, cols, torch.float32, k, device)
    spill_bytes = SPILL_BYTES if on_gpu and needs_spill else 0
    max_rows = (room - spill_bytes) // (4 * pitch)
    if fused and variant == _PLANNED and rows > max_rows >= _MANY_ROWS:
        spill_bytes = _ONE_WAVE_SPILL_BYTES
        max_rows = (room - spill_bytes) // (4 * pitch)
    if rows:
        require_a_row(available, spill_bytes, 4 * pitch)

    span = 0
    if fused and fused.pruning and rows:
        wanted = min(round_up(cols, BITMAP_ALIGNMENT), _LONGEST_PRUNED)
        fitting = min(max_rows, _rows_beside_bitmaps(fused, wanted, request_rows, 4 * pitch, room))
        # Whole documents have about a row for each key. Most are short, and their many chunks would pay for nothing.
        is_pack = may_be_ragged and page_size is None and 2 * rows > cols
        pays = variant == _PLANNED and not is_pack and _pruning_may_pay(rows, cols, k, request_rows, fitting)
        if pays or (variant.forced_screen and fitting > 0):
            span = wanted
            max_rows = fitting

    chunk_rows = rows_per_chunk(rows, request_rows, max_rows)
    if fused and span:
        needed = fused.pruning_bytes(span, chunk_rows, min(request_rows, chunk_rows))
        spill_bytes = max(spill_bytes, round_up(needed, 4 * LINE_SCORES))
    if fused and not variant.fused:  # the rows share out all the room, so that as many windows fit as can
        pitch = (room - spill_bytes) // (4 * chunk_rows) // LINE_SCORES * LINE_SCORES
        longest = min(pitch - LINE_SCORES, cols)
        fused = fused if longest < cols else None
    allocation_bytes = allocation_for(spill_bytes + 4 * pitch * chunk_rows)
    return IndexPlan(
        rows, request_rows, cols, k, chunk_rows, pitch, longest, spill_bytes, allocation_bytes,
        scorer, variant.selector, fused, span, variant.forced_screen,
    )  # fmt: skip


def _fusing_pays(rows: int, cols: int, item_bytes: int, may_be_ragged: bool) -> bool:
    """Say whether narrow parts and the fused kernels beat storing whole rows, whatever the live lengths are."""
    chunks = rows * cols / MAX_INDEX_COLS
    is_wide_pack = may_be_ragged and chunks > _MOST_PLAIN_CHUNKS and cols > 2 * _LEAST_STORED[item_bytes]
    return is_wide_pack or (chunks > 1 and cols >= _LEAST_FUSED_COLS[item_bytes])


def _pruning_may_pay(rows: int, cols: int, k: int, request_rows: int, max_rows: int) -> bool:
    """Say whether to launch the kernels that prune. They then decide by the live lengths and the data."""
    is_long = cols >= LEAST_KEYS_PER_WINNER * k and rows * cols >= _LEAST_PRUNED_PAIRS
    return is_long and request_rows >= 2 * BAND_ROWS and min(rows, max_rows) >= _LEAST_PRUNED_ROWS


def _rows_beside_bitmaps(fused: IndexConfig, span: int, request_rows: int, part_bytes: int, room: int) -> int:
    """Count the rows whose parts and bitmaps fit the scratch. A chunk within a request may have one more bitmap."""
    fixed_bytes = fused.pruning_bytes(span, 1, 1) + 4 * LINE_SCORES
    request_bytes = math.ceil(request_rows / fused.survivor_rows) * fused.bitmap_bytes(span)
    return (room - fixed_bytes) // (part_bytes + math.ceil(request_bytes / request_rows))
