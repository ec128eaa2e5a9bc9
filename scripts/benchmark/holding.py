"""A kernel that holds one SM while others are timed, as one of NCCL's does while it waits for a peer."""

import contextlib
import functools
import time
from collections.abc import Iterator
from typing import Any

import cutlass.cute as cute
import torch
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64

from dsa_indexer.kernels.primitives import ptx

_THREADS = 1024  # with the shared memory, enough that no block of the scorer fits beside them
_SHARED_BYTES = 100 * 1024
_NAP_NS = 100_000
_MOST_NAPS = 100_000  # so that it ends by itself, should the host never release it


@cute.kernel
def _hold(flag: Int64) -> None:
    naps = Int32(0)
    while (naps < _MOST_NAPS) & (ptx.asm("ld.volatile.global.u32 $0, [$1];", [Int32], flag, volatile=True)[0] == 0):
        ptx.do("nanosleep.u32 $0;", _NAP_NS)
        naps += 1


@cute.jit
def _launch(flag: Int64, stream: CUstream) -> None:
    _hold(flag).launch(grid=[1, 1, 1], block=[_THREADS, 1, 1], smem=_SHARED_BYTES, stream=stream)


@functools.cache
def _compiled() -> Any:
    return cute.compile(_launch, Int64(0), cute.runtime.make_fake_stream(), options="--enable-tvm-ffi")


@contextlib.contextmanager
def one_sm_held() -> Iterator[None]:
    """Keep one SM busy. Nothing in the block may wait for the whole GPU."""
    flag = torch.zeros(1, dtype=torch.int32).pin_memory()
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    _compiled()(flag.data_ptr(), stream.cuda_stream)
    time.sleep(0.01)  # until it runs
    try:
        yield
        if stream.query():
            raise RuntimeError("the kernel that was to hold an SM has ended early")
    finally:
        flag.fill_(1)
        stream.synchronize()
