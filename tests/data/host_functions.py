"""Runs the binaries' host functions on CPU tensors, and keeps what they would hand to their kernels."""

import ctypes
import functools
import importlib
from unittest import mock

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Int64
from cutlass._mlir.dialects import llvm

from dsa_indexer.jit import build, cache
from dsa_indexer.kernels.primitives import ffi
from dsa_indexer.ops import device
from dsa_indexer.ops.device import Target
from dsa_indexer.ops.index import launch as index_launch
from dsa_indexer.ops.score import launch as score_launch
from dsa_indexer.ops.top_k import launch as top_k_launch

H100 = Target("sm_90a", 132)
CPU_DEVICE = 1


def flatten(value, path=""):
    """The run-time numbers in nested named tuples, under dotted names."""
    if hasattr(value, "_fields"):
        return {
            name: leaf
            for field in value._fields
            for name, leaf in flatten(getattr(value, field), f"{path}.{field}").items()
        }
    return {path.removeprefix("."): value} if isinstance(value, cutlass.Numeric) else {}


@functools.cache
def host_function(config):
    """Takes the binary's arguments, and returns those of its kernel by name, or None without a launch."""
    entry = importlib.import_module(config.entry)
    launcher = next(name for name in ("_launch_kernel", "_launch_kernels") if hasattr(entry, name))
    parameters = getattr(entry, launcher).__code__.co_varnames
    memory, names = (ctypes.c_int64 * 256)(), []

    def store(*arguments):
        leaves = {"launched": Int64(1)}
        for name, argument in zip(parameters, arguments, strict=False):
            leaves |= flatten(argument, name)
        names[:] = leaves
        for place, leaf in enumerate(leaves.values()):
            address = Int64(ctypes.addressof(memory) + 8 * place).ir_value()
            llvm.store(Int64(leaf).ir_value(), llvm.inttoptr(llvm.PointerType.get(), address))

    on_cpu = functools.partial(cute.runtime.make_fake_tensor, memspace=cutlass.AddressSpace.generic)
    with (
        mock.patch.object(entry, launcher, store),
        mock.patch.object(ffi, "_CUDA_DEVICE", CPU_DEVICE),
        mock.patch.object(cute.runtime, "make_fake_tensor", on_cpu),
    ):
        compiled = build.compile_entry(entry, config, cute.runtime.make_fake_stream())

    def run(*arguments):
        memory[0] = 0
        compiled(0, *arguments)
        return dict(zip(names, memory, strict=False)) if memory[0] else None

    return run


def pretend_gpu(monkeypatch):
    """Makes CPU tensors take the way of CUDA ones, up to the launch. Returns the list that the launches join."""
    launches = []

    def load(config):
        return lambda *arguments: launches.extend(filter(None, [host_function(config)(*arguments)]))

    monkeypatch.setattr(cache, "load", load)
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda tensor: tensor.is_cpu), raising=False)
    monkeypatch.setattr(torch.Tensor, "get_device", lambda tensor: 0, raising=False)
    for module in device, score_launch, top_k_launch:
        monkeypatch.setattr(module, "target_of", lambda device: H100)
    monkeypatch.setattr(top_k_launch, "stream_target", lambda *block: H100)
    # The plans would keep these binaries.
    for module, name in (
        (top_k_launch, "top_k_planner"),
        (index_launch, "top_k_planner"),
        (score_launch, "_binary_for"),
        (index_launch, "_plan"),
    ):
        monkeypatch.setattr(module, name, getattr(module, name).__wrapped__)
    return launches
