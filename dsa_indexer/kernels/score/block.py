"""A thread's place in its block, and the block's shared memory."""

# mypy: disable-error-code="valid-type"

from dataclasses import dataclass, replace
from typing import Any

import cutlass.cute as cute
from cutlass import AddressSpace, Int32, Int64, Uint8

from dsa_indexer.kernels.primitives import ptx, warp
from dsa_indexer.kernels.primitives.memory import Array, checked_size, vector_aligned
from dsa_indexer.kernels.primitives.warp import LANES
from dsa_indexer.kernels.score.config import ScoreConfig
from dsa_indexer.kernels.score.swizzle import PATTERN_BYTES, Tile


def _storage(config: ScoreConfig) -> Any:
    @cute.struct
    class Storage:
        arena: vector_aligned(Uint8, config.arena_bytes)
        key_info: vector_aligned(Int64, config.max_stages * config.tile_keys)
        weights: vector_aligned(Int32, config.warpgroups * config.width)
        items: vector_aligned(Int32, 4 * config.max_items)
        full: vector_aligned(Int64, config.max_stages)
        empty: vector_aligned(Int64, config.max_stages)
        warp_sums: vector_aligned(Int32, LANES)
        item_count: vector_aligned(Int32, 1)

    return checked_size(Storage, config.shared_bytes)


@dataclass(frozen=True)
class Shared:
    """The arena is shared out at run time, so fewer rows leave room for a deeper ring.

    | key tile 0 | key tile 1 | ... ring ... | query tile 1 | query tile 0 |
    """

    arena: Array
    key_info: Array  # two words for each key in the ring: its scale, and whether its page exists
    weights: Array  # those of each query tile, on their way to registers
    items: Array  # this block's share of the work
    full: Array  # an mbarrier for each stage, which says that its keys have arrived
    empty: Array  # and one that says that they have been scored
    warp_sums: Array
    item_count: Array


@dataclass(frozen=True)
class Block:
    config: ScoreConfig
    shared: Shared
    thread: Int32
    warp: Int32  # the compiler knows that it is the same in all lanes

    @staticmethod
    def current(config: ScoreConfig) -> "Block":
        base = warp.opaque(Int32(cute.arch.get_dyn_smem(Uint8, alignment=PATTERN_BYTES).toint()))
        storage = _storage(config)(cute.make_ptr(Uint8, base, AddressSpace.smem, assumed_align=PATTERN_BYTES))
        shared = Shared(**{name: Array.of(getattr(storage, name)) for name in Shared.__annotations__})
        thread = Int32(cute.arch.thread_idx()[0])
        return Block(config, shared, thread, uniform(ptx.divide(thread, LANES)))

    @property
    def lane(self) -> Int32:
        return self.thread & (LANES - 1)

    def with_pinned_thread(self) -> "Block":
        """Nothing that is derived from the result's thread index can be computed ahead of this call."""
        return replace(self, thread=pinned(self.thread))

    def key_tile(self, stage: Int32) -> Tile:
        config = self.config
        return Tile(self.shared.arena.at(stage * config.key_tile_bytes).address, config.tile_keys, config.key_bytes)

    def query_tile(self, index: Int32) -> Tile:
        config, size = self.config, self.config.query_tile_bytes
        address = self.shared.arena.at(config.arena_bytes - (index + 1) * size).address
        return Tile(warp.opaque(address), config.width, size // config.width)


def uniform(value: Int32) -> Int32:
    """Tells ptxas that all lanes hold the same value. Under a branch on any other, it serialises every wgmma."""
    return Int32(cute.arch.make_warp_uniform(value))


def pinned(value: Any) -> Any:
    """Registers are so short around the products that ptxas (12.9, 13.4) would otherwise compute addresses again for
    every key tile, and would spill what it had hoisted out of the loop over work items."""
    return warp.pinned(value)
