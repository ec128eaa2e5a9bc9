"""The scorer, with an epilogue that keeps the highest score of each *run* of 8 keys, and the kernel that joins those.

Runs count from a window's start, which may be any column. So a run may straddle two of the aligned eights that a warp's
lanes hold, and then has two maxima: of its front and of its back. If none does, and a block is one run, the fronts are
the blocks' maxima already.

A window's last block always wins, and no score can stand for that, since NaN ranks highest and is an ordinary one. So
if a row has blocks enough to fill its list, the last goes straight to the last slot, and `top_k` fills the others.
"""

import math
from functools import partial
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64, Uint32

from dsa_indexer.kernels.index.candidate_blocks.chunk import BlockChunk, count_blocks, follow_last, launch_next
from dsa_indexer.kernels.index.candidate_blocks.config import RUN, RUN_SHIFT, MaximaConfig
from dsa_indexer.kernels.primitives import ptx, tables, warp
from dsa_indexer.kernels.primitives.ffi import INDEX_DTYPES, Argument, Reader
from dsa_indexer.kernels.primitives.memory import Array
from dsa_indexer.kernels.primitives.tables import Table
from dsa_indexer.kernels.primitives.warp import LANES
from dsa_indexer.kernels.primitives.windows import Windows, window
from dsa_indexer.kernels.score import entry, kernel, tiles
from dsa_indexer.kernels.score.block import ScoreBlock, ScoreParams
from dsa_indexer.kernels.score.config import MMA_KEYS, QUAD
from dsa_indexer.kernels.score.epilogue import OwnRow, ScoreVisitor
from dsa_indexer.kernels.score.tiles import KeyMap

_PIECE_BITS = 6  # the other 26 reach any word of the scratch
_THREADS = 256  # that join
_PART_BLOCKS = 32 * _THREADS  # that they take


class _Runs(NamedTuple):
    """What the scorer writes. A row's backs and scores are found from its fronts, by so many words."""

    fronts: Table
    to_backs: Int32
    to_scores: Int32
    keeps_scores: Int32


def first_tensor(config: MaximaConfig) -> cute.Tensor:
    return entry.first_tensor(config.scorer)


