"""Streams that can use only a part of the GPU."""

import functools

import pytest
import torch

driver = pytest.importorskip("cuda.bindings.driver")


def checked(error, *results):
    assert not error, error
    return results[0] if results else None


@functools.cache
def green_context(sms, flags=0):
    """Never destroyed, since torch's allocator remembers its streams."""
    device = torch.empty(1, device="cuda").get_device()
    whole = checked(*driver.cuDeviceGetDevResource(device, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
    if whole.sm.smCount <= sms:
        pytest.skip(f"needs more than {sms} SMs")
    parts = checked(*driver.cuDevSmResourceSplitByCount(1, whole, flags, sms))
    description = checked(*driver.cuDevResourceGenerateDesc(parts[:1], 1))
    flag = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    return checked(*driver.cuGreenCtxCreate(description, device, flag))


def stream_of(context):
    flag = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
    return torch.cuda.ExternalStream(int(checked(*driver.cuGreenCtxStreamCreate(context, flag, 0))))
