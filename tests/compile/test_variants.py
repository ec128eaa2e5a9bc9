"""Really compiles the kernel, with no GPU, and holds each binary against the occupancy that the planner counts on.

The dtypes and buckets of k are spread over the archs. COMPILE_ALL="sm_100a sm_103a" takes all of them for those archs.
"""

import os
import re
import shutil
import subprocess
import sysconfig

import pytest

from dsa_indexer import plan
from dsa_indexer.gate.jobs import KERNEL_NAME
from dsa_indexer.gate.runner import families
from dsa_indexer.jit import cache, key, store
from dsa_indexer.jit.warm import warm_configs

SPREAD = [
    ("float32", 2048, "sm_90a"),
    ("float32", 512, "sm_100a"),
    ("bfloat16", 2048, "sm_100a"),
    ("float16", 1024, "sm_103a"),
    ("bfloat16", 4096, "sm_120a"),
]
EVERYTHING = [(*family, arch) for arch in os.environ.get("COMPILE_ALL", "").split() for family in families()]
CONFIGS = [config for choice in EVERYTHING or SPREAD for config in plan.variants(*choice)]
SHRUNKEN = plan.shrunken(CONFIGS[-1])

REGISTERS_PER_SM = 65536
RESERVED_SHARED_BYTES = 1024  # by the driver, beside every block


@pytest.fixture(scope="module", autouse=True)
def warmed(tmp_path_factory):
    """From a cold cache, in parallel. Parallel test workers share the folder, and so the compiles."""
    base = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(
            "DSA_INDEXER_CACHE_DIR", str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "jit")
        )
        patch.setenv("DSA_INDEXER_NO_COMPILE", "1")
        patch.setattr(cache, "_loaded", {})
        warm_configs([*CONFIGS, SHRUNKEN], progress=False)
        yield


def resources(config, folder):
    """What cuobjdump says of the cubin, which is the second ELF image in the object file."""
    binary = store.read(key.entry_name(config))
    (cubin := folder / "kernel.cubin").write_bytes(binary[binary.index(b"\x7fELF", 1) :])
    tool = shutil.which("cuobjdump", path=f"{sysconfig.get_path('platlib')}/nvidia/cu13/bin") or "cuobjdump"
    report = subprocess.check_output([tool, "--dump-resource-usage", cubin], text=True)
    return {name: int(value) for name, value in re.findall(r"(REG|STACK|SHARED|LOCAL):(\d+)", report)}


@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: config.label)
def test_the_binary_fits_the_planned_occupancy(config, tmp_path):
    used = resources(config, tmp_path)
    assert used["LOCAL"] == used["STACK"] == 0, "registers spill to local memory"
    registers = -(-used["REG"] // 8) * 8  # they are allocated in eights
    assert registers * config.threads * config.blocks_per_sm <= REGISTERS_PER_SM
    shared = config.shared_bytes + max(used["SHARED"], RESERVED_SHARED_BYTES)
    assert shared * config.blocks_per_sm <= plan.ARCHS[config.arch].shared_per_sm


@pytest.mark.parametrize("config", [CONFIGS[0], SHRUNKEN], ids=["as shipped", "shrunken"])
def test_a_warmed_binary_loads_without_a_compile(config):
    assert callable(cache.load(config))


def test_the_gate_points_the_sanitizers_at_this_kernel():
    assert f"kernel_{KERNEL_NAME}".encode() in store.read(key.entry_name(CONFIGS[0]))


@pytest.mark.skipif(not shutil.which("objdump"), reason="needs objdump")
def test_the_host_code_needs_no_avx():
    """A folder warmed on one machine must run on another's CPU."""
    listing = subprocess.check_output(["objdump", "-d", store.path_of(key.entry_name(CONFIGS[0]))], text=True)
    assert "ret" in listing and not re.search(r"\bvmov|%[yz]mm", listing)