@cute.jit
def launch(
    config: cutlass.Constexpr[MaximaConfig],
    stream: CUstream,
    # A `ScoreCall`, without columns
    queries: cute.Tensor,
    keys: Argument,
    weights: Argument,
    seq_lens: Argument,
    key_scales: Argument,
    key_table: Argument,
    starts: Argument,
    next_n: Argument,
    compress_ratio: Argument,
    requests: Argument,
    relative: Argument,
    # A chunk's parts of the scratch
    scores: Argument,
    fronts: Argument,
    backs: Argument,
    maxima: Argument,
    counts: Argument,
    # The call's
    candidate_out: Argument,
    block_shift: Int32,
    # How to run it
    device: Int32,
    sms: Int32,
    owns_gpu: Boolean,
    min_length: Int32,
    first_row: Int64,
    end_row: Int64,
) -> None:
    """Fill a chunk's `maxima`, its rows' last slots, and its `scores` unless those are None.

    All four matrices have one stride. Only a call with `starts` needs `backs`, and if a block is one run, `maxima` are
    the `fronts`. `counts[0]` gets the blocks that `top_k` is to choose from, and `counts[1]` all of them.
    """
    reader = Reader(device)
    scoring = entry.read_scoring(
        reader,
        config.scorer,
        queries=queries,
        keys=keys,
        weights=weights,
        seq_lens=seq_lens,
        key_scales=key_scales,
        key_table=key_table,
        starts=starts,
        next_n=next_n,
        compress_ratio=compress_ratio,
        requests=reader.tensor(requests, INDEX_DTYPES),
        relative=reader.choice(relative, None, "lengths")["lengths"],
        sms=sms,
        owns_gpu=owns_gpu,
        min_length=min_length,
        first_row=first_row,
        end_row=end_row,
    )
    stored, *of_runs, of_blocks = (reader.tensor(each, ["float32"]) for each in (scores, fronts, backs, maxima))
    counted = reader.tensor(counts, ["int32"])
    chosen = reader.tensor(candidate_out, ["int32"])
    reader.refuse_unless_valid()

    views = (of_runs[0], of_blocks, counted._replace(strides=counted.strides[::-1]))
    own_fronts, *own = (tables.starting_at(tables.table_of(view), Int32(first_row)) for view in views)
    chunk = BlockChunk(Int32(first_row), Int32(end_row - first_row), scoring.params.windows, block_shift, *own)
    to_backs, to_scores = (Int32((view.address - of_runs[0].address) // 4) for view in (of_runs[1], stored))
    runs = _Runs(own_fronts, to_backs, ptx.choose(stored.present, to_scores, 0), Int32(stored.present))
    _launch_kernels(config, stream, scoring, chunk, runs, tables.table_of(chosen), Int32(chosen.shape[1]))


def _launch_kernels(
    config: MaximaConfig,
    stream: CUstream,
    scoring: entry.ScoreSetup,
    chunk: BlockChunk,
    runs: _Runs,
    chosen: Table,
    slots: Int32,
) -> None:
    params = scoring.params
    key_map = tiles.map_keys(config.scorer, params.keys.vectors, params.keys.pages, scoring.page_size)
    entry.launch_scorer(config.scorer, stream, score_runs(config, params, key_map, runs), scoring.blocks)
    parts = tables.make_divisor(count_blocks(chunk, chunk.windows.cols) // _PART_BLOCKS + 1)
    joining = join_runs(config.arch, chunk, parts, runs, params.min_length, chosen, slots)
    launch_next(config.arch, stream, joining, chunk.rows * parts.divisor, _THREADS)


@cute.kernel
def score_runs(
    config: cutlass.Constexpr[MaximaConfig], params: ScoreParams, key_map: KeyMap | None, runs: _Runs
) -> None:
    """Score every key, and store the maxima of each run."""
    block = ScoreBlock.current(config.scorer)
    kernel.begin(block, params, key_map)
    kernel.score_share(block, params, key_map, partial(_begin, params.windows, runs))


def _begin(windows: Windows, runs: _Runs, row: OwnRow) -> ScoreVisitor:
    """Begin a row's epilogue. Consecutive keys lie a quad apart, and a lane's own all have the same place in a run."""
    start, end = window(windows, row.index)
    length = ptx.choose(row.live, end - start, 0)
    origin = warp.pinned(start - row.first_key)
    lane = Int32(cute.arch.lane_idx())
    place = -origin & (RUN - 1)
    first_score = runs.to_scores + row.first_key
    target = Array(warp.pinned(tables.entry(runs.fronts, row.index).at(first_score).address), 4, "global")
    first_run = (-origin >> RUN_SHIFT) + ptx.choose(place == 0, 0, runs.to_backs) - first_score
    # Registers are scarce. Below its word, a piece of a run has whether this lane is its first, and its last lane.
    last_lane = cutlass.min(lane + QUAD * (RUN - 1 - place), LANES - 1)
    is_first = Int32((place == 0) | (lane < QUAD))
    first_piece = warp.pinned((first_run << _PIECE_BITS) + is_first * LANES + last_lane)

    def visit_score(column: Int32, offset: int, score: Float32) -> None:
        # Each product finds its own addresses, so that none is kept in registers while the next is held.
        column += offset // MMA_KEYS * MMA_KEYS
        offset %= MMA_KEYS
        inside = Uint32(column - origin + offset) < Uint32(length)
        target.at(column).store(offset, score.bitcast(Int32), when=inside & (runs.keeps_scores != 0))
        piece = first_piece + (column << (_PIECE_BITS - RUN_SHIFT))
        highest = ptx.choose(inside, score, Float32(-math.inf))
        for distance in 1, 2, 4:
            highest = ptx.f32("max.NaN", highest, warp.read_later_lane(highest, distance * QUAD, piece & (LANES - 1)))
        stores = inside & ((piece & LANES) != 0)
        target.at(piece >> _PIECE_BITS).store(offset // RUN, highest.bitcast(Int32), when=stores)

    return visit_score


@cute.kernel
def join_runs(
    arch: cutlass.Constexpr[str],
    chunk: BlockChunk,
    parts: tables.Divisor,
    runs: _Runs,
    min_length: Int32,
    chosen: Table,
    slots: Int32,
) -> None:
    """Find the maxima of one part of one row's blocks. The first part also counts the blocks, and pins the last."""
    follow_last(arch)
    member, part = tables.divide(Int32(cute.arch.block_idx()[0]), parts)
    row = chunk.first_row + member
    thread = Int32(cute.arch.thread_idx()[0])
    start, end = window(chunk.windows, row)
    blocks = count_blocks(chunk, end - start)
    if (part == 0) & (thread == 0):
        fills_list = blocks >= slots
        tables.entry(chunk.counts, row, 0).store(0, blocks - Int32(fills_list))
        tables.entry(chunk.counts, row, 1).store(0, blocks)
        tables.entry(chosen, row, slots - 1).store(0, ptx.choose(fills_list, blocks - 1, -1))
    front_keys = RUN - (start & (RUN - 1))
    if (end - start >= min_length) & ((front_keys < RUN) | (chunk.block_shift > RUN_SHIFT)):
        first = part * _PART_BLOCKS
        for block in cutlass.range(first + thread, cutlass.min(first + _PART_BLOCKS, blocks), _THREADS, unroll=1):
            highest = Float32(-math.inf)
            block_end = cutlass.min((block + 1) << chunk.block_shift, end - start)
            for position in cutlass.range(block << chunk.block_shift, block_end, RUN, unroll=1):
                front = tables.entry(runs.fronts, row).at(position >> RUN_SHIFT)
                has_back = (front_keys < RUN) & (position + front_keys < block_end)
                back = front.load(ptx.choose(has_back, runs.to_backs, 0)).bitcast(Float32)
                highest = ptx.f32("max.NaN", highest, ptx.f32("max.NaN", front.load().bitcast(Float32), back))
            tables.entry(chunk.items, row).store(block, highest.bitcast(Int32))
