"""Compiles a config to an object file, with or without a GPU, and loads such a file."""

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cutlass
import cutlass.cute as cute

from dsa_indexer.jit import portable
from dsa_indexer.jit.config import Config

_SYMBOL = "launch"
_CUDA_13_ARCHS = ("sm_107a",)  # the CUDA 12 build reports them as an internal error


def build(config: Config, path: Path) -> None:
    """Not thread-safe."""
    if config.arch in _CUDA_13_ARCHS and cutlass.CUDA_VERSION.major < 13:
        raise RuntimeError(f"{config.arch} needs the DSL's CUDA 13 build: run `pip install 'nvidia-cutlass-dsl[cu13]'`")
    entry = importlib.import_module(config.entry)
    stream = cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True)
    options = f"--enable-tvm-ffi --gpu-arch {config.arch}"
    compiled = cute.compile(entry.launch, config, stream, *entry.example_arguments(config), options=options)
    portable.use_baseline_cpu(compiled)
    compiled.export_to_c(str(path), _SYMBOL)


def load_object(path: Path) -> Callable[..., Any]:
    return cute.runtime.load_module(str(path), enable_tvm_ffi=True)[_SYMBOL]
