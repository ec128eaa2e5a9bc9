"""Names a binary after everything that its bytes depend on."""

import functools
import hashlib
import platform
from pathlib import Path

from dsa_indexer.plan import Config

_PACKAGE = Path(__file__).parents[1]
_SOURCES = ("kernels/**/*.py", "plan.py", "jit/build.py", "jit/portable.py")


def entry_name(config: Config) -> str:
    """The config's label for the reader, then a digest of the config, the kernel's source and the toolchain."""
    digest = hashlib.sha256(f"{config!r} {source_digest()} {toolchain()}".encode())
    return f"{config.label}-{digest.hexdigest()[:16]}"


@functools.cache
def source_digest() -> str:
    digest = hashlib.sha256()
    for pattern in _SOURCES:
        for path in sorted(_PACKAGE.glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()


@functools.cache
def toolchain() -> str:
    """Neither the Python version nor the CPU's model is part of it, so a warmed folder can move between machines."""
    try:
        import cutlass
        import tvm_ffi
    except ImportError as error:
        raise ImportError(
            f"CUDA tensors need the CuTe DSL and tvm-ffi ({error}): run `pip install nvidia-cutlass-dsl apache-tvm-ffi`"
        ) from error
    cuda = cutlass.CUDA_VERSION  # one DSL version comes in CUDA 12 and 13 builds, which generate different code
    return (
        f"CuTe DSL {cutlass.__version__} for CUDA {cuda.major}.{cuda.minor}, "
        f"tvm-ffi {tvm_ffi.__version__}, {platform.machine()}"
    )
