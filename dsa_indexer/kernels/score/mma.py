"""The products of a key tile and a query tile, on the tensor cores."""

from cutlass import Float32, Int32, Int64

from dsa_indexer.kernels.primitives import ptx
from dsa_indexer.kernels.primitives.memory import VECTOR_BYTES, Array
from dsa_indexer.kernels.primitives.ptx import BOTH_HALVES
from dsa_indexer.kernels.score.block import ScoreBlock
from dsa_indexer.kernels.score.config import FP8, MMA_KEYS
from dsa_indexer.kernels.score.heads import WARP_KEYS, Heads
from dsa_indexer.kernels.score.tiles import SwizzledTile

_STEP_BYTES = 32  # of each vector, for one instruction
_WGMMA_SHAPES_AND_TYPES = {FP8: "k32.f32.e4m3.e4m3", "bfloat16": "k16.f32.bf16.bf16", "float16": "k16.f32.f16.f16"}
_SWIZZLE_CODES = {128: 1, 64: 2}

_MMA_SYNC_SHAPES_AND_TYPES = {
    FP8: "k32.row.col.f32.e4m3.e4m3",
    "bfloat16": "k16.row.col.f32.bf16.bf16",
    "float16": "k16.row.col.f32.f16.f16",
}


# On SM90, a warpgroup multiplies 64 keys by a query tile, both straight from shared memory.


def multiply_wgmma(block: ScoreBlock, keys: SwizzledTile, first_key: int, queries: SwizzledTile) -> list[Float32]:
    """Multiply with wgmma, and return this lane's products once they are done. Meanwhile other warpgroups sum theirs.

    It is one piece of PTX, so nothing can come between an instruction and its wait, which would serialise them all.
    `cute.gemm` (DSL 4.8) also costs 64-bit arithmetic on the descriptors, and was up to 8% slower on an H100.
    """
    config = block.config
    count = config.width // 2
    offsets = range(0, config.key_bytes, _STEP_BYTES)
    name = f"wgmma.mma_async.sync.aligned.m{MMA_KEYS}n{config.width}{_WGMMA_SHAPES_AND_TYPES[config.dtype]}"
    products = ", ".join(f"${i}" for i in range(count))
    as_they_are = "1, 1" if config.dtype == FP8 else "1, 1, 0, 0"  # neither negated nor transposed
    text = "wgmma.fence.sync.aligned;"
    descriptors = list[Int64]()
    for offset in offsets:
        operand = count + len(descriptors)
        accumulates = int(offset > 0)
        text += f"{name} {{{products}}}, ${operand}, ${operand + 1}, {accumulates}, {as_they_are};"
        descriptors += [_descriptor(keys, first_key, offset), _descriptor(queries, 0, offset)]
    text += "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
    return ptx.asm(text, [Float32] * count, *descriptors, volatile=True)


def _descriptor(tile: SwizzledTile, row: int, byte: int) -> Int64:
    """Build a matrix descriptor: the address, then a word with the stride of groups of 8 rows and the swizzle."""
    low = ptx.shift_right(tile.address, 4) + tile.offset(row, byte) // VECTOR_BYTES
    high = (8 * tile.slab_row_bytes // VECTOR_BYTES) | (_SWIZZLE_CODES[tile.slab_row_bytes] << 30)
    return ptx.asm(f"mov.b64 $0, {{$1, {high}}};", [Int64], low)[0]


# On every other GPU, each warp multiplies its 16 keys by the query tile, through registers. The products land in the
# same lanes and order as wgmma's, so all that follows is the same code.


def multiply_mma_sync(block: ScoreBlock, keys: SwizzledTile, first_key: int, queries: SwizzledTile) -> list[Float32]:
    """Multiply with mma.sync, and return this lane's products.

    An instruction takes two chunks of each of 16 keys and 8 query vectors.
    """
    config = block.config
    lane = block.lane
    widens = block.config.mma == "mma_sync_widened"
    dtype = "float16" if widens else config.dtype
    products = [[Float32(0)] * 4] * (config.width // 8)
    # Each lane names one row of one of the four 8 x 16-byte matrices that are loaded together.
    key = first_key + Heads.of(block).warp * WARP_KEYS + (lane & 15)
    key_chunk = lane >> 4
    position = (lane & 7) + 8 * (lane >> 4)
    query_chunk = (lane >> 3) & 1
    for chunk in range(0, config.key_bytes // VECTOR_BYTES, 2):
        loaded = _load_matrices(keys.chunk(key, chunk + key_chunk))
        steps = {2 * chunk: widen(loaded[:2]), 2 * chunk + 2: widen(loaded[2:])} if widens else {chunk: loaded}
        for first_chunk, key_words in steps.items():
            for group in range(0, len(products), 2):
                query_words = _load_matrices(queries.chunk(8 * group + position, first_chunk + query_chunk))
                products[group] = _mma(dtype, key_words, query_words[:2], products[group])
                products[group + 1] = _mma(dtype, key_words, query_words[2:], products[group + 1])
    return [product for four in products for product in four]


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


def _load_matrices(row: Array) -> list[Int32]:
    text = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [$4];"
    return ptx.asm(text, [Int32] * 4, row.address, volatile=True)


def _mma(dtype: str, keys: list[Int32], queries: list[Int32], sums: list[Float32]) -> list[Float32]:
    operands = "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13}"
    text = f"mma.sync.aligned.m16n8{_MMA_SYNC_SHAPES_AND_TYPES[dtype]}.f32 {operands};"
    return ptx.asm(text, [Float32] * 4, *keys, *queries, *sums, volatile=True)
