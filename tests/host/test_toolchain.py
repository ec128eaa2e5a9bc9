"""The real DSL as the cache key sees it, and what is said when it is broken."""

import os
import subprocess
import sys

import pytest

from dsa_indexer.jit import key

TOOLCHAIN = key.toolchain.__wrapped__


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
