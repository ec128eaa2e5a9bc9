"""Vectors of keys or queries in shared memory, swizzled as TMA writes them and wgmma reads them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64
from cutlass.cute.nvgpu import cpasync, warpgroup

from dsa_indexer.kernels.primitives import ptx, warp
from dsa_indexer.kernels.primitives.memory import LINE_BYTES, VECTOR_BYTES, Array
from dsa_indexer.kernels.primitives.tables import Table
from dsa_indexer.kernels.primitives.warp import LANES
from dsa_indexer.kernels.score.config import FP8, KEY_ITEM_BYTES, PART_KEYS, ScoreConfig

PATTERN_BYTES = 8 * LINE_BYTES  # the swizzle repeats after so many, and a tile starts on them

# What `createpolicy` gives for a whole access, as the constants that CUTLASS passes to TMA.
EVICT_NORMAL, EVICT_FIRST = 0x1000000000000000, 0x12F0000000000000

_MOST_UNROLLED_COPIES = 16  # ptxas fetches all their addresses first, and with more it spills
DTYPES = {FP8: cutlass.Float8E4M3FN, "bfloat16": cutlass.BFloat16, "float16": cutlass.Float16}


@dataclass(frozen=True)
class SwizzledTile:
    """A tile whose rows, if longer than a line, are cut into slabs of a line each. A slab holds its part of every row.

    Within a slab, the 16-byte chunks of each line are permuted, so that a column of them spreads over the banks.
    """

    address: Int32
    rows: int
    row_bytes: int

    @property
    def slab_row_bytes(self) -> int:
        return min(self.row_bytes, LINE_BYTES)

    def offset(self, row: int, byte: int) -> int:
        """Return the offset of a row's byte before the swizzle, which wgmma applies itself."""
        slab, within = divmod(byte, self.slab_row_bytes)
        return (slab * self.rows + row) * self.slab_row_bytes + within

    def slabs_from(self, first_byte: Int32, row_bytes: int) -> "SwizzledTile":
        """Return the tile that has only some whole slabs of each row."""
        return (
            self
            if row_bytes == self.row_bytes
            else SwizzledTile(self.address + first_byte * self.rows, self.rows, row_bytes)
        )

    def chunk(self, row: Int32, index: Int32) -> Array:
        """Locate the `index`-th 16 bytes of a row."""
        per_slab = self.slab_row_bytes // VECTOR_BYTES
        line = ptx.divide(row, LINE_BYTES // self.slab_row_bytes)
        slab_row = ptx.divide(index, per_slab) * self.rows + row
        return Array(self.address + slab_row * self.slab_row_bytes, VECTOR_BYTES).at((index ^ line) & (per_slab - 1))

    def later_chunk(self, first_chunk: Array, index: int) -> Array:
        """Locate a row's `index`-th chunk from its first, or from the same place within it."""
        slab, within = divmod(index * VECTOR_BYTES, self.slab_row_bytes)
        return Array((first_chunk.address ^ within) + slab * self.rows * self.slab_row_bytes, VECTOR_BYTES)

    def later_row(self, chunk: Array, rows: int) -> Array:
        """Locate a `chunk` of a row that begins a swizzle pattern, so many `rows` further on."""
        line = rows * self.slab_row_bytes // LINE_BYTES % (self.slab_row_bytes // VECTOR_BYTES)
        return Array((chunk.address ^ (line * VECTOR_BYTES)) + rows * self.slab_row_bytes, VECTOR_BYTES)


def gather_vectors(
    tile: SwizzledTile,
    first: Int32 | int,
    address: Int64,
    exists: Boolean,
    count: int = LANES,
    zeros: bool = False,
) -> None:
    """Start copying into a tile, from its vector `first` on, the vectors that the lanes have located. A warp calls it.

    Neighbouring lanes share each vector's chunks, and take their own vectors in turn, so every offset is a constant.
    Only the first `count` lanes have a vector. One that does not exist is left as it is, or becomes `zeros`.
    """
    chunks = tile.row_bytes // VECTOR_BYTES
    lane = Int32(cute.arch.lane_idx())
    steps = count * chunks // LANES
    own_first = ptx.divide(lane, chunks) * steps
    chunk = lane & (chunks - 1)
    marked = ptx.choose(exists, address, Int64(-1))
    if count < LANES:
        marked = warp.read_lane(marked, own_first + chunk)

    def copy(first_step: Int32 | int) -> None:
        own_row = first + own_first + first_step
        own = tile.chunk(own_row, chunk)
        for step in range(min(steps, _MOST_UNROLLED_COPIES)):
            located = warp.read_in_segment(marked, first_step + step, chunks)
            source = Array(located, VECTOR_BYTES, "global").at(chunk)
            target = tile.later_row(own, step) if steps % 8 == 0 else tile.chunk(own_row + step, chunk)
            if zeros:
                target.fetch_or_zero(source, Int32(located >> 32) >= 0)
            else:
                target.fetch_vector(source, when=Int32(located >> 32) >= 0)

    if steps > _MOST_UNROLLED_COPIES:
        _in_batches(copy, steps)
    else:
        copy(0)


@cute.jit
def _in_batches(copy: cutlass.Constexpr, steps: cutlass.Constexpr[int]) -> None:
    for first_step in cutlass.range(0, steps, _MOST_UNROLLED_COPIES, unroll=1):
        copy(first_step)


# TMA copies a *box* of keys with one instruction for each slab. Keys past the tensor's bounds arrive as zeros.


class _BoxMap(NamedTuple):
    atom: Any
    tensor: Any


class KeyMap(NamedTuple):
    """The keys as TMA sees them: [keys per page, dim, pages]. A map's box has a fixed size."""

    tiles: _BoxMap
    parts: _BoxMap | None  # for pages that are shorter than a tile


def map_keys(config: ScoreConfig, vectors: Table, pages: Int32, page_size: Int32) -> KeyMap | None:
    """Build the TMA descriptors of the keys' `vectors`, if the variant uses any. It runs in the host function."""
    if not config.uses_tma:
        return None
    item_bytes = KEY_ITEM_BYTES[config.dtype]
    pointer = cute.make_ptr(
        DTYPES[config.dtype], vectors.address, cutlass.AddressSpace.gmem, assumed_align=VECTOR_BYTES
    )
    shape = (page_size, config.stored_key_bytes // item_bytes, cutlass.max(pages, 1))  # a map may not be empty
    strides = (vectors.column_stride // item_bytes, 1, vectors.row_stride // item_bytes)
    tensor = cute.make_tensor(pointer, cute.make_layout(shape, stride=strides))

    def mapped(keys: int) -> _BoxMap:
        copy = cpasync.CopyBulkTensorTileG2SOp()
        return _BoxMap(*cpasync.make_tiled_tma_atom(copy, tensor, _box_layout(config, keys), _box(config, keys)))

    return KeyMap(mapped(config.tile_keys), mapped(PART_KEYS) if config.paged else None)


def prefetch(key_map: KeyMap) -> None:
    """Start loading the descriptors."""
    for boxes in filter(None, key_map):
        cpasync.prefetch_descriptor(boxes.atom)


def fetch_with_tma(
    config: ScoreConfig,
    key_map: KeyMap,
    page: Int32,
    key: Int32,
    target: SwizzledTile,
    barrier: Array,
    policy: Int64,
    part: int | None = None,
) -> None:
    """Start copying a tile, or one `part` of it, from a `key` of a `page` on. A whole warp calls it alike."""
    keys, boxes = (config.tile_keys, key_map.tiles) if part is None else (PART_KEYS, key_map.parts)
    assert boxes
    dtype = DTYPES[config.dtype]
    layout = _box_layout(config, keys)
    shared = cutlass.AddressSpace.smem
    barrier_pointer = cute.make_ptr(Int64, barrier.address, shared, assumed_align=8)
    for slab, first_byte in enumerate(range(0, target.row_bytes, target.slab_row_bytes)):
        address = target.address + target.offset((part or 0) * keys, first_byte)
        pointer = cute.make_ptr(dtype, address, shared, assumed_align=8 * target.slab_row_bytes)
        rows = cute.make_tensor(cute.recast_ptr(pointer, layout.inner, dtype), layout.outer)
        box = cute.local_tile(boxes.tensor, _box(config, keys), (ptx.divide(key, keys), slab, page))
        rows, box = cpasync.tma_partition(
            boxes.atom, 0, cute.make_layout(1), cute.group_modes(rows, 0, 2), cute.group_modes(box, 0, 2)
        )
        cute.copy(boxes.atom, box, rows, tma_bar_ptr=barrier_pointer, cache_policy=policy)


def _box_layout(config: ScoreConfig, keys: int) -> Any:
    """Describe a box's swizzle in CuTe's terms."""
    kinds = warpgroup.SmemLayoutAtomKind
    kind = {32: kinds.K_SW32, 64: kinds.K_SW64}.get(config.stored_key_bytes, kinds.K_SW128)
    atom = warpgroup.make_smem_layout_atom(kind, DTYPES[config.dtype])
    return cute.tile_to_shape(atom, _box(config, keys), order=(0, 1))


def _box(config: ScoreConfig, keys: int) -> tuple[int, int]:
    """Return the shape of one slab of so many keys. TMA takes each pair of MXFP4 items for one of FP8."""
    return keys, min(config.stored_key_bytes, LINE_BYTES) // KEY_ITEM_BYTES[config.dtype]
