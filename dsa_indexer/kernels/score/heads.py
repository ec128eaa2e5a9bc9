"""From a warp's products to its scores: which lane holds which heads, and the one order in which they are summed.

The tensor cores give each lane two keys, and for each a quarter of the query tile: its *slots*. The lanes of a quad
have the same keys. We choose where a query vector lies in the tile, and let (row, head) run through the first lane's
slots, then the second's, and so on. With 32 heads and a width of 128, a lane holds a whole row and needs no shuffle.

A score must have the same bits in every variant, so the order is fixed: a *chain* of up to 32 heads is summed first
to last, and the two chains of 64 heads are then added. Shorter chains are 5 to 13% slower on an H100: ptxas then
stops alternating between the ReLU's pipe and the multiplier's.
"""

from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from dsa_indexer.kernels.primitives import ptx
from dsa_indexer.kernels.primitives.memory import Array
from dsa_indexer.kernels.primitives.ptx import f32
from dsa_indexer.kernels.primitives.warp import LANES
from dsa_indexer.kernels.score.block import ScoreBlock
from dsa_indexer.kernels.score.config import MAX_CHAIN, QUAD, WARPGROUP_WARPS, ScoreConfig

WARP_KEYS = 16
_KEY_GAP = LANES // QUAD  # from a lane's first key to its second
_EVERY_QUAD = 0x11111111  # the mask of their first lanes


@dataclass(frozen=True)
class Heads:
    """A lane's part of the products. An *index* numbers the (row, head) pairs of a query tile, row by row."""

    config: ScoreConfig
    lane: Int32
    warp: Int32  # within its warpgroup

    @staticmethod
    def of(block: ScoreBlock) -> "Heads":
        return Heads(block.config, block.lane, block.warp & (WARPGROUP_WARPS - 1))

    @property
    def slots(self) -> int:
        return self.config.width // QUAD

    @property
    def first_index(self) -> Int32:
        """Return the index of this lane's first slot."""
        return (self.lane & (QUAD - 1)) * self.slots

    def index_at(self, position: Int32) -> Int32:
        """Return the index that belongs at a position of the query tile. Of every 8, each lane of a quad gets two."""
        quad_lane = (position >> 1) & (QUAD - 1)
        slot = (position >> 3) * 2 + (position & 1)
        return quad_lane * self.slots + slot

    def weight_place(self, index: Int32) -> Int32:
        """Return where an index's weight lies. The lanes of a quad take turns, so that their loads meet no conflict."""
        slot = index & (self.slots - 1)
        return (slot >> 2) * (4 * QUAD) + ptx.divide(index, self.slots) * 4 + (slot & 3)

    def load_weights(self, weights: Array) -> list[Float32]:
        """Load the weights of this lane's slots."""
        own = weights.at(4 * (self.lane & (QUAD - 1)))
        return [word.bitcast(Float32) for slot in range(0, self.slots, 4) for word in own.load_words(QUAD * slot, 4)]

    @property
    def rows(self) -> list[Int32]:
        """Return the rows of the query tile that this lane scores."""
        first = ptx.divide(self.first_index, self.config.heads)
        return [first + row for row in range(self.config.lane_rows)]

    @property
    def row_lanes(self) -> Int32:
        """Return the mask of the lanes that have the same `rows`."""
        per_quad = self._lanes_per_row
        return Int32(ptx.as_int32(_EVERY_QUAD * (2**per_quad - 1))) << (self.lane & (QUAD - per_quad))

    def sum_over_row(self, value: Int32) -> Int32:
        """Sum a value over the `row_lanes`. Whole warps call it."""
        for distance in (1, 2, 4, 8, 16):
            if not self._lanes_per_row <= distance < QUAD:
                value += cute.arch.shuffle_sync_bfly(value, distance)
        return value

    @property
    def first_key(self) -> Int32:
        """Return the first of a product's 64 keys that this lane scores."""
        key = self.warp * WARP_KEYS + ptx.divide(self.lane, QUAD)
        return key + ptx.choose(self._has_second_chain, _KEY_GAP, 0) if self._two_chains else key

    @property
    def key_offsets(self) -> tuple[int, ...]:
        """List the keys that this lane scores, counted from its `first_key`."""
        return (0,) if self._two_chains else (0, _KEY_GAP)

    def of_own_keys(self, pair: list[Int32]) -> list[Int32]:
        """Pick, from a value for each of the two keys that this lane multiplies, those for its `key_offsets`."""
        return [ptx.choose(self._has_second_chain, pair[1], pair[0])] if self._two_chains else pair

    @property
    def finishes(self) -> Boolean:
        """Say whether this lane ends a chain. The sums of one that only begins a chain mean nothing."""
        return (self.lane & (self._lanes_per_chain - 1)) == self._lanes_per_chain - 1

    def weighted_sums(self, products: list[Float32], weights: list[Float32]) -> list[list[Float32]]:
        """Sum weight * relu(product) over the heads, for each of `key_offsets` and then each of `rows`."""
        terms = []
        for slot, weight in enumerate(weights):
            first = 4 * (slot // 2) + slot % 2  # they come in fours: two slots of the first key, then of the second
            terms.append(([f32("max.NaN", products[i], Float32(0)) for i in (first, first + 2)], weight))
        length = min(self.slots, self.config.heads)
        chains = [_sum_chain(terms[first : first + length]) for first in range(0, self.slots, length)]
        if self._lanes_per_chain == 2:
            # The odd lanes continue the chains that their neighbours began. The even ones do too, to avoid a branch.
            chains = [_sum_chain(terms, [cute.arch.shuffle_sync_bfly(begun, 1) for begun in chains[0]])]
        if not self._two_chains:
            return [list(per_key) for per_key in zip(*chains, strict=True)]
        # Two lanes have a chain each, for both keys. They trade, so that each has both chains for one key.
        first, second = chains[0]
        takes_second = self._has_second_chain
        received = cute.arch.shuffle_sync_bfly(ptx.choose(takes_second, first, second), self._lanes_per_chain)
        return [[f32("add.rn", ptx.choose(takes_second, second, first), received)]]

    @property
    def _lanes_per_chain(self) -> int:
        return max(1, min(self.config.heads, MAX_CHAIN) // self.slots)

    @property
    def _lanes_per_row(self) -> int:
        return max(1, self.config.heads // self.slots)

    @property
    def _two_chains(self) -> bool:
        return self.config.heads > MAX_CHAIN

    @property
    def _has_second_chain(self) -> Boolean:
        return (self.lane & self._lanes_per_chain) != 0


def _sum_chain(terms: list[tuple[list[Float32], Float32]], sums: list[Float32] | None = None) -> list[Float32]:
    """Sum a chain's terms first to last, for both keys side by side, going on from `sums` if given."""
    for pair, weight in terms:
        if sums is None:
            sums = [f32("mul.rn", x, weight) for x in pair]
        else:
            sums = [f32("fma.rn", x, weight, so_far) for x, so_far in zip(pair, sums, strict=True)]
    assert sums is not None
    return sums
