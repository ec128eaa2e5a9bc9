"""The products of two tiles of vectors, and weighted sums of a tile's vectors, on the tensor cores."""

from collections.abc import Iterable

from cutlass import Float32, Int32, Int64

from dsa_indexer.kernels.primitives import ptx
from dsa_indexer.kernels.primitives.memory import VECTOR_BYTES, Array
from dsa_indexer.kernels.primitives.ptx import BOTH_HALVES
from dsa_indexer.kernels.score.config import FP8, MMA_KEYS, MMA_STEP_BYTES, Mma
from dsa_indexer.kernels.score.heads import WARP_KEYS
from dsa_indexer.kernels.score.tiles import SwizzledTile

_STEP_VECTORS = 16  # that one instruction weights
_WGMMA_SHAPES_AND_TYPES = {FP8: "k32.f32.e4m3.e4m3", "bfloat16": "k16.f32.bf16.bf16", "float16": "k16.f32.f16.f16"}
_SWIZZLE_CODES = {128: 1, 64: 2}

_MMA_SYNC_SHAPES_AND_TYPES = {
    FP8: "k32.row.col.f32.e4m3.e4m3",
    "bfloat16": "k16.row.col.f32.bf16.bf16",
    "float16": "k16.row.col.f32.f16.f16",
}


