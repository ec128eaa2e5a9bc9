"""Vectors of keys or queries in shared memory, swizzled as TMA writes them and wgmma reads them."""

from dataclasses import dataclass

from cutlass import Int32

from dsa_indexer.kernels.primitives import ptx
from dsa_indexer.kernels.primitives.memory import LINE_BYTES, VECTOR_BYTES, Array

PATTERN_BYTES = 8 * LINE_BYTES  # the swizzle repeats after so many, and a tile starts on them


@dataclass(frozen=True)
class Tile:
    """Rows longer than a line are cut into slabs of a line each. A slab holds its part of every row.

    Within a slab, the 16-byte chunks of each line are permuted, so that a column of them spreads over the banks.
    """

    address: Int32
    rows: int
    row_bytes: int

    @property
    def slab_row_bytes(self) -> int:
        return min(self.row_bytes, LINE_BYTES)

    def offset(self, row: int, byte: int) -> int:
        """Before the swizzle, which wgmma applies itself."""
        slab, within = divmod(byte, self.slab_row_bytes)
        return (slab * self.rows + row) * self.slab_row_bytes + within

    def chunk(self, row: Int32, index: Int32) -> Array:
        """The `index`-th 16 bytes of a row."""
        per_slab = self.slab_row_bytes // VECTOR_BYTES
        line = ptx.divide(row, LINE_BYTES // self.slab_row_bytes)
        slab_row = ptx.divide(index, per_slab) * self.rows + row
        return Array(self.address + slab_row * self.slab_row_bytes, VECTOR_BYTES).at((index ^ line) & (per_slab - 1))
