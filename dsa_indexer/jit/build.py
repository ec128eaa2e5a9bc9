"""Compiles a config to an object file, with or without a GPU."""

import importlib
import inspect
from pathlib import Path
from typing import Any
from unittest import mock

import cutlass
import cutlass.cute as cute
from cutlass._mlir import ir
from cutlass._mlir.dialects import llvm
from cutlass.base_dsl.tvm_ffi_builder import spec, tvm_ffi_builder

from dsa_indexer.jit import portable
from dsa_indexer.jit.config import SYMBOL, Config

# The CUDA 12 build reports the first as an internal error, and builds the second under its former name, sm_101a.
_CUDA_13_ARCHS = ("sm_107a", "sm_110a")


def build(config: Config, path: Path) -> None:
    """Write the object file of `config` to `path`. It is not thread-safe."""
    if config.arch in _CUDA_13_ARCHS and cutlass.CUDA_VERSION.major < 13:
        raise RuntimeError(f"{config.arch} needs the DSL's CUDA 13 build: run `pip install 'nvidia-cutlass-dsl[cu13]'`")
    stream = cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True)
    compiled = compile_entry(importlib.import_module(config.entry), config, stream)
    portable.use_baseline_cpu(compiled)
    compiled.export_to_c(str(path), SYMBOL)


def compile_entry(entry: Any, config: Config, stream: Any) -> Any:
    """Compile `entry.launch`, whose parameters after the first tensor are scalars of their annotated types."""
    _config, _stream, _first_tensor, *scalars = inspect.signature(entry.launch).parameters.values()
    arguments = [entry.first_tensor(config), *(parameter.annotation(0) for parameter in scalars)]
    options = f"--enable-tvm-ffi --gpu-arch {config.arch}"
    with mock.patch.object(tvm_ffi_builder, "TVMFFIFunctionBuilder", _PassingAddresses):
        return cute.compile(entry.launch, config, stream, *arguments, options=options)


class _PassingAddresses(tvm_ffi_builder.TVMFFIFunctionBuilder):
    """Builds a binary's tvm-ffi wrapper, in which a Uint64 parameter gets the address of its argument, undecoded.

    The DSL (4.8, 4.9) has no parameter that may be None or a tensor of several dtypes. kernels/primitives/ffi.py reads
    those from that address.
    """

    def decode_param(self, block: Any, param: Any, arguments: Any, index: int, context: Any) -> Any:
        if not (isinstance(param, spec.Var) and param.dtype == "uint64"):
            return super().decode_param(block, param, arguments, index, context)
        with ir.InsertionPoint(block):
            argument = self.getelementptr(arguments, [index], elem_type=self.tvm_ffi_any_type)
            self.matched_var_binding[param] = llvm.ptrtoint(self.i64_type, argument)
        return block
