"""The loaders' role: each warp fills every few stages of the ring with keys and their scales.

No table entry or scale past a work item's end is read, and no page that does not exist. What the stage holds in such a
key's place is harmless: a product depends on its own key alone, and the score is dropped or replaced.
"""

from functools import partial
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Uint32

from dsa_indexer.kernels.primitives import ptx, tables, warp
from dsa_indexer.kernels.primitives.memory import VECTOR_BYTES, Array
from dsa_indexer.kernels.primitives.warp import LANES
from dsa_indexer.kernels.score import ring, tma
from dsa_indexer.kernels.score.arguments import Inputs, Keys
from dsa_indexer.kernels.score.block import Block, uniform
from dsa_indexer.kernels.score.config import WARPGROUP_WARPS
from dsa_indexer.kernels.score.ring import Turn
from dsa_indexer.kernels.score.sampling import sampled_column
from dsa_indexer.kernels.score.schedule import Item, Schedule
from dsa_indexer.kernels.score.swizzle import Tile
from dsa_indexer.kernels.score.tma import KeyMap


class _Place(NamedTuple):
    """Where a column's key lies."""

    page: Int32
    key: Int32
    exists: Boolean


@cute.jit
def run(block: Block, inputs: Inputs, key_map: KeyMap | None, schedule: Schedule) -> None:
    """Each loader has one tile's copies in flight at a time, so all four warps load if they divide the stages."""
    config, loaders = block.config, WARPGROUP_WARPS
    if cutlass.const_expr(config.warpgroups < WARPGROUP_WARPS):
        loaders = ptx.choose(inputs.tiling.stages & (WARPGROUP_WARPS - 1) == 0, WARPGROUP_WARPS, config.warpgroups)
    loader = block.warp - config.warpgroups * WARPGROUP_WARPS
    if loader < loaders:
        ring.walk(block, inputs.tiling, schedule, loader, loaders, partial(_begin, block, inputs.keys, key_map))


def _begin(block: Block, keys: Keys, key_map: KeyMap | None, item: Item) -> ring.Visit:
    if block.config.paged:  # a request that names no row of the table has no keys to load
        named = uniform(tables.table_row(keys.requests, item.request))
        item = item._replace(request=named, end_column=ptx.choose(named >= 0, item.end_column, 0))
    return partial(_load, block, keys, key_map, item)


def _load(block: Block, keys: Keys, key_map: KeyMap | None, item: Item, turn: Turn) -> None:
    """A lane looks after every 32nd key. Its pages are looked up while the stage is still in use."""
    config = block.config
    # Sampling hashes each column, which takes registers. Unpinned, ptxas 12.9 also keeps each lane's offsets in
    # registers from one tile to the next, and the loader spills.
    if config.sparsity > 1:
        block = block.with_pinned_thread()
    firsts, tile = range(0, config.tile_keys, LANES), block.key_tile(turn.stage)
    places = [_locate(block, keys, item, turn.column + first + block.lane) for first in firsts]
    ring.await_empty(block, turn)
    if key_map:
        page, key = Int32(0), turn.column
        if config.paged:  # the tile lies within one page, and for page -1 TMA reads nothing
            page = uniform(ptx.choose(places[0].exists, places[0].page, -1))
            key &= ptx.low_bits(keys.page_shift)
        tma.fetch(config, key_map, page, key, tile, block.shared.full.at(turn.stage), keys.cache_policy)
    for first, place in zip(firsts, places, strict=True):
        if not key_map:
            _gather(block, keys, place, tile, first)
        position = turn.stage * config.tile_keys + first + block.lane
        _fetch_info(block, keys, place, block.shared.key_info.at(position))
    ring.publish(block, turn)


def _locate(block: Block, keys: Keys, item: Item, column: Int32) -> _Place:
    wanted, column = column < item.end_column, sampled_column(block.config, column)
    if not block.config.paged:
        return _Place(Int32(0), column, wanted)
    entry = tables.entry(keys.table, item.request, column >> keys.page_shift)
    page, upper_half = entry.load(when=wanted), entry.load(1, when=wanted & (keys.table.item_bytes == 8))
    exists = wanted & (upper_half == 0) & (Uint32(page) < Uint32(keys.pages))
    return _Place(page, column & ptx.low_bits(keys.page_shift), exists)


@cute.jit
def _gather(block: Block, keys: Keys, place: _Place, tile: Tile, first_key: cutlass.Constexpr[int]) -> None:
    """Copy the 32 keys that the lanes have located, without TMA. Neighbouring lanes share each key's chunks."""
    chunks = block.config.key_bytes // VECTOR_BYTES
    address, existing = tables.entry(keys.vectors, place.page, place.key).address, warp.ballot(place.exists)
    for step in cutlass.range(chunks, unroll=2):
        key, chunk = ptx.divide(step * LANES + block.lane, chunks), block.lane & (chunks - 1)
        source = Array(warp.read_lane(address, key), VECTOR_BYTES, "global").at(chunk)
        tile.chunk(first_key + key, chunk).fetch_vector(source, when=(existing >> key) & 1 != 0)


def _fetch_info(block: Block, keys: Keys, place: _Place, info: Array) -> None:
    """Scales are copied one by one, since they may start at any token and TMA needs 16 bytes."""
    words, scaled = info.viewed(4), keys.scales.item_bytes != 0
    source = tables.entry(keys.scales, place.page, place.key)
    ptx.do("@$2 cp.async.ca.shared.global [$0], [$1], 4;", words.address, source.address, place.exists & scaled)
    words.store(0, Float32(1).bitcast(Int32), when=~scaled)
    if block.config.paged:
        words.store(1, Int32(place.exists))
