"""The reader of machine code tells a batch of wgmma from one that ptxas has serialised."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
import pytest
from cutlass import Int32, Int64

from dsa_indexer.jit import cache
from dsa_indexer.kernels.primitives import ptx
from dsa_indexer.kernels.primitives.memory import Array
from scripts import machine_code

PRODUCT = "wgmma.mma_async.sync.aligned.m64n8k32.s32.s8.s8 {{$0, $1, $2, $3}}, $4, $5, {accumulates};"


@dataclass(frozen=True)
class Config:
    between: str  # the PTX between two products
    arch: str = "sm_90a"
    entry: str = __name__


@cute.kernel
def two_products(between: cutlass.Constexpr[str], out: Int64, a: Int64, b: Int64):
    text = f"wgmma.fence.sync.aligned; {PRODUCT.format(accumulates=0)} {between} {PRODUCT.format(accumulates=1)}"
    text += "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
    Array(out, 4, "global").store_words(0, ptx.asm(text, [Int32] * 4, a, b, volatile=True))


@cute.jit
def launch(config: cutlass.Constexpr[Config], stream, out: cute.Tensor, a: Int64, b: Int64):
    two_products(config.between, Int64(out.iterator.toint()), a, b).launch(
        grid=[1, 1, 1], block=[128, 1, 1], stream=stream
    )


def first_tensor(config):
    return cute.runtime.make_fake_tensor(Int32, (4,), (1,))


@pytest.mark.parametrize(
    ("between", "batches"), [("", [2]), ("add.s32 $0, $0, 1;", [1, 1])], ids=["back to back", "a sum is touched"]
)
def test_batches_are_counted(between, batches):
    assert machine_code.wgmma_batches(machine_code.disassemble(cache.compile_binary(Config(between)))) == batches
