"""The products on SM90: a warpgroup multiplies 64 keys by a query tile, both straight from shared memory."""

from cutlass import Float32, Int64

from dsa_indexer.kernels.primitives import ptx
from dsa_indexer.kernels.primitives.memory import VECTOR_BYTES
from dsa_indexer.kernels.score.block import Block
from dsa_indexer.kernels.score.config import FP8, MMA_KEYS
from dsa_indexer.kernels.score.swizzle import Tile

_STEP_BYTES = 32  # of each vector, for one instruction
_SHAPES_AND_TYPES = {FP8: "k32.f32.e4m3.e4m3", "bfloat16": "k16.f32.bf16.bf16", "float16": "k16.f32.f16.f16"}
_SWIZZLE_CODES = {128: 1, 64: 2}


def multiply(block: Block, keys: Tile, first_key: int, queries: Tile) -> list[Float32]:
    """This lane's products, once they are done. Meanwhile the other warpgroups sum theirs.

    It is one piece of PTX, so nothing can come between an instruction and its wait, which would serialise them all.
    `cute.gemm` (DSL 4.8) also costs 64-bit arithmetic on the descriptors, and was up to 8% slower on an H100.
    """
    config = block.config
    count, offsets = config.width // 2, range(0, config.key_bytes, _STEP_BYTES)
    name = f"wgmma.mma_async.sync.aligned.m{MMA_KEYS}n{config.width}{_SHAPES_AND_TYPES[config.dtype]}"
    products = ", ".join(f"${i}" for i in range(count))
    as_they_are = "1, 1" if config.dtype == FP8 else "1, 1, 0, 0"  # neither negated nor transposed
    text, descriptors = "wgmma.fence.sync.aligned;", list[Int64]()
    for offset in offsets:
        operand, accumulates = count + len(descriptors), int(offset > 0)
        text += f"{name} {{{products}}}, ${operand}, ${operand + 1}, {accumulates}, {as_they_are};"
        descriptors += [_descriptor(keys, first_key, offset), _descriptor(queries, 0, offset)]
    text += "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
    return ptx.asm(text, [Float32] * count, *descriptors, volatile=True)


def _descriptor(tile: Tile, row: int, byte: int) -> Int64:
    """The low word is the address. The high word has the distance between groups of 8 rows, and the swizzle."""
    low = ptx.shift_right(tile.address, 4) + tile.offset(row, byte) // VECTOR_BYTES
    high = 8 * tile.slab_row_bytes // VECTOR_BYTES | _SWIZZLE_CODES[tile.slab_row_bytes] << 30
    return ptx.asm(f"mov.b64 $0, {{$1, {high}}};", [Int64], low)[0]
