"""The products on every other GPU: each warp multiplies its 16 keys by the query tile, through registers.

They land in the same lanes and order as wgmma's, so all that follows is the same code.
"""

from cutlass import Float32, Int32

from dsa_indexer.kernels.primitives import ptx
from dsa_indexer.kernels.primitives.memory import VECTOR_BYTES, Array
from dsa_indexer.kernels.primitives.ptx import BOTH_HALVES
from dsa_indexer.kernels.score.block import Block
from dsa_indexer.kernels.score.config import FP8
from dsa_indexer.kernels.score.heads import WARP_KEYS, Heads
from dsa_indexer.kernels.score.swizzle import Tile

_SHAPES_AND_TYPES = {
    FP8: "k32.row.col.f32.e4m3.e4m3",
    "bfloat16": "k16.row.col.f32.bf16.bf16",
    "float16": "k16.row.col.f32.f16.f16",
}


def multiply(block: Block, keys: Tile, first_key: int, queries: Tile) -> list[Float32]:
    """This lane's products. An instruction takes two chunks of each of 16 keys and 8 query vectors."""
    config, lane, widens = block.config, block.lane, block.config.mma == "mma_sync_widened"
    dtype, products = "float16" if widens else config.dtype, [[Float32(0)] * 4] * (config.width // 8)
    # Each lane names one row of one of the four 8 x 16-byte matrices that are loaded together.
    key, key_chunk = first_key + Heads.of(block).warp * WARP_KEYS + (lane & 15), lane >> 4
    position, query_chunk = (lane & 7) + 8 * (lane >> 4), (lane >> 3) & 1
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
    """FP8 as fp16, exactly: the even bytes of every word, then the odd ones. Keys and queries get the same order."""
    return [_widen_odd_bytes(word << shift) for shift in (8, 0) for word in words]


def _widen_odd_bytes(word: Int32) -> Int32:
    """SM80 has no instruction for it. With one more exponent bit, the same digits are the value over 2^8."""
    sign, magnitude = word & ptx.as_int32(0x8000 * BOTH_HALVES), (word & 0x7F00 * BOTH_HALVES) >> 1
    nan = (magnitude + 0x0080 * BOTH_HALVES) & 0x4000 * BOTH_HALVES  # only all ones carry into that exponent bit
    two_to_the_8 = 0x5C00
    return ptx.op("mul.rn.f16x2", sign | nan | magnitude, two_to_the_8 * BOTH_HALVES)


def _load_matrices(row: Array) -> list[Int32]:
    text = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [$4];"
    return ptx.asm(text, [Int32] * 4, row.address, volatile=True)


def _mma(dtype: str, keys: list[Int32], queries: list[Int32], sums: list[Float32]) -> list[Float32]:
    operands = "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13}"
    text = f"mma.sync.aligned.m16n8{_SHAPES_AND_TYPES[dtype]}.f32 {operands};"
    return ptx.asm(text, [Float32] * 4, *keys, *queries, *sums, volatile=True)
