"""Compiles a config to an object file, with or without a GPU."""

import importlib
from pathlib import Path

import cutlass
import cutlass.cute as cute

from dsa_indexer.jit import portable
from dsa_indexer.jit.config import SYMBOL, Config

# The CUDA 12 build reports the first as an internal error, and builds the second under its former name, sm_101a.
_CUDA_13_ARCHS = ("sm_107a", "sm_110a")


def build(config: Config, path: Path) -> None:
    """Not thread-safe."""
    if config.arch in _CUDA_13_ARCHS and cutlass.CUDA_VERSION.major < 13:
        raise RuntimeError(f"{config.arch} needs the DSL's CUDA 13 build: run `pip install 'nvidia-cutlass-dsl[cu13]'`")
    entry = importlib.import_module(config.entry)
    stream = cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True)
    options = f"--enable-tvm-ffi --gpu-arch {config.arch}"
    compiled = cute.compile(entry.launch, config, stream, *entry.example_arguments(config), options=options)
    portable.use_baseline_cpu(compiled)
    compiled.export_to_c(str(path), SYMBOL)
