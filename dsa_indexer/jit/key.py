"""Names a binary after everything that its bytes depend on."""

import functools
import hashlib
import importlib.metadata
import platform
from pathlib import Path

from dsa_indexer.jit.config import Config

_PACKAGE = Path(__file__).parents[1]
_OWN_SOURCES = ("jit/build.py", "jit/portable.py")
_TOOLCHAIN_PACKAGES = ("nvidia-cutlass-dsl", "apache-tvm-ffi", "cuda-python", "cuda-bindings")  # how their names begin
# build.py overrules the first two. The third is a path, which is read when a binary is loaded.
_IRRELEVANT_OPTIONS = ("arch", "enable_tvm_ffi", "shared_libs")


def entry_name(config: Config) -> str:
    """The config's label for the reader, then a digest of the config, the kernel's source and the toolchain."""
    digest = hashlib.sha256(f"{config!r} {source_digest(config.sources)} {toolchain()}".encode())
    return f"{config.label}-{digest.hexdigest()[:16]}"


@functools.cache
def source_digest(patterns: tuple[str, ...]) -> str:
    digest = hashlib.sha256()
    for pattern in (*patterns, *_OWN_SOURCES):
        for path in sorted(_PACKAGE.glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()


@functools.cache
def toolchain() -> str:
    """Neither the Python version nor the CPU's model is part of it, so a warmed folder can move between machines."""
    try:
        import cutlass
        import tvm_ffi

        cuda = cutlass.CUDA_VERSION  # one DSL version comes in CUDA 12 and 13 builds, which generate different code
        dsl = f"CuTe DSL {cutlass.__version__} for CUDA {cuda.major}.{cuda.minor}"
        return ", ".join([dsl, f"tvm-ffi {tvm_ffi.__version__}", platform.machine(), *_changed_options()])
    except Exception as error:  # parts of different versions fail in any way
        raise ImportError(
            f"CUDA tensors need the CuTe DSL and tvm-ffi, which did not load ({type(error).__name__}: {error}). "
            f"{installed_parts()} Run `pip install nvidia-cutlass-dsl apache-tvm-ffi`, after uninstalling every "
            "nvidia-cutlass-dsl package if their versions differ."
        ) from error


def installed_parts() -> str:
    """For errors. The DSL is several packages, and pip can upgrade some of them without the others."""
    found = {(str(each.name).lower().replace("_", "-"), each.version) for each in importlib.metadata.distributions()}
    parts = [f"{name} {version}" for name, version in sorted(found) if name.startswith(_TOOLCHAIN_PACKAGES)]
    return f"Installed parts of the toolchain: {', '.join(parts) or 'none'}."


def _changed_options() -> list[str]:
    """The variables that the DSL itself marks as changing a compile, as it read them, unless at their defaults."""
    from cutlass.cutlass_dsl import CuTeDSL

    settings, changed = CuTeDSL._get_dsl().envar, []
    for option in settings._ENV_VAR_SPEC:
        if option.affects_compile and option.key_name not in _IRRELEVANT_OPTIONS:
            value = getattr(settings, option.key_name)
            if value != (option.default(settings) if callable(option.default) else option.default):
                changed.append(f"{settings.prefix}_{option.key_name.upper()}={value}")
    return changed
