"""What every phase works with: the kernel's arguments, a block's shared memory and a thread's place in it."""

# mypy: disable-error-code="valid-type"

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import AddressSpace, Boolean, Float32, Int32, Int64, Uint8

from dsa_indexer.kernels.primitives import ptx, tables, warp
from dsa_indexer.kernels.primitives.formats import Format
from dsa_indexer.kernels.primitives.memory import Array, checked_size, vector_aligned
from dsa_indexer.kernels.primitives.tables import Divisor, Requests, Table
from dsa_indexer.kernels.primitives.warp import LANES
from dsa_indexer.kernels.primitives.windows import Windows
from dsa_indexer.kernels.score.config import MX_ENTRIES, MX_ENTRY_BYTES, ScoreConfig
from dsa_indexer.kernels.score.gather import ColumnBitmaps, ColumnLists
from dsa_indexer.kernels.score.tiles import PATTERN_BYTES, SwizzledTile


class QueryParams(NamedTuple):
    vectors: Table  # [rows, heads]
    weights: Table  # [rows, heads], or absent
    bf16_weights: Int32  # 1 if weights of two bytes are bf16, and 0 if fp16
    heads: Int32


def fetch_weight(queries: QueryParams, row: Int32, head: Int32, when: Boolean) -> tuple[Int32, Int32]:
    """Load a weight's bits, as a word and as half of one, without waiting for them."""
    weight = tables.entry(queries.weights, row, head)
    size = queries.weights.item_bytes
    return weight.load(when=when & (size == 4)), weight.viewed(2).load(when=when & (size == 2))


def decode_weight(queries: QueryParams, word: Int32, half: Int32) -> Float32:
    """Decode what `fetch_weight` gave. A weight is 1 if there are none."""
    size = queries.weights.item_bytes
    is_bf16 = queries.bf16_weights != 0
    narrow = ptx.choose(is_bf16, Format("bfloat16").decode_one(half), Format("float16").decode_one(half))
    return ptx.choose(size == 4, word.bitcast(Float32), ptx.choose(size == 2, narrow, Float32(1)))


def load_weight(queries: QueryParams, row: Int32, head: Int32) -> Float32:
    """Load a head's weight, or give 0 past the last head."""
    exists = head < queries.heads
    return ptx.choose(exists, decode_weight(queries, *fetch_weight(queries, row, head, exists)), Float32(0))


class KeyParams(NamedTuple):
    """Where the keys lie. Packed keys are one page that holds them all."""

    vectors: Table  # [pages, keys per page]
    scales: Table  # [pages, keys per page], or absent
    table: Table  # [requests, pages per request]
    pages: Int32
    page_shift: Int32  # log2 of the keys per page
    cache_policy: Int64  # for TMA, unless the producer finds that requests share the keys
    bulk_scales: Int32  # 1 if a paged tile's scales are contiguous and aligned, so that TMA can copy them too
    requests: Requests
    rows_per_request: Divisor  # in the whole call
    columns: ColumnLists | ColumnBitmaps | None  # if the variant gathers


class Tiling(NamedTuple):
    """How a launch's rows are cut into row tiles, and those dealt to blocks. It depends on shapes alone."""

    first_row: Int32  # 0, but in a later chunk of `index`
    rows_per_request: Int32  # that share their keys. Packed rows all do.
    finds_runs: Int32  # 1 if each row names its request, and neighbours that name the same one share a row tile
    query_tiles: Int32  # in a row tile: 1, 2 or 4
    row_tiles_per_request: Divisor
    row_tiles: Int32
    row_tiles_per_wave: Int32
    measuring_shift: Int32  # log2 of the lanes that read a row tile's windows together
    blocks_per_wave: Divisor
    sms: Divisor
    whole_shares: Int32  # blocks that take an SM's whole share. The others cut up what is left: see schedule.py.
    stages: Int32
    item_cost: Int32  # the time that it takes to begin a work item, in key tiles


