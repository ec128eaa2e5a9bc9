"""From a call with candidate blocks to its chunks and their launches. The scratch holds:

    | top_k's spill | row 0 | row 1 | ... | each row's counts |

A row has those of its `_Parts` that the call needs. kernels/index/candidate_blocks/ says which kernels run.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsa_indexer.jit import cache
from dsa_indexer.kernels.archs import LINE_SCORES
from dsa_indexer.kernels.index.candidate_blocks.config import RUN, ListingConfig, MaximaConfig, PlacingConfig
from dsa_indexer.kernels.score.config import ScoreConfig
from dsa_indexer.ops.arguments import ArgumentValueError
from dsa_indexer.ops.calls import BlocksCall, TopKCall, scoring_of, selection_of, shape_of, without_blocks
from dsa_indexer.ops.device import target_of, usable_sms
from dsa_indexer.ops.index.candidate_blocks.reference import fill_blocks_reference
from dsa_indexer.ops.index.chunks import (
    SCRATCH_BYTES,
    allocation_for,
    list_chunks,
    require_a_row,
    round_up,
    rows_per_chunk,
)
from dsa_indexer.ops.index.launch import new_scratch, readable_index, widen_into_scratch
from dsa_indexer.ops.results import BlocksOutputs, TopKResult, rows_of, workspace_address
from dsa_indexer.ops.score.launch import model_of, score_config
from dsa_indexer.ops.top_k.launch import SPILL_BYTES, top_k_planner

_COUNTS = 2  # of a row: see maxima.py
_LEAST_COLS_PER_RESCORED = 24  # in a narrower call, gathering the keys of k blocks takes longer than keeping all scores


class BlocksVariant(NamedTuple):
    """What the gate sets in place of the plan's choice."""

    scorer: ScoreConfig | None = None  # that finds the maxima
    gatherer: ScoreConfig | None = None  # that scores the keys of listed blocks
    rescores: bool | None = None  # whether a call that writes blocks keeps only their maxima


class _Parts(NamedTuple):
    """The words of each part of a row's scratch."""

    scores: int
    listed: int = 0  # the blocks to choose among, in order
    fronts: int = 0  # for these three see maxima.py
    backs: int = 0
    maxima: int = 0  # none if they are the fronts


class BlocksPlan(NamedTuple):
    """How a call is cut into chunks, and how they use the scratch."""

    parts: _Parts
    spill_bytes: int
    chunk_rows: int = 0
    chunks: tuple[tuple[int, int], ...] = ()

    @property
    def pitches(self) -> list[int]:
        return [round_up(width, LINE_SCORES) for width in self.parts]

    @property
    def row_bytes(self) -> int:
        return 4 * (sum(self.pitches) + _COUNTS)

    @property
    def scratch_bytes(self) -> int:
        return self.spill_bytes + self.chunk_rows * self.row_bytes


class _Chunk(NamedTuple):
    """Some rows, with their parts of the scratch."""

    first: int
    end: int
    scores: Tensor
    listed: Tensor
    fronts: Tensor
    backs: Tensor
    maxima: Tensor
    counts: Tensor
    spill: int


_PLANNED = BlocksVariant()


