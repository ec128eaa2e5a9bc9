"""The producer warps, each of which fills every few stages of the pipeline with keys and their scales.

No table entry past a work item's end is read, and no page that does not exist. What the stage holds in such a key's
place is harmless: a product depends on its own key alone, and the score is dropped or replaced.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64, Uint32

from dsa_indexer.kernels.primitives import ptx, tables, warp
from dsa_indexer.kernels.primitives.memory import Array
from dsa_indexer.kernels.primitives.warp import LANES
from dsa_indexer.kernels.score import pipeline, tiles
from dsa_indexer.kernels.score.block import KeyParams, ScoreBlock, ScoreParams
from dsa_indexer.kernels.score.config import PART_KEYS, WARPGROUP_WARPS, ScoreConfig
from dsa_indexer.kernels.score.gather import ListedRow, MarkedColumns, gathered_by
from dsa_indexer.kernels.score.pipeline import PipelineState
from dsa_indexer.kernels.score.schedule import Schedule, WorkItem, sampled_column
from dsa_indexer.kernels.score.tiles import KeyMap, SwizzledTile

_MOST_LAG = 3  # in turns of one producer, which has up to four stages
_PAST_EVERY_WINDOW = 2**29  # of `index`


class _WantedKeys(NamedTuple):
    """The keys of a work item: those that a row of the key table has before a column."""

    table_row: Int32
    end_column: Int32
    gathered: ListedRow | MarkedColumns | None


class KeyLocation(NamedTuple):
    """Where a column's key lies."""

    page: Int32
    key: Int32
    exists: Boolean


@cute.jit
def run(block: ScoreBlock, params: ScoreParams, key_map: KeyMap | None, schedule: Schedule) -> None:
    """Load the key tiles of the block's work items. All the warps load if they divide the stages."""
    config = block.config
    producers = config.producers
    if cutlass.const_expr(config.warpgroups < config.producers):
        producers = ptx.choose((params.tiling.stages & (producers - 1)) == 0, producers, config.warpgroups)
    producer = block.warp - config.warpgroups * WARPGROUP_WARPS
    if producer < producers:
        begin = partial(_begin, block, params, key_map, producers)
        pipeline.walk(block, params.tiling, schedule, producer, producers, begin)


def _begin(
    block: ScoreBlock, params: ScoreParams, key_map: KeyMap | None, producers: Int32 | int, item: WorkItem
) -> pipeline.TileVisitor:
    """Begin a work item, and return the function that loads one of its key tiles."""
    keys = params.keys
    gathered = gathered_by(keys.columns, item.first_row) if keys.columns else None
    wanted = _WantedKeys(Int32(0), item.end_column, gathered)
    if block.config.paged:  # a request that names no row of the table has no keys to load
        request, _ = tables.divide(item.first_row, keys.rows_per_request)
        named = warp.uniform(tables.table_row(keys.requests, request))
        wanted = _WantedKeys(named, ptx.choose(named >= 0, item.end_column, 0), gathered)
        if key_map:
            is_shared = _is_shared(block, keys, named, item.first_column)
            keys = keys._replace(cache_policy=ptx.choose(is_shared, Int64(tiles.EVICT_NORMAL), keys.cache_policy))
    if block.config.gathers == "marked":
        return partial(_load_marked, block, keys, wanted, item)
    if key_map:
        return partial(_load_with_tma, block, keys, key_map, wanted)
    return _Copier(block, keys, wanted, item, params.tiling.stages, producers).load


def _is_shared(block: ScoreBlock, keys: KeyParams, table_row: Int32, column: Int32) -> Boolean:
    """Say whether a nearby request has the same page at a column, as on a common prefix. Then L2 should keep the keys.

    One lane loads the request's own entry, which is wanted next anyway, so this adds no wait for memory.
    """
    own_lane = LANES // 2
    row = table_row + block.lane - own_lane
    exists = (table_row >= 0) & (Uint32(row) < Uint32(keys.requests.table_rows))
    page = tables.entry(keys.table, row, column >> keys.page_shift).load(when=exists)
    return ptx.popcount(warp.ballot(exists & (page == warp.read_lane(page, own_lane)))) > 1


def _load_with_tma(
    block: ScoreBlock, keys: KeyParams, key_map: KeyMap, wanted: _WantedKeys, state: PipelineState
) -> None:
    """Fill a stage with keys that follow each other in memory, or do within each page."""
    config = block.config
    places = _locate_tile(block, keys, wanted, state)
    pipeline.producer_acquire(block, state)
    if config.paged:
        _load_from_pages(block, keys, key_map, places, state)
        return
    full = block.shared.full.at(state.stage)
    tiles.fetch_with_tma(config, key_map, Int32(0), state.column, block.key_tile(state.stage), full, keys.cache_policy)
    for first, place in zip(range(0, config.tile_keys, LANES), places, strict=True):
        _fetch_scale(config, keys, place, block.scales_of(state.stage).at(first + block.lane))
    pipeline.producer_commit(block, state)