def multiply(
    mma: Mma, dtype: str, left: SwizzledTile, first: int, right: SwizzledTile, warp: Int32, lane: Int32
) -> list[Float32]:
    """Multiply 64 of the `left` vectors, from `first` on, by all the `right` ones, and return this lane's products.

    A whole warpgroup calls it, of which this is the `warp`-th warp.
    """
    if mma == "wgmma":
        return _multiply_wgmma(dtype, left, first, right)
    # Each lane names one row of one of the four 8 x 16-byte matrices that are loaded together.
    row = first + warp * WARP_KEYS + (lane & 15)
    chunks = range(0, left.row_bytes // VECTOR_BYTES, 2)
    steps = (_load_matrices(left.chunk(row, chunk + (lane >> 4))) for chunk in chunks)
    return _multiply_mma_sync(mma == "mma_sync_widened", dtype, steps, right, lane)


def multiply_held(mma: Mma, dtype: str, steps: list[list[Int32]], right: SwizzledTile, lane: Int32) -> list[Float32]:
    """Do the same for vectors that the lanes hold: four words for each 32 bytes, as `ldmatrix` would give them."""
    if mma != "wgmma":
        return _multiply_mma_sync(mma == "mma_sync_widened", dtype, steps, right, lane)
    count = right.rows // 2
    instructions = []
    operands = list[Int32 | Int64]()
    for step, words in enumerate(steps):
        *held, descriptor = (f"${count + len(operands) + i}" for i in range(5))
        instructions.append(f"{{{', '.join(held)}}}, {descriptor}, {int(step > 0)}, 1, 1")
        operands += [*words, _descriptor(right, 0, step * MMA_STEP_BYTES)]
    return ptx.asm(_wgmma_batch(dtype, count, instructions), [Float32] * count, *operands, volatile=True)


def add_weighted(
    mma: Mma, dtype: str, sums: list[Float32] | None, factors: list[Int32], vectors: SwizzledTile, lane: Int32
) -> list[Float32]:
    """Add to 64 vectors of `sums`, or to 0, all of a tile's 16-bit `vectors`, each times a factor.

    The factors are pairs of the same dtype, and lie in the lanes as the products of `multiply` do. So do the sums.
    """
    if mma == "wgmma":
        return _add_weighted_wgmma(dtype, sums, factors, vectors)
    return _add_weighted_mma_sync(dtype, sums or [Float32(0)] * (vectors.row_bytes // 4), factors, vectors, lane)


# On SM90, a warpgroup multiplies straight from shared memory. Each product is one piece of PTX, so nothing can come
# between an instruction and its wait, which would serialise them all. Meanwhile other warpgroups use their products.
# `cute.gemm` (DSL 4.8) also costs 64-bit arithmetic on the descriptors, and was up to 8% slower on an H100.


def _multiply_wgmma(dtype: str, left: SwizzledTile, first: int, right: SwizzledTile) -> list[Float32]:
    count = right.rows // 2
    as_they_are = "1, 1" if dtype == FP8 else "1, 1, 0, 0"  # neither negated nor transposed
    instructions = []
    descriptors = list[Int64]()
    for offset in range(0, left.row_bytes, MMA_STEP_BYTES):
        operand = count + len(descriptors)
        accumulates = int(offset > 0)
        instructions.append(f"${operand}, ${operand + 1}, {accumulates}, {as_they_are}")
        descriptors += [_descriptor(left, first, offset), _descriptor(right, 0, offset)]
    return ptx.asm(_wgmma_batch(dtype, count, instructions), [Float32] * count, *descriptors, volatile=True)


def _add_weighted_wgmma(
    dtype: str, sums: list[Float32] | None, factors: list[Int32], vectors: SwizzledTile
) -> list[Float32]:
    count = vectors.row_bytes // 4
    instructions = []
    operands = list[Int32 | Int64]()
    for step in range(len(factors) // 4):
        *own_factors, descriptor = (f"${count + len(operands) + i}" for i in range(5))
        accumulates = int(step > 0 or sums is not None)
        instructions.append(f"{{{', '.join(own_factors)}}}, {descriptor}, {accumulates}, 1, 1, 1")  # transposed
        operands += [*factors[4 * step : 4 * step + 4], _descriptor(vectors, _STEP_VECTORS * step, 0, transposed=True)]
    text = _wgmma_batch(dtype, count, instructions)
    return ptx.asm(text, [Float32] * count, *operands, *(sums or []), volatile=True, in_place=sums is not None)


def _wgmma_batch(dtype: str, count: int, instructions: list[str]) -> str:
    """Spell a batch of wgmma on the first `count` registers, from each one's other operands, and the wait for it."""
    name = f"wgmma.mma_async.sync.aligned.m{MMA_KEYS}n{2 * count}{_WGMMA_SHAPES_AND_TYPES[dtype]}"
    sums = ", ".join(f"${i}" for i in range(count))
    batch = "".join(f"{name} {{{sums}}}, {operands};" for operands in instructions)
    return f"wgmma.fence.sync.aligned;{batch}wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"


def _descriptor(tile: SwizzledTile, row: int, byte: int, transposed: bool = False) -> Int64:
    """Build a matrix descriptor: the address, then a word with the stride of groups of 8 rows and the swizzle.

    An instruction on a `transposed` tile crosses its slabs, and takes their stride from above the address.
    """
    low = ptx.shift_right(tile.address, 4) + tile.offset(row, byte) // VECTOR_BYTES
    if transposed:
        low += (tile.rows * tile.slab_row_bytes // VECTOR_BYTES) << 16
    high = (8 * tile.slab_row_bytes // VECTOR_BYTES) | (_SWIZZLE_CODES[tile.slab_row_bytes] << 30)
    return ptx.asm(f"mov.b64 $0, {{$1, {high}}};", [Int64], low)[0]


# On every other GPU, each warp multiplies its 16 vectors through registers. The products land in the same lanes and
# order as wgmma's, so all that follows is the same code.


def _multiply_mma_sync(
    widens: bool, dtype: str, left: Iterable[list[Int32]], right: SwizzledTile, lane: Int32
) -> list[Float32]:
    """Multiply with instructions that each take two chunks of 16 vectors on the left, and of 8 on the right."""
    dtype = "float16" if widens else dtype
    products = [[Float32(0)] * 4] * (right.rows // 8)
    right_row = (lane & 7) + 8 * (lane >> 4)
    right_chunk = (lane >> 3) & 1
    for step, loaded in enumerate(left):
        chunk = 2 * step
        steps = {2 * chunk: widen(loaded[:2]), 2 * chunk + 2: widen(loaded[2:])} if widens else {chunk: loaded}
        for first_chunk, left_words in steps.items():
            for group in range(0, len(products), 2):
                right_words = _load_matrices(right.chunk(8 * group + right_row, first_chunk + right_chunk))
                products[group] = mma_sync(dtype, left_words, right_words[:2], products[group])
                products[group + 1] = mma_sync(dtype, left_words, right_words[2:], products[group + 1])
    return [product for four in products for product in four]


def _add_weighted_mma_sync(
    dtype: str, sums: list[Float32], factors: list[Int32], vectors: SwizzledTile, lane: Int32
) -> list[Float32]:
    by_chunk = [sums[first : first + 4] for first in range(0, len(sums), 4)]
    for step in range(len(factors) // 4):
        own_factors = factors[4 * step : 4 * step + 4]
        for chunk in range(0, len(by_chunk), 2):
            words = _load_matrices(vectors.chunk(_STEP_VECTORS * step + (lane & 15), chunk + (lane >> 4)), ".trans")
            by_chunk[chunk] = mma_sync(dtype, own_factors, words[:2], by_chunk[chunk])
            by_chunk[chunk + 1] = mma_sync(dtype, own_factors, words[2:], by_chunk[chunk + 1])
    return [total for four in by_chunk for total in four]


def widen(words: list[Int32]) -> list[Int32]:
    """Convert FP8 to fp16, exactly: the even bytes of every word, then the odd ones, for keys and queries alike."""
    return [_widen_odd_bytes(word << shift) for shift in (8, 0) for word in words]


def _widen_odd_bytes(word: Int32) -> Int32:
    """Convert a word's two odd bytes from FP8 to fp16, for which SM80 has no instruction.

    With one more exponent bit, the same digits are the value over 2^8.
    """
    sign = word & ptx.as_int32(0x8000 * BOTH_HALVES)
    magnitude = (word & (0x7F00 * BOTH_HALVES)) >> 1
    nan = (magnitude + 0x0080 * BOTH_HALVES) & (0x4000 * BOTH_HALVES)  # only all ones carry into that exponent bit
    two_to_the_8 = 0x5C00
    return ptx.op("mul.rn.f16x2", sign | nan | magnitude, two_to_the_8 * BOTH_HALVES)


def _load_matrices(row: Array, option: str = "") -> list[Int32]:
    text = f"ldmatrix.sync.aligned.m8n8.x4{option}.shared.b16 {{$0, $1, $2, $3}}, [$4];"
    return ptx.asm(text, [Int32] * 4, row.address, volatile=True)


def mma_sync(dtype: str, rows: list[Int32], columns: list[Int32], sums: list[Float32]) -> list[Float32]:
    """Add the products of 16 rows and 8 columns to `sums`, for 32 bytes of each."""
    operands = "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13}"
    text = f"mma.sync.aligned.m16n8{_MMA_SYNC_SHAPES_AND_TYPES[dtype]}.f32 {operands};"
    return ptx.asm(text, [Float32] * 4, *rows, *columns, *sums, volatile=True)
