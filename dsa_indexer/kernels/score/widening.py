"""A binary that turns MXFP4 vectors into FP8 ones in memory, as mxfp4.py does in registers. A thread takes one group.

It serves FP4 queries, and keys that so many rows read that widening them once is quicker.
"""

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64

from dsa_indexer.kernels.primitives import ptx, tables
from dsa_indexer.kernels.primitives.ffi import Argument, Reader
from dsa_indexer.kernels.primitives.memory import VECTOR_BYTES, Array
from dsa_indexer.kernels.primitives.tables import Table
from dsa_indexer.kernels.score import mxfp4
from dsa_indexer.kernels.score.config import FP8, MX_GROUP_ITEMS, MXFP4, WideningConfig
from dsa_indexer.kernels.score.entry import read_keys
from dsa_indexer.kernels.score.tiles import DTYPES

_THREADS = 256


def first_tensor(config: WideningConfig) -> cute.Tensor:
    """Describe the FP8 vectors, for tvm-ffi to check."""
    shape = (cute.sym_int64(), config.dim)
    return cute.runtime.make_fake_tensor(DTYPES[FP8], shape, (config.dim, 1), assumed_align=VECTOR_BYTES)


@cute.jit
def launch(
    config: cutlass.Constexpr[WideningConfig],
    stream: CUstream,
    out: cute.Tensor,
    out_scales: Argument,
    codes: Argument,
    exponents: Argument,
    factors: Argument,
    device: Int32,
) -> None:
    """Fill `out`, and `out_scales` with each vector's scale, times its entry of `factors` if there are any."""
    reader = Reader(device)
    address = Int64(out.iterator.toint())
    of_codes, of_exponents, _, count = read_keys(reader, MXFP4, config.dim, False, codes, exponents, address)
    scales, given = (reader.tensor(each, ["float32"]) for each in (out_scales, factors))
    reader.require((count == out.shape[0]) & scales.has_shape(count) & (count >= 1) & (count * config.dim < 2**35))
    reader.require(given.has_shape(count), when=given.present)
    reader.refuse_unless_valid()
    groups = Int32(count) * (config.dim // MX_GROUP_ITEMS)
    kernel = widen(config, groups, of_codes, of_exponents, tables.table_of(given), address, tables.table_of(scales))
    kernel.launch(grid=[(groups - 1) // _THREADS + 1, 1, 1], block=[_THREADS, 1, 1], stream=stream)


@cute.kernel
def widen(
    config: cutlass.Constexpr[WideningConfig],
    groups: Int32,
    codes: Table,
    exponents: Table,
    factors: Table,
    out: Int64,
    scales: Table,
) -> None:
    number = Int32(cute.arch.block_idx()[0]) * _THREADS + cute.arch.thread_idx()[0]
    if number < groups:
        _widen_group(config.dim // MX_GROUP_ITEMS, number, codes, exponents, factors, out, scales)


def _widen_group(
    per_vector: int, number: Int32, codes: Table, exponents: Table, factors: Table, out: Int64, scales: Table
) -> None:
    vector = ptx.divide(number, per_vector)
    group = number & (per_vector - 1)
    packed = tables.entry(codes, Int32(0), vector).viewed(VECTOR_BYTES).load_words(group, 4)
    of_vector = tables.entry(exponents, Int32(0), vector).viewed(1)
    has_factor = factors.item_bytes != 0
    factor = tables.entry(factors, vector).load(when=has_factor)
    top = cutlass.max(*(of_vector.load(i) for i in range(per_vector)))
    negatives = mxfp4.negatives_below(top - of_vector.load(group))
    wide = [mxfp4.widen_four(half, negatives) for word in packed for half in (word, ptx.shift_right(word, 16))]
    Array(out, MX_GROUP_ITEMS, "global").store_words(number, wide)
    scale = mxfp4.scale_bits(top)
    scaled = ptx.f32("mul.rn", factor.bitcast(Float32), scale.bitcast(Float32)).bitcast(Int32)
    tables.entry(scales, vector).store(0, ptx.choose(has_factor, scaled, scale), when=group == 0)
