"""The host function of a binary. Its flat list of arguments is what launch.py passes."""

import inspect
from typing import Any

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64

from dsa_indexer.kernels import kernel
from dsa_indexer.kernels.arguments import Inputs, Outputs, Table, make_divisor
from dsa_indexer.ops.top_k.plan import Config


@cute.jit
def launch(
    config: cutlass.Constexpr[Config],
    stream: CUstream,
    scores: cute.Tensor,
    teams: Int32, team_size: Int32, scratch: Int64,
    k: Int32, compress_ratio: Int32, tie_flip: Int32, deterministic: Int32,
    indices: Int64, indices_stride: Int64,
    lens: Int64, lens_stride: Int64, lens_draft_stride: Int64, lens_bytes: Int32,
    rows_per_length: Int32, stagger: Int32,
    values: Int64, values_stride: Int64, counts: Int64,
    starts: Int64, starts_stride: Int64, starts_bytes: Int32,
    offsets: Int64, offsets_stride: Int64, offsets_bytes: Int32,
    pages: Int64, pages_stride: Int64, pages_bytes: Int32,
    rows_per_request: Int32, page_size: Int32, covered: Int32,
) -> None:  # fmt: skip
    """Strides count elements here. An absent tensor has an address and an item size of 0."""
    address, row_stride = Int64(scores.iterator.toint()), Int64(scores.stride[0]) * config.item_bytes
    rows, cols = scores.shape
    plain_inputs = (lens_bytes == 4) & (rows_per_length == 1) & (compress_ratio == 1) & (starts_bytes == 0)
    whole_vectors = (indices & 15 == 0) & (indices_stride & 3 == 0) & (k & 3 == 0)
    plain_outputs = whole_vectors & (values | counts == 0) & (offsets_bytes | page_size == 0)
    plain_pages = whole_vectors & (pages_bytes == 4) & (page_size & (page_size - 1) == 0)
    inputs = Inputs(
        address, row_stride, Int32(rows), Int32(cols), k, Int32(plain_inputs),
        _table(lens, lens_stride, lens_draft_stride, lens_bytes), make_divisor(rows_per_length), stagger,
        compress_ratio, _table(starts, starts_stride, 0, starts_bytes), tie_flip, deterministic, scratch,
    )  # fmt: skip
    outputs = Outputs(
        indices, indices_stride * 4, Int32(plain_outputs), Int32(plain_pages),
        values, values_stride * config.item_bytes, counts,
        _table(offsets, offsets_stride, 0, offsets_bytes), _table(pages, pages_stride, 1, pages_bytes),
        make_divisor(rows_per_request), make_divisor(page_size), covered,
    )  # fmt: skip
    kernel.top_k(config, inputs, outputs).launch(
        grid=[team_size, teams, 1] if cutlass.const_expr(config.clustered) else [teams, 1, 1],
        block=[config.threads, 1, 1],
        cluster=[team_size, 1, 1] if cutlass.const_expr(config.clustered) else None,
        smem=config.shared_bytes,
        min_blocks_per_mp=config.blocks_per_sm,
        preferred_smem_carveout=100,
        use_pdl=config.limits.has_sm90_instructions,
        stream=stream,
    )


def example_arguments(config: Config) -> tuple[Any, ...]:
    """Stand-ins for what follows `stream`, from which the compiler takes the types."""
    dtype = {"float32": cutlass.Float32, "bfloat16": cutlass.BFloat16, "float16": cutlass.Float16}[config.dtype]
    shape, strides = (cute.sym_int64(), cute.sym_int64()), (cute.sym_int64(), cute.sym_int64())
    scores = cute.runtime.make_fake_tensor(dtype, shape, strides, assumed_align=config.item_bytes)
    _, _, _, *scalars = inspect.signature(launch).parameters.values()
    return scores, *(scalar.annotation(0) for scalar in scalars)


def _table(address: Int64, row_stride: Int64, column_stride: Int64 | int, item_bytes: Int32) -> Table:
    return Table(address, row_stride * Int64(item_bytes), column_stride * Int64(item_bytes), item_bytes)
