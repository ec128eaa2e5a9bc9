"""Names a binary after everything that its bytes depend on, and keeps a compile true to that name."""

import contextlib
import functools
import hashlib
import importlib.metadata
import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from dsa_indexer.jit import sources
from dsa_indexer.jit.config import Config

_TOOLCHAIN_PACKAGES = ("nvidia-cutlass-dsl", "apache-tvm-ffi", "cuda-python", "cuda-bindings")  # how their names begin
# build.py overrules the first two. The third is a path, which is read when a binary is loaded.
_IRRELEVANT_OPTIONS = ("arch", "enable_tvm_ffi", "shared_libs")

# Set for good once files have changed under a compile: undoing the change does not undo the imports that it made.
_mixes_releases = False


class Toolchain(NamedTuple):
    description: str
    packages: list[str]  # the DSL's, each as "name-version"


def entry_name(config: Config) -> str:
    """Return the config's label, then a digest of the config and of the source and toolchain that this process has."""
    digest = hashlib.sha256(f"{config!r} {sources.imported_digest(config.sources)} {toolchain()}".encode())
    return f"{config.label}-{digest.hexdigest()[:16]}"


def toolchain() -> str:
    """Describe the toolchain without Python's version or the CPU's model, so that a warmed folder can move."""
    return _first_toolchain().description


@contextlib.contextmanager
def true_to_name(config: Config) -> Iterator[None]:
    """Raise, before or after the block, unless a compile in it gives the binary that `entry_name` describes.

    A compile imports the kernels and parts of the DSL, and the DSL reads each kernel's text again. After an upgrade in
    place, all of those come from another release than the one that this process runs.
    """
    global _mixes_releases
    before = require_unchanged(config)
    try:
        yield
    finally:  # also if the compile failed, since a mix of releases fails in obscure ways
        if _snapshot_if_unchanged(config) != before:
            _mixes_releases = True
            raise restart_error(config)


def require_unchanged(config: Config) -> sources.Snapshot:
    """Raise unless the disk has the sources and the toolchain that this process runs, and return those sources."""
    _first_toolchain()  # a toolchain that does not load has an error of its own
    snapshot = _snapshot_if_unchanged(config)
    if snapshot is None or _mixes_releases:
        raise restart_error(config)
    return snapshot


def restart_error(config: Config) -> RuntimeError:
    """Make the error for a binary that this process can no longer get."""
    return RuntimeError(
        f"cannot compile {config.label}: dsa_indexer, the CuTe DSL, tvm-ffi or a CUTE_DSL variable has changed since "
        "this process loaded it. Nothing was stored: restart the process"
    )


def _snapshot_if_unchanged(config: Config) -> sources.Snapshot | None:
    """Read the config's sources, or return None if the disk has another release of them or of the toolchain."""
    with contextlib.suppress(OSError):  # an upgrade has removed a file
        snapshot = sources.take_snapshot(config.sources)
        if sources.digest_of(snapshot) == sources.imported_digest(config.sources) and _toolchain_is_as_imported():
            return snapshot
    return None


def _toolchain_is_as_imported() -> bool:
    """Whether the disk still has the DSL and tvm-ffi that are in memory, which others may have imported long ago."""
    for module in sys.modules["cutlass"], sys.modules.get("tvm_ffi._version", sys.modules["tvm_ffi"]):
        if not re.search(f"[\"']{re.escape(module.__version__)}[\"']", Path(str(module.__file__)).read_text()):
            return False
    return _find_toolchain() == _first_toolchain()


@functools.cache
def _first_toolchain() -> Toolchain:
    try:
        return _find_toolchain()
    except Exception as error:  # parts of different versions fail in any way
        raise ImportError(
            f"CUDA tensors need the CuTe DSL and tvm-ffi, which did not load ({type(error).__name__}: {error}). "
            f"{installed_parts()} Run `pip install nvidia-cutlass-dsl apache-tvm-ffi`, after uninstalling every "
            "nvidia-cutlass-dsl package if their versions differ, and restart the process."
        ) from error


def _find_toolchain() -> Toolchain:
    import cutlass
    import tvm_ffi

    cuda = cutlass.CUDA_VERSION  # one DSL version comes in CUDA 12 and 13 builds, which generate different code
    packages = _dsl_packages(cutlass)
    parts = [
        f"CuTe DSL {cutlass.__version__} for CUDA {cuda.major}.{cuda.minor}",
        f"tvm-ffi {tvm_ffi.__version__}",
        platform.machine(),
        *_changed_options(),
        # The compiler is in another package than the version number, and pip can upgrade it alone.
        *(package for package in packages if not package.endswith(f"-{cutlass.__version__}")),
    ]
    return Toolchain(", ".join(parts), packages)


def _dsl_packages(cutlass: ModuleType) -> list[str]:
    """List the packages that make up this copy of the DSL. Their records lie beside one of the folders above it."""
    folders = Path(str(cutlass.__file__)).parents[:4]
    return sorted(record.stem for folder in folders for record in folder.glob("nvidia_cutlass_dsl*.dist-info"))


def installed_parts() -> str:
    """List the toolchain's packages for an error, since pip can upgrade some of them without the others."""
    found = {(str(each.name).lower().replace("_", "-"), each.version) for each in importlib.metadata.distributions()}
    parts = [f"{name} {version}" for name, version in sorted(found) if name.startswith(_TOOLCHAIN_PACKAGES)]
    return f"Installed parts of the toolchain: {', '.join(parts) or 'none'}."


def _changed_options() -> list[str]:
    """List the variables that the DSL marks as changing a compile, as it read them, unless at their defaults."""
    from cutlass.cutlass_dsl import CuTeDSL

    settings = CuTeDSL._get_dsl().envar
    changed = []
    for option in settings._ENV_VAR_SPEC:
        if option.affects_compile and option.key_name not in _IRRELEVANT_OPTIONS:
            value = getattr(settings, option.key_name)
            if value != (option.default(settings) if callable(option.default) else option.default):
                changed.append(f"{settings.prefix}_{option.key_name.upper()}={value}")
    return changed