class ScoreParams(NamedTuple):
    """The scorer's run-time arguments. A `Table` in them may hold floats or whole vectors; its strides count bytes."""

    queries: QueryParams
    keys: KeyParams
    windows: Windows
    min_length: Int32  # at least 1. A shorter window needs no scores, and may get some or none.
    max_length: Int32  # likewise for a longer one
    follows_own: Int32  # 1 if the kernel before is one of the same call's: see primitives/dependent_launch.py
    owns_gpu: Int32  # 0 if some SMs are to be left free
    tiling: Tiling


def _storage(config: ScoreConfig) -> Any:
    @cute.struct
    class ScoreStorage:
        arena: vector_aligned(Uint8, config.arena_bytes)
        widening: vector_aligned(Uint8, MX_ENTRIES * MX_ENTRY_BYTES if config.mxfp4 else 0)
        scales: vector_aligned(Int32, config.max_stages * config.tile_keys * config.scale_bytes // 4)
        existing: vector_aligned(Int32, config.max_stages * config.tile_keys)
        weights: vector_aligned(Int32, config.warpgroups * config.width)
        items: vector_aligned(Int32, 4 * config.max_items)
        full: vector_aligned(Int64, config.max_stages)
        empty: vector_aligned(Int64, config.max_stages)
        warp_sums: vector_aligned(Int32, LANES)
        item_count: vector_aligned(Int32, 1)

    return checked_size(ScoreStorage, config.shared_bytes)


@dataclass(frozen=True)
class ScoreShared:
    """A block's shared memory. The arena is shared out at run time, so fewer rows leave room for more stages.

    | key tile 0 | key tile 1 | ... stages ... | query tile 1 | query tile 0 |
    """

    arena: Array
    widening: Array  # the table of mxfp4.py, if the keys need it
    scales: Array  # of each key in the pipeline, or its exponents
    # Whether each key exists, and above that bit a marked key's column.
    existing: Array
    weights: Array  # those of each query tile, on their way to registers
    items: Array  # this block's share of the work
    full: Array  # an mbarrier for each stage, which says that its keys have arrived
    empty: Array  # and one that says that they have been scored
    warp_sums: Array
    item_count: Array


@dataclass(frozen=True)
class ScoreBlock:
    config: ScoreConfig
    shared: ScoreShared
    thread: Int32
    warp: Int32  # the compiler knows that it is the same in all lanes

    @staticmethod
    def current(config: ScoreConfig) -> "ScoreBlock":
        base = warp.opaque(Int32(cute.arch.get_dyn_smem(Uint8, alignment=PATTERN_BYTES).toint()))
        storage = _storage(config)(cute.make_ptr(Uint8, base, AddressSpace.smem, assumed_align=PATTERN_BYTES))
        shared = ScoreShared(**{name: Array.of(getattr(storage, name)) for name in ScoreShared.__annotations__})
        thread = Int32(cute.arch.thread_idx()[0])
        return ScoreBlock(config, shared, thread, warp.uniform(ptx.divide(thread, LANES)))

    @property
    def lane(self) -> Int32:
        return self.thread & (LANES - 1)

    def with_pinned_thread(self) -> "ScoreBlock":
        """Return this block with a thread index from which nothing can be computed ahead of this call."""
        return replace(self, thread=warp.pinned(self.thread))

    def key_tile(self, stage: Int32) -> SwizzledTile:
        config = self.config
        address = self.shared.arena.at(stage * config.key_tile_bytes).address
        return SwizzledTile(address, config.tile_keys, config.stored_key_bytes)

    def scales_of(self, stage: Int32) -> Array:
        """Locate a stage's scales or exponents, with one item for each key."""
        return self.shared.scales.viewed(self.config.scale_bytes).at(stage * self.config.tile_keys)

    def query_tile(self, index: Int32) -> SwizzledTile:
        config = self.config
        size = self.config.query_tile_bytes
        address = self.shared.arena.at(config.arena_bytes - (index + 1) * size).address
        return SwizzledTile(warp.opaque(address), config.width, size // config.width)
