"""The GPU that a launch is planned for: the whole of it, or the part that the current stream can use."""

import functools
import logging
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from dsa_indexer.kernels.archs import ARCHS, arch_name

# The driver tells what fits only for a given kernel. This one does nothing, and takes any block and shared memory.
_EMPTY_KERNEL = b".version 7.8\n.target sm_90\n.address_size 64\n.visible .entry empty() { ret; }\n\0"


class Target(NamedTuple):
    arch: str
    sms: int
    max_cluster: int = 16  # the arch's own limit holds as well


# The most SMs that a launch may fill, for a server that keeps the others for communication. None means all of them.
SM_LIMIT: ContextVar[int | None] = ContextVar("sm_limit", default=None)

log = logging.getLogger("dsa_indexer")
_stream_targets: dict[tuple[int, int | None, int, int], Target] = {}


@functools.cache
def target_of(device: torch.device | str | int) -> Target:
    """Describe the whole GPU. Clusters must be planned for `stream_target` instead."""
    gpu = torch.cuda.get_device_properties(device)
    try:
        return Target(arch_name(f"sm_{gpu.major}{gpu.minor}"), gpu.multi_processor_count)
    except ValueError:
        raise RuntimeError(
            f"dsa_indexer has no kernel for {gpu.name} (sm_{gpu.major}{gpu.minor}): use a GPU of {', '.join(ARCHS)}, "
            "or move the tensors to the CPU, where the reference runs"
        ) from None


def usable_sms(device: int, limit: int | None = None) -> tuple[int, bool]:
    """Return how many SMs a scorer may fill, within `limit` or else `SM_LIMIT`, and whether that is all of them."""
    sms = target_of(device).sms
    limit = limit or SM_LIMIT.get() or sms
    return (limit, False) if limit < sms else (sms, True)


def stream_target(device: int, threads: int, shared_bytes: int) -> Target:
    """Return the SMs that the current stream can use, and the largest cluster of such blocks that fits on them.

    A green context or a MIG slice has only some SMs, and a GPC may have fewer than 16. The driver is asked once for
    each context, with calls that are legal while a graph is captured.
    """
    driver = _driver()
    failed, context = driver.cuStreamGetCtx(torch._C._cuda_getCurrentRawStream(device))  # a Stream object costs 1 us
    if failed or not int(context):  # the default stream stands for the thread's context, and a new thread has none
        context = None
    key = (device, context and driver.cuCtxGetId(context)[1], threads, shared_bytes)  # a handle may be reused
    target = _stream_targets.get(key)
    if target is None:
        try:
            target = _ask_driver(device, context, threads, shared_bytes)
        except RuntimeError as error:
            log.warning("dsa_indexer: the driver did not say which clusters fit (%s), so none are used.", error)
            target = target_of(device)._replace(max_cluster=1)
        _stream_targets[key] = target
    return target


def _ask_driver(device: int, context: Any, threads: int, shared_bytes: int) -> Target:
    """Measure a context. Without one of that device, the launch goes to its primary one, which torch keeps alive."""
    driver = _driver()
    _call(driver.cuCtxPushCurrent, context or _call(driver.cuDevicePrimaryCtxRetain, device))
    try:
        if int(_call(driver.cuCtxGetDevice)) != device:
            return _ask_driver(device, None, threads, shared_bytes)
        sm_type = driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
        resource = _call(driver.cuCtxGetDevResource, _call(driver.cuCtxGetCurrent), sm_type)
        return Target(target_of(device).arch, resource.sm.smCount, _largest_cluster(threads, shared_bytes))
    finally:
        _call(driver.cuCtxPopCurrent)


def _largest_cluster(threads: int, shared_bytes: int) -> int:
    """Return the largest cluster of such blocks that fits the current context."""
    driver = _driver()
    attribute = driver.CUfunction_attribute
    kernel = _call(driver.cuKernelGetFunction, _empty_kernel(shared_bytes))
    _call(driver.cuFuncSetAttribute, kernel, attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)
    _call(driver.cuFuncSetAttribute, kernel, attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
    launch = driver.CUlaunchConfig()
    launch.gridDimX, launch.gridDimY, launch.gridDimZ = 16, 1, 1
    launch.blockDimX, launch.blockDimY, launch.blockDimZ = threads, 1, 1
    launch.sharedMemBytes = shared_bytes
    return max(1, _call(driver.cuOccupancyMaxPotentialClusterSize, kernel, launch))


@functools.cache
def _empty_kernel(shared_bytes: int) -> Any:
    """Load a kernel that does nothing, once for each size of shared memory, since threads may set that at once."""
    library = _call(_driver().cuLibraryLoadData, _EMPTY_KERNEL, None, None, 0, None, None, 0)
    return _call(_driver().cuLibraryGetKernel, library, b"empty")


def _call(function: Any, *arguments: Any) -> Any:
    error, *results = function(*arguments)
    if error:
        raise RuntimeError(f"{function.__name__} gave {error.name}")
    return results[0] if results else None


@functools.cache
def _driver() -> Any:
    """Imported late: it comes with the DSL, which CPU tensors do not need."""
    from cuda.bindings import driver

    return driver
