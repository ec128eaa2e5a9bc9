"""Really compiles the binaries for candidate blocks and for widening, for SM90 and each of COMPILE_ARCHS."""

import itertools

import pytest
from compile_matrix import archs_in, lacks_compiler

from dsa_indexer.jit.ahead import warm_configs
from dsa_indexer.kernels.index.candidate_blocks.config import blocks_configs
from dsa_indexer.kernels.score.config import FP8, WideningConfig
from dsa_indexer.ops.score.launch import score_variants
from scripts import machine_code


def configs_for(arch):
    """The packed scorer is the shortest of registers."""
    return [*blocks_configs(arch, score_variants(FP8, 128, 32, "packed", arch)), WideningConfig(128, arch)]


CONFIGS = [config for arch in dict.fromkeys(["sm_90a", *archs_in("COMPILE_ARCHS")]) for config in configs_for(arch)]


@pytest.fixture(scope="module", autouse=True)
def warmed(cold_cache):
    warm_configs(itertools.filterfalse(lacks_compiler, CONFIGS), progress=False)


@pytest.mark.parametrize("config", CONFIGS, ids=str)
def test_the_machine_code_is_as_planned(config, binary):
    used = machine_code.resources(binary)
    assert used["LOCAL"] == used["STACK"] == 0, f"registers spill to local memory: {used}"
    assert machine_code.find_faults(machine_code.disassemble(binary)) == []
