"""The selector builds into a kernel that is not top_k, and keeps to its group's barrier there."""

import machine_code
import selector_kernel

from dsa_indexer.jit import cache


def test_two_groups_of_one_block_use_only_their_own_barriers():
    binary = cache.compile_binary(selector_kernel.Config("sm_90a"))
    code = machine_code.disassemble(binary)
    barriers = [instruction.operands for instruction in code if instruction.name == "BAR"]
    assert len(barriers) > 10 and not machine_code.find_faults(code)
    assert all(operands.startswith(("R", "UR")) for operands in barriers), "a fixed barrier would be shared by both"
    assert machine_code.resources(binary)["STACK"] == 0
