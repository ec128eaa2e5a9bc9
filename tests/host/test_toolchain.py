"""The real DSL as the cache key sees it, and what is said when it is broken or upgraded."""

import os
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest

from dsa_indexer.jit import key
from dsa_indexer.ops.top_k.launch import top_k_variants

CONFIG = top_k_variants("float32", 2048, "sm_90a")[0]
TOOLCHAIN = key._first_toolchain.__wrapped__


def toolchain_with(**options):
    """In a new process, since the DSL reads its variables once."""
    clean = {name: value for name, value in os.environ.items() if not name.startswith("CUTE_DSL_")}
    environment = clean | {f"CUTE_DSL_{name}": value for name, value in options.items()}
    command = [sys.executable, "-c", "from dsa_indexer.jit import key; print(key.toolchain())"]
    return subprocess.check_output(command, env=environment, text=True).strip().split(", ")


def test_the_key_has_the_options_that_change_a_binary_and_no_others():
    changing = {"LINEINFO": "1", "ENABLE_ASSERTIONS": "1", "COMPILER_OPT": "iket", "LOC_TRACEBACKS": "2"}
    harmless = {"ARCH": "sm_80", "ENABLE_TVM_FFI": "1", "NO_CACHE": "1", "DUMP_DIR": "dumps", "AUTO_M2S": "0"}
    assert sorted(toolchain_with(**changing, **harmless)[3:]) == [
        "CUTE_DSL_COMPILER_OPT=iket",
        "CUTE_DSL_ENABLE_ASSERTIONS=True",
        "CUTE_DSL_LINEINFO=True",
        "CUTE_DSL_LOC_TRACEBACKS=2",
    ]


def test_a_missing_dsl_names_the_remedy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cutlass", None)
    with pytest.raises(ImportError, match="pip install nvidia-cutlass-dsl"):
        TOOLCHAIN()


def test_a_half_upgraded_dsl_names_the_version_of_every_part(monkeypatch, tmp_path):
    parts = {"nvidia-cutlass-dsl": "4.9.7", "nvidia-cutlass-dsl-libs-cu13": "4.8.7", "apache-tvm-ffi": "0.1.77"}
    for name, version in parts.items():
        (folder := tmp_path / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    (tmp_path / "cutlass.py").write_text("raise AttributeError('no such binding')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cutlass", raising=False)
    with pytest.raises(ImportError, match="AttributeError: no such binding") as raised:
        TOOLCHAIN()
    assert all(f"{name} {version}" in str(raised.value) for name, version in parts.items())


@pytest.fixture
def site(monkeypatch, tmp_path):
    """The files of a toolchain that is imported, but that no cache key has asked for yet."""
    for name in "cutlass", "tvm_ffi._version":
        module = types.ModuleType(name)
        module.__version__ = "4.8.0"
        module.CUDA_VERSION = types.SimpleNamespace(major=13, minor=0)
        module.__file__ = tmp_path / f"{name}.py"
        module.__file__.write_text('__version__ = "4.8.0"')
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setitem(sys.modules, "tvm_ffi", module)
    (tmp_path / "nvidia_cutlass_dsl_libs_cu13-4.8.0.dist-info").mkdir()
    monkeypatch.setattr(key, "_changed_options", list)
    monkeypatch.setattr(key, "_mixes_releases", False)
    key._first_toolchain.cache_clear()
    yield tmp_path
    key._first_toolchain.cache_clear()


def upgrade_the_compiler(site):
    (site / "nvidia_cutlass_dsl_libs_cu13-4.8.0.dist-info").rename(site / "nvidia_cutlass_dsl_libs_cu13-4.9.dist-info")


@pytest.mark.parametrize("module", ["cutlass", "tvm_ffi._version"])
def test_a_toolchain_upgraded_before_its_first_use_compiles_nothing(site, module):
    (site / f"{module}.py").write_text('__version__ = "4.8.0.post1"')
    with pytest.raises(RuntimeError, match="restart"), key.true_to_name(CONFIG):
        pytest.fail("it compiled")


@pytest.mark.parametrize(
    "upgrade",
    [
        upgrade_the_compiler,
        lambda site: (site / "nvidia_cutlass_dsl_libs_cu13-4.8.0.dist-info").rmdir(),
        lambda site: (site / "cutlass.py").unlink(),
        lambda site: (site / "tvm_ffi._version.py").write_text("__version__ = '5.0'"),
    ],
)
def test_a_toolchain_upgraded_during_a_compile_keeps_its_names_and_asks_for_a_restart(site, upgrade):
    name, upgraded = key.entry_name(CONFIG), []
    with pytest.raises(RuntimeError, match="restart"), key.true_to_name(CONFIG):
        upgraded.append(upgrade(site))
    assert upgraded and key.entry_name(CONFIG) == name


def test_a_compiler_of_another_version_than_the_dsl_gives_other_names(site):
    name = key.entry_name(CONFIG)
    upgrade_the_compiler(site)
    key._first_toolchain.cache_clear()
    assert key.entry_name(CONFIG) != name


TINY_KERNEL = """
import cutlass
import cutlass.cute as cute

@cute.kernel
def kernel(out: cute.Tensor):
    out[0] = 1

@cute.jit
def launch(config: cutlass.Constexpr, stream, out: cute.Tensor):
    kernel(out).launch(grid=[1, 1, 1], block=[32, 1, 1], stream=stream)

def first_tensor(config):
    return cute.runtime.make_fake_tensor(cutlass.Int32, (4,), (1,))
"""

TINY_CONFIG = """
from typing import NamedTuple

class Tiny(NamedTuple):
    label: str
    arch: str = "sm_90a"
    entry = "dsa_indexer.kernels.tiny"
    sources = ("kernels/tiny.py",)
"""

JOB = """
import pathlib, sys
from dsa_indexer.jit import cache, store
from dsa_indexer.jit.ahead import warm_configs
from tiny_config import Tiny

warm_configs([Tiny("warmed")], progress=False)
for path in "dsa_indexer/kernels/tiny.py", "dsa_indexer/jit/build.py":
    pathlib.Path(path).write_text("raise SystemExit('the new release was imported')")
print(callable(cache.load(Tiny("warmed"))))
for way in cache.load, lambda config: warm_configs([config], progress=False):
    try:
        way(Tiny("missing"))
    except (RuntimeError, ChildProcessError) as error:
        print("restart" in str(error))
print(len(store.names()))
"""


def test_a_real_process_outlives_an_upgrade_in_place(tmp_path):
    """The upgrade comes before the process imports a kernel or loads a binary, and before a child starts."""
    package = Path(key.__file__).parents[1]
    copy = shutil.copytree(package, tmp_path / "dsa_indexer", ignore=shutil.ignore_patterns("__pycache__"))
    (copy / "kernels/tiny.py").write_text(TINY_KERNEL)
    (tmp_path / "tiny_config.py").write_text(TINY_CONFIG)
    environment = os.environ | {"DSA_INDEXER_CACHE_DIR": str(tmp_path / "cache"), "DSA_INDEXER_NO_COMPILE": ""}
    printed = subprocess.check_output([sys.executable, "-c", JOB], cwd=tmp_path, env=environment, text=True)
    assert printed.split() == ["True", "True", "True", "1"]
