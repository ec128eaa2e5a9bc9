"""Neighbours that use programmatic dependent launch as other libraries' kernels do. Both take int32 matrices."""

import functools

import cutlass
import cutlass.cute as cute

from dsa_indexer.kernels.primitives import ptx

THREADS = 32


@cute.kernel
def _copy_at_once(source: cute.Tensor, target: cute.Tensor):
    row, column = cute.arch.block_idx()[0], cute.arch.thread_idx()[0]
    target[row, column] = source[row, source.shape[1] - 1 - column]


@cute.kernel
def _copy_late(source: cute.Tensor, target: cute.Tensor):
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    for _ in range(100):
        ptx.do("nanosleep.u32 1000;")
    target[cute.arch.block_idx()[0], 0] = source[cute.arch.block_idx()[0], 0]


@cute.jit
def _launch(is_late: cutlass.Constexpr, source: cute.Tensor, target: cute.Tensor, stream):
    kernel = _copy_late if cutlass.const_expr(is_late) else _copy_at_once
    threads = 1 if cutlass.const_expr(is_late) else THREADS
    kernel(source, target).launch(grid=[source.shape[0], 1, 1], block=[threads, 1, 1], use_pdl=True, stream=stream)


@functools.cache
def _compiled(is_late):
    source, target = (
        cute.runtime.make_fake_tensor(cutlass.Int32, (cute.sym_int(), cute.sym_int()), (cute.sym_int(), 1))
        for _ in range(2)
    )
    stream = cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True)
    return cute.compile(_launch, is_late, source, target, stream, options="--enable-tvm-ffi")


def read_at_once(source, target):
    """Copies the last `THREADS` columns of each row, in reverse, without waiting for the kernel before."""
    _compiled(False)(source, target)


def write_late(source, target):
    """Lets the next kernel start at once, and copies the first column some 100 us later."""
    _compiled(True)(source, target)
