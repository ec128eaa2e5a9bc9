"""Really compiles `score`'s kernels, with no GPU, and reads each binary's machine code.

By default it takes one binary for each kind of product. COMPILE_ARCHS="sm_80 sm_90a", or "all", adds the gate's
variants: all of them on SM90, and on each other arch a different few. COMPILE_ALL takes every model's.
"""

import itertools

import pytest
from compile_matrix import archs_in, assert_fits, lacks_compiler

from dsa_indexer.gate.cases.score.suite import EVERY_FAMILY, FAMILIES, SCORE_SUITE
from dsa_indexer.jit import cache, key, store
from dsa_indexer.jit.ahead import warm_configs
from dsa_indexer.kernels.archs import ARCHS
from dsa_indexer.kernels.score.config import FP8, MXFP4
from dsa_indexer.ops.score.launch import gathering_variant, score_variants
from scripts import machine_code

WGMMA_STEP_BYTES = 32
STRIDE = 7  # with it each arch gets every layout and dtype, as a test below checks


def variants_of(families, arch):
    return [config for family in families for config in family.configs(arch)]


def spread_on(arch):
    configs = variants_of(FAMILIES, arch)
    return configs if arch == "sm_90a" else configs[list(ARCHS).index(arch) % STRIDE :: STRIDE]


SAMPLE = [
    score_variants(FP8, 128, 64, "packed", "sm_90a")[-1],  # the shortest of registers
    score_variants(FP8, 128, 32, "small_pages", "sm_80")[0],
    score_variants("bfloat16", 128, 4, "paged", "sm_120a")[0],
    gathering_variant("bfloat16", 128, 64, "paged", "sm_90a"),
    score_variants(MXFP4, 128, 32, "paged", "sm_90a")[-1],
]
SPREAD = [config for arch in archs_in("COMPILE_ARCHS") for config in spread_on(arch)]
EVERYTHING = [config for arch in archs_in("COMPILE_ALL") for config in variants_of(EVERY_FAMILY, arch)]
CONFIGS = list(dict.fromkeys(SAMPLE + SPREAD + EVERYTHING))


@pytest.fixture(scope="module", autouse=True)
def warmed(cold_cache):
    warm_configs(itertools.filterfalse(lacks_compiler, CONFIGS), progress=False)


@pytest.mark.parametrize("config", CONFIGS, ids=str)
def test_the_machine_code_is_as_planned(config, binary):
    assert_fits(config, binary, blocks_per_sm=1)
    code = machine_code.disassemble(binary)
    assert machine_code.find_faults(code) == []
    whole_products = {config.key_bytes // WGMMA_STEP_BYTES} if config.arch == "sm_90a" else set()
    assert set(machine_code.wgmma_batches(code)) == whole_products, "wgmma is missing or serialised"


def test_the_spread_gives_each_arch_every_layout_and_dtype():
    for arch in ARCHS:
        assert len({config.layout for config in spread_on(arch)}) == 3, arch
        assert len({config.dtype for config in spread_on(arch)}) == 3, arch


def test_a_warmed_binary_loads_without_a_compile():
    assert callable(cache.load(SAMPLE[0]))


def test_the_gate_points_the_sanitizers_at_this_kernel():
    code = machine_code.disassemble(store.read(key.entry_name(SAMPLE[0])))
    names = [" ".join(instruction.labels) for instruction in code if instruction.begins_a_kernel]
    assert [SCORE_SUITE.kernel_name in name for name in names] == [True]
