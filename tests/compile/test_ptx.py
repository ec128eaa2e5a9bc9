"""Inline PTX, as the compiler sees it."""

import re

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64

from dsa_indexer.kernels.primitives.memory import Array


@cute.kernel
def follow_links(start: Int64, hops: Int32):
    """Each load's address dies with the load, which tempts the compiler to put the result in its register."""
    address = start
    for hop in cutlass.range(hops, unroll=1):
        address = Array(address, 8, "global").load(when=hop != 5)
    Array(start, 8, "global").store(0, address)


@cute.jit
def launch_follow_links(start: Int64, hops: Int32):
    follow_links(start, hops).launch(grid=[1, 1, 1], block=[1, 1, 1])


def test_a_result_never_shares_a_register_with_an_operand(tmp_path):
    options = f"--gpu-arch sm_90a --keep-ptx --dump-dir {tmp_path}"
    cute.compile(launch_follow_links, Int64(0), Int32(0), options=options)
    (listing,) = tmp_path.glob("*.ptx")
    ((result, address),) = re.findall(r"ld\.global\.u64 (%\w+), \[(%\w+)\]", listing.read_text())
    assert result != address, "the result is zeroed before the load, which would then read address 0"
