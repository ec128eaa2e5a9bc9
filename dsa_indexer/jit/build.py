"""Compiles a config to an object file, with or without a GPU, and loads such a file."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cutlass
import cutlass.cute as cute

from dsa_indexer.jit import portable
from dsa_indexer.kernels import entry
from dsa_indexer.plan import Config

_SYMBOL = "top_k"
_DTYPES = {"float32": cutlass.Float32, "bfloat16": cutlass.BFloat16, "float16": cutlass.Float16}


def build(config: Config, path: Path) -> None:
    """Not thread-safe."""
    shape, strides = (cute.sym_int64(), cute.sym_int64()), (cute.sym_int64(), cute.sym_int64())
    scores = cute.runtime.make_fake_tensor(_DTYPES[config.dtype], shape, strides, assumed_align=config.item_bytes)
    stream = cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True)
    _, _, _, *scalars = inspect.signature(entry.launch).parameters.values()
    arguments = [scalar.annotation(0) for scalar in scalars]
    options = f"--enable-tvm-ffi --gpu-arch {config.arch}"
    compiled = cute.compile(entry.launch, config, stream, scores, *arguments, options=options)
    portable.use_baseline_cpu(compiled)
    compiled.export_to_c(str(path), _SYMBOL)


def load_object(path: Path) -> Callable[..., Any]:
    return cute.runtime.load_module(str(path), enable_tvm_ffi=True)[_SYMBOL]
