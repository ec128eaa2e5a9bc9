"""Really compiles `top_k`'s kernel, with no GPU, and reads each binary's machine code.

By default it takes a sample of four. COMPILE_ARCHS="sm_80 sm_90a", or "all", spreads the kinds,
dtypes and buckets of k over those archs. COMPILE_ALL likewise takes every variant.
"""

import itertools
import re
import shutil
import subprocess
from collections import Counter, defaultdict

import pytest
from compile_matrix import archs_in, assert_fits, lacks_compiler

from dsa_indexer.gate.cases import SUITES
from dsa_indexer.jit import cache, key, store
from dsa_indexer.jit.ahead import warm_configs
from dsa_indexer.kernels.archs import ARCHS
from dsa_indexer.kernels.top_k.config import ITEM_BYTES
from dsa_indexer.ops.top_k.launch import shrunken_top_k, top_k_variants
from scripts import machine_code

KS = (512, 1024, 2048, 4096)


def every_variant(arch):
    return [config for k in KS for dtype in ITEM_BYTES for config in top_k_variants(dtype, k, arch)]


def spread_over(archs):
    """The archs take the kinds in turn, each with the dtype and the k that have come least often.

    sm_80, which is the shortest of registers, and sm_90a get every kind.
    """
    seen, chosen = Counter(), []

    def traits(config):
        return [(config.threads, config.clustered, config.dtype, config.max_k), (config.dtype, config.max_k)]

    for turn, arch in enumerate(archs):
        kinds = defaultdict(list)
        for config in every_variant(arch):
            kinds[config.threads, config.clustered].append(config)
        every_kind = list(kinds.values())
        for configs in every_kind if arch in ("sm_80", "sm_90a") else [every_kind[turn % len(every_kind)]]:
            # The largest k first, since small blocks lack it.
            chosen.append(min(reversed(configs), key=lambda config: [seen[trait] for trait in traits(config)]))
            seen.update(traits(chosen[-1]))
    return chosen


SAMPLE = [
    top_k_variants("float32", 512, "sm_90a")[0],
    top_k_variants("bfloat16", 2048, "sm_90a")[-1],  # CUDA 12.9 has miscompiled this one
    top_k_variants("bfloat16", 2048, "sm_100a")[-1],
    top_k_variants("bfloat16", 1024, "sm_80")[0],
]
SPREAD = spread_over(archs_in("COMPILE_ARCHS"))
EVERYTHING = [config for arch in archs_in("COMPILE_ALL") for config in every_variant(arch)]
CONFIGS = list(dict.fromkeys(SAMPLE + SPREAD + EVERYTHING))
SHRUNKEN = shrunken_top_k(SAMPLE[-1])


@pytest.fixture(scope="module", autouse=True)
def warmed(cold_cache):
    warm_configs([*itertools.filterfalse(lacks_compiler, CONFIGS), SHRUNKEN], progress=False)


@pytest.mark.parametrize("config", CONFIGS, ids=str)
def test_the_binary_fits_the_planned_occupancy(config, binary):
    assert_fits(config, binary, config.blocks_per_sm)


@pytest.mark.parametrize("config", [*CONFIGS, SHRUNKEN], ids=str)
def test_the_machine_code_has_no_known_miscompile(config, binary):
    code = machine_code.disassemble(binary)
    assert machine_code.find_faults(code) == []
    if config.arch == "sm_90a":
        # Unsure that warps stay together, ptxas guards every collective and keeps uniform values in scarce registers.
        assert "BRA.DIV" not in {each.opcode for each in code}, "ptxas does not know that warps stay together"


@pytest.mark.parametrize("config", CONFIGS, ids=str)
def test_the_binary_is_marked_for_its_own_arch(config, binary):
    """The DSL may build for another arch without a word. The cubin's ELF flags say which, at a place set by its ABI."""
    cubin = binary[binary.index(b"\x7fELF", 1) :]
    marked = cubin[{7: 48, 8: 49}[cubin[8]]]
    assert f"sm_{marked}" == config.arch.removesuffix("a")


@pytest.mark.parametrize("config", CONFIGS, ids=str)
def test_it_lets_a_dependent_kernel_start_early_only_if_asked(config, binary):
    """tests/host/test_entries.py shows that only `index` asks, and not for its last kernel."""
    assert all(each.guard for each in machine_code.disassemble(binary) if each.name == "PREEXIT")


def test_the_spread_reaches_every_dtype_and_bucket():
    spread = {(config.dtype, config.max_k) for config in spread_over(ARCHS)}
    assert spread == set(itertools.product(ITEM_BYTES, KS))


@pytest.mark.parametrize("arch", ["sm_107a", "sm_110a"])
def test_an_arch_that_the_cuda_build_lacks_names_the_remedy(monkeypatch, arch):
    import cutlass

    monkeypatch.setattr(cutlass, "CUDA_VERSION", type(cutlass.CUDA_VERSION)("12.9"))
    with pytest.raises(RuntimeError, match=rf"{arch} needs .*nvidia-cutlass-dsl\[cu13\]"):
        cache.compile_binary(top_k_variants("float32", 512, arch)[0])


@pytest.mark.parametrize("config", [CONFIGS[0], SHRUNKEN], ids=["as shipped", "shrunken"])
def test_a_warmed_binary_loads_without_a_compile(config):
    assert callable(cache.load(config))


def test_the_gate_points_the_sanitizers_at_this_kernel():
    assert f"kernel_{SUITES['top_k'].kernel_name}".encode() in store.read(key.entry_name(CONFIGS[0]))


@pytest.mark.skipif(not shutil.which("objdump"), reason="needs objdump")
def test_the_host_code_needs_no_avx():
    """A folder warmed on one machine must run on another's CPU."""
    listing = subprocess.check_output(["objdump", "-d", store.path_of(key.entry_name(CONFIGS[0]))], text=True)
    assert "ret" in listing and not re.search(r"\bvmov|%[yz]mm", listing)