def plan_blocks(call: BlocksCall, available: int = SCRATCH_BYTES, rescores: bool | None = None) -> BlocksPlan:
    """Plan a call within `available` bytes of scratch. Raise a `Refusal` if they hold no row."""
    plain = without_blocks(call)
    rows, cols = shape_of(plain)
    size = call.candidate_block_size
    blocks = max(round_up(cols, size) // size, 1)
    spill_bytes = SPILL_BYTES if call.queries.is_cuda else 0
    if call.candidate_blocks is None:
        runs = max(round_up(cols, RUN) // RUN, 1)
        parts = _Parts(cols, 0, runs, 0 if call.starts is None else runs, 0 if size == RUN else blocks)
        plan = BlocksPlan(parts, spill_bytes)
        if rescores is None:
            fits = plan._replace(chunk_rows=rows).scratch_bytes <= min(available, SCRATCH_BYTES)
            rescores = not fits and cols >= _LEAST_COLS_PER_RESCORED * call.k * size
        if rescores:
            plan = BlocksPlan(parts._replace(scores=call.k * size, listed=call.k), spill_bytes)
        request_rows = model_of(plain)[-1]
    else:  # no two rows share their keys, so a chunk may end anywhere
        listed = max(min(call.candidate_blocks.shape[1], blocks), 1)
        plan = BlocksPlan(_Parts(listed * size, listed), spill_bytes)
        request_rows = 1
    if not rows:
        return plan
    max_rows = require_a_row(available, spill_bytes, plan.row_bytes)
    chunk_rows = rows_per_chunk(rows, request_rows, max_rows)
    return plan._replace(chunks=tuple(list_chunks(rows, request_rows, chunk_rows)), chunk_rows=chunk_rows)


def launch_blocks(
    call: BlocksCall, outputs: BlocksOutputs, workspace: Tensor | None = None, variant: BlocksVariant = _PLANNED
) -> None:
    """Fill the buffers of a valid call, for CPU tensors or on the current stream."""
    call = readable_index(call)
    device = call.queries.device
    if workspace is not None:
        workspace_address(workspace, device)
    if variant == _PLANNED and call.candidate_blocks is None:
        call, workspace = widen_into_scratch(call, workspace)
    plan = plan_blocks(call, SCRATCH_BYTES if workspace is None else workspace.nbytes, variant.rescores)
    if device.type == "cpu":
        fill_blocks_reference(call, outputs)
    elif device.type != "cuda":
        raise ArgumentValueError(f"queries must be on a CUDA device or the CPU, got {device}")
    elif plan.chunks:
        if workspace is None:
            workspace = new_scratch(call.queries, allocation_for(plan.scratch_bytes))
        for chunk in _chunks(plan, workspace.flatten()):
            if plan.parts.fronts:
                _write_blocks(call, outputs, chunk, variant.scorer or _scorer_for(call, gathers=False))
            if plan.parts.listed:
                _choose_among_blocks(call, outputs, chunk, variant.gatherer or _scorer_for(call, gathers=True))


def describe_blocks(call: BlocksCall) -> str:
    """Say how many chunks a CUDA call takes, which scorer runs them, and on which GPU."""
    name = torch.cuda.get_device_name(call.queries.device)
    scorer = _scorer_for(call, gathers=call.candidate_blocks is not None)
    return f"{len(plan_blocks(call).chunks)} x kernel {scorer.label} with candidate blocks, on {name}"


def _scorer_for(call: BlocksCall, gathers: bool) -> ScoreConfig:
    return score_config(*model_of(without_blocks(call)), call.queries.device, gathers)


def _chunks(plan: BlocksPlan, scratch: Tensor) -> Iterator[_Chunk]:
    words = scratch[plan.spill_bytes : plan.scratch_bytes].view(torch.float32)
    parts, counts = words.split([plan.chunk_rows * sum(plan.pitches), plan.chunk_rows * _COUNTS])
    padded = parts.view(plan.chunk_rows, -1).split(plan.pitches, 1)
    counts = counts.view(torch.int32).view(_COUNTS, -1)
    for first, end in plan.chunks:
        rows = end - first
        scores, listed, fronts, backs, maxima = (
            part[:rows, :width] for part, width in zip(padded, plan.parts, strict=True)
        )
        own = (scores, listed.view(torch.int32), fronts, backs, maxima if plan.parts.maxima else fronts)
        yield _Chunk(first, end, *own, counts[:, :rows], scratch.data_ptr())


def _write_blocks(call: BlocksCall, outputs: BlocksOutputs, chunk: _Chunk, scorer: ScoreConfig) -> None:
    """Choose a chunk's blocks. Then choose its keys from their scores, or else list the k blocks that hold them."""
    assert outputs.blocks is not None
    plain = without_blocks(call)
    device = call.queries.get_device()
    first, end, scores, listed, fronts, backs, maxima, counts, spill = chunk
    rescores = listed.shape[1] > 0
    others = call.candidate_slots - 1
    # `top_k` takes all of so few blocks without their maxima.
    min_length = min(others, call.k) * call.candidate_block_size + 1 if rescores else 1
    parts = (None if rescores else scores, fronts, backs, maxima, counts, outputs.blocks, _block_shift(call))
    cache.load(MaximaConfig(scorer))(
        *scoring_of(plain)[:-1], *parts, device, *usable_sms(device), min_length, first, end
    )
    if others:
        among = TopKCall(maxima, counts[0], others, deterministic=True, ties=call.ties)
        _select(among, (outputs.blocks[first:end, :-1], None, None), spill)
    if rescores:
        _select(TopKCall(maxima, counts[1], call.k, deterministic=True, ties=call.ties), (listed, None, None), spill)
    else:
        selector = top_k_planner(*scores.shape, torch.float32, call.k, device, None, None)()
        selector.launch(selection_of(plain, scores), outputs[:4], spill, False, (*shape_of(plain), first, end))


def _choose_among_blocks(call: BlocksCall, outputs: BlocksOutputs, chunk: _Chunk, gatherer: ScoreConfig) -> None:
    """Choose a chunk's keys among the call's own blocks, or if it has none, among those that the chunk lists."""
    plain = without_blocks(call)
    device = call.queries.get_device()
    arch = target_of(device).arch
    shift = _block_shift(call)
    first, end, scores, listed, *_, (slots, _), spill = chunk
    windows = (call.seq_lens, call.starts, call.next_n, call.compress_ratio, call.relative)
    described = (slots, listed, first, shift, device, *shape_of(plain), *windows)
    cache.load(ListingConfig(arch))(*described, call.candidate_blocks)
    scoring = scoring_of(plain)._replace(columns=listed)
    cache.load(gatherer)(*scoring, scores, False, 0, True, slots, shift, device, *usable_sms(device), 1, first, end)
    options: dict[str, Any] = {"deterministic": True, "ties": call.ties, "drop_masked": call.drop_masked}
    _select(TopKCall(scores, slots, call.k, **options), rows_of(TopKResult(*outputs[:3]), slice(first, end)), spill)
    placement = (call.k, call.offsets, call.page_table, call.page_size, call.requests, call.drop_masked)
    cache.load(PlacingConfig(arch))(*described, *placement, *outputs[:4])


def _select(call: TopKCall, result: tuple[Tensor | None, ...], spill: int) -> None:
    """Launch `top_k` on scores in the scratch. Another of the call's kernels follows, so it signals to that."""
    planner = top_k_planner(*call.scores.shape, torch.float32, call.k, call.scores.get_device(), None, None)
    planner().launch(call, (*result[:3], None), spill, signals=True)


def _block_shift(call: BlocksCall) -> int:
    return call.candidate_block_size.bit_length() - 1