@dataclass(frozen=True)
class _Copier:
    """Fills a producer's stages key by key, for one work item.

    It commits a tile only some turns after it has started the copies, so that several tiles are on their way at once.
    """

    block: ScoreBlock
    keys: KeyParams
    wanted: _WantedKeys
    item: WorkItem
    stages: Int32
    producers: Int32 | int

    @cute.jit
    def load(self, state: PipelineState) -> None:
        """Commit the oldest tile and start this one. After the item's last tile, commit all that are left."""
        # Unpinned, ptxas 12.9 keeps each lane's offsets in registers from one tile to the next, and spills.
        block = self.block.with_pinned_thread()
        lap = self.producers * block.config.tile_keys
        lag = ptx.clamp(ptx.divide(self.stages, self.producers) - 1, 1, _MOST_LAG)
        places = _locate_tile(block, self.keys, self.wanted, state)  # first, to overlap the wait for the copies
        if state.column - lag * lap >= self.item.first_column:
            self._commit(state, turns_ago=lag, newer_tiles=lag - 1)
        pipeline.producer_acquire(block, state)
        _start_copies(block, self.keys, places, state.stage)
        if state.column + lap >= self.item.end_column:
            for turns_ago in cutlass.range(lag - 1, -1, -1, unroll=1):
                if state.column - turns_ago * lap >= self.item.first_column:
                    self._commit(state, turns_ago, newer_tiles=turns_ago)

    def _commit(self, state: PipelineState, turns_ago: Int32, newer_tiles: Int32) -> None:
        block = self.block
        stage = state.stage - turns_ago * self.producers
        stage += ptx.choose(stage < 0, self.stages, 0)
        for count in range(_MOST_LAG):
            ptx.do(f"@$0 cp.async.wait_group {count};", newer_tiles == count)
        pipeline.mark_full(block, stage)


def _start_copies(block: ScoreBlock, keys: KeyParams, places: list[KeyLocation], stage: Int32) -> None:
    """Start copying a tile's keys and their scales, as one group of copies."""
    config = block.config
    tile = block.key_tile(stage)
    for first, place in zip(range(0, config.tile_keys, LANES), places, strict=True):
        position = stage * config.tile_keys + first + block.lane
        _gather(keys, place, tile, first)
        _fetch_scale(config, keys, place, block.shared.scales.viewed(config.scale_bytes).at(position))
        if config.may_lack_keys:
            block.shared.existing.store(position, Int32(place.exists))
    ptx.do("cp.async.commit_group;")


@cute.jit
def _load_marked(block: ScoreBlock, keys: KeyParams, wanted: _WantedKeys, item: WorkItem, state: PipelineState) -> None:
    """Fill a stage with the keys of a tile of marks, whose columns go to the math warps as well.

    Reading the marks takes as long as the copies do. So a producer commits its tile only once it has read the next
    one's marks, which go to the other of its two stages.
    """
    config = block.config
    lap = WARPGROUP_WARPS * config.tile_keys
    places = _locate_marked(block, keys, wanted, state)
    if state.column - lap >= item.first_column:
        pipeline.producer_commit(block, state._replace(stage=state.stage ^ WARPGROUP_WARPS))
    _fetch_marked(block, keys, places, state)
    if state.column + lap >= item.end_column:
        pipeline.producer_commit(block, state)


def _locate_marked(block: ScoreBlock, keys: KeyParams, wanted: _WantedKeys, state: PipelineState) -> list[KeyLocation]:
    """Acquire a stage, list its tile's columns there, and look this lane's up. Each `key` is still the column."""
    config = block.config
    lane = Int32(cute.arch.lane_idx())
    assert isinstance(wanted.gathered, MarkedColumns)
    start, end = wanted.gathered.run_of(ptx.divide(state.column, config.tile_keys))
    pipeline.producer_acquire(block, state)
    listed = block.shared.existing.at(state.stage * config.tile_keys)
    wanted.gathered.list_columns(start, end, listed)
    places = []
    for first in range(0, config.tile_keys, LANES):
        is_wanted = lane < wanted.end_column - state.column - first
        column = ptx.choose(is_wanted, listed.at(lane).load(first), _PAST_EVERY_WINDOW)
        places.append(locate_key(config, keys, wanted.table_row, column, is_wanted)._replace(key=column))
    return places


def _fetch_marked(block: ScoreBlock, keys: KeyParams, places: list[KeyLocation], state: PipelineState) -> None:
    config = block.config
    position = state.stage * config.tile_keys + Int32(cute.arch.lane_idx())
    for first, place in zip(range(0, config.tile_keys, LANES), places, strict=True):
        block.shared.existing.at(position).store(first, 2 * place.key + Int32(place.exists))
        if config.paged:
            place = place._replace(key=place.key & ptx.low_bits(keys.page_shift))
        _fetch_scale(config, keys, place, block.shared.scales.viewed(config.scale_bytes).at(position).at(first))
        _gather(keys, place, block.key_tile(state.stage), first)


@cute.jit
def _load_from_pages(
    block: ScoreBlock, keys: KeyParams, key_map: KeyMap, places: list[KeyLocation], state: PipelineState
) -> None:
    """Fill a stage from one page, or from several short ones.

    If TMA copies the scales as well, the producer waits for no memory, and every stage can be in flight at once.
    """
    config = block.config
    scale_bytes = Int32(0)
    if (1 << keys.page_shift) >= config.tile_keys:
        scale_bytes = _fetch_from_page(block, keys, key_map, places, state, None)
    else:
        for part in cutlass.range_constexpr(config.tile_keys // PART_KEYS):
            scale_bytes += _fetch_from_page(block, keys, key_map, places, state, part)
    for i in cutlass.range_constexpr(len(places)):
        block.shared.existing.store(state.stage * config.tile_keys + i * LANES + block.lane, Int32(places[i].exists))
    if keys.bulk_scales == 0:
        for i in cutlass.range_constexpr(len(places)):
            _fetch_scale(config, keys, places[i], block.scales_of(state.stage).at(i * LANES + block.lane))
    pipeline.producer_commit(block, state, scale_bytes)


def _fetch_from_page(
    block: ScoreBlock,
    keys: KeyParams,
    key_map: KeyMap,
    places: list[KeyLocation],
    state: PipelineState,
    part: int | None,
) -> Int32:
    """Start copying a tile or a part of it, and return the bytes of its scales. For page -1 TMA reads nothing."""
    config = block.config
    count = config.tile_keys if part is None else PART_KEYS
    first = (part or 0) * count
    place = places[first // LANES]
    page = warp.uniform(warp.read_lane(ptx.choose(place.exists, place.page, -1), first % LANES))
    key = (state.column + first) & ptx.low_bits(keys.page_shift)
    full = block.shared.full.at(state.stage)
    tiles.fetch_with_tma(config, key_map, page, key, block.key_tile(state.stage), full, keys.cache_policy, part)
    has_scales = (page >= 0) & (keys.bulk_scales != 0)
    addresses = (block.scales_of(state.stage).at(first).address, tables.entry(keys.scales, page, key).address)
    copy = "@$4 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1], $2, [$3];"
    ptx.do(copy, *addresses, config.scale_bytes * count, full.address, (block.lane == 0) & has_scales)
    return ptx.choose(has_scales, config.scale_bytes * count, 0)


def _locate_tile(block: ScoreBlock, keys: KeyParams, wanted: _WantedKeys, state: PipelineState) -> list[KeyLocation]:
    """Find this lane's keys of a tile, which are every 32nd. It need not wait for the stage."""
    firsts = range(0, block.config.tile_keys, LANES)
    return [_locate(block, keys, wanted, state.column + first + block.lane) for first in firsts]


def _locate(block: ScoreBlock, keys: KeyParams, wanted: _WantedKeys, column: Int32) -> KeyLocation:
    """Find the key that a column of the work item stands for. Past the item's end there is none."""
    is_wanted = column < wanted.end_column
    column = sampled_column(block.config, column)
    if isinstance(wanted.gathered, ListedRow):
        column, is_wanted = wanted.gathered.column_at(column, is_wanted)
    return locate_key(block.config, keys, wanted.table_row, column, is_wanted)


def locate_key(
    config: ScoreConfig, keys: KeyParams, table_row: Int32, column: Int32, is_wanted: Boolean
) -> KeyLocation:
    """Look a column up in a row of the key table. Its key exists only if it is wanted and on a valid page."""
    if not config.paged:
        return KeyLocation(Int32(0), column, is_wanted)
    entry = tables.entry(keys.table, table_row, column >> keys.page_shift)
    page = entry.load(when=is_wanted)
    upper_half = entry.load(1, when=is_wanted & (keys.table.item_bytes == 8))
    exists = is_wanted & (upper_half == 0) & (Uint32(page) < Uint32(keys.pages))
    return KeyLocation(page, column & ptx.low_bits(keys.page_shift), exists)


def _gather(keys: KeyParams, place: KeyLocation, tile: SwizzledTile, first_key: int) -> None:
    """Copy the 32 keys that the lanes have located, without TMA."""
    address = tables.entry(keys.vectors, place.page, place.key).address
    tiles.gather_vectors(tile, first_key, address, place.exists)


def _fetch_scale(config: ScoreConfig, keys: KeyParams, place: KeyLocation, target: Array) -> None:
    """Copy one key's scale or exponents, or store a 1 if there are none. TMA would need them to start on 16 bytes."""
    scaled = keys.scales.item_bytes != 0
    source = tables.entry(keys.scales, place.page, place.key)
    if not config.fills_scales:
        target.store(0, source.viewed(2).load(when=place.exists))
        return
    copy = f"@$2 cp.async.ca.shared.global [$0], [$1], {config.scale_bytes};"
    ptx.do(copy, target.address, source.address, place.exists & scaled)
    if not config.mxfp4:
        target.store(0, Float32(1).bitcast(Int32), when=~scaled)
