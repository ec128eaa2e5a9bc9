"""A stream of a green context has only some of the GPU's SMs, and takes only smaller clusters."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from green_contexts import checked, driver, green_context, stream_of

from dsa_indexer import top_k
from dsa_indexer.ops.calls import TopKCall
from dsa_indexer.ops.device import stream_target, target_of
from dsa_indexer.ops.top_k.reference import find_top_k_fault


def few_long_rows(rows=3):
    """Already run on the whole GPU, whose plan must not be reused."""
    call = TopKCall(torch.randn(rows, 80_000, device="cuda"), None, 2048)
    top_k(*call[:3])
    torch.cuda.synchronize()
    return call


@pytest.mark.parametrize("rows", [1, 3, 12, 64])
@pytest.mark.parametrize(("sms", "flags"), [(32, 0), (8, 0), (6, 1)], ids=["32 SMs", "8 SMs", "6 scattered SMs"])
def test_few_long_rows_on_a_part_of_the_gpu(rows, sms, flags):
    call = few_long_rows(rows)
    with torch.cuda.stream(stream_of(green_context(sms, flags))):
        result = top_k(*call[:3])
        torch.cuda.current_stream().synchronize()
    assert find_top_k_fault(call, result) is None


def test_the_first_call_in_a_context_may_be_captured():
    call, graph, stream = few_long_rows(), torch.cuda.CUDAGraph(), stream_of(green_context(24))
    with torch.cuda.graph(graph, stream=stream):
        result = top_k(*call[:3])
    with torch.cuda.stream(stream):
        graph.replay()
    stream.synchronize()
    assert find_top_k_fault(call, result) is None


def test_the_default_stream_follows_the_current_context():
    call = few_long_rows()
    out = torch.empty(3, call.k, dtype=torch.int32, device="cuda")
    checked(*driver.cuCtxPushCurrent(checked(*driver.cuCtxFromGreenCtx(green_context(32)))))
    try:
        result = top_k(*call[:3], out=out)
        checked(*driver.cuCtxSynchronize())
    finally:
        checked(*driver.cuCtxPopCurrent())
    assert find_top_k_fault(call, result) is None


def test_the_driver_tells_what_each_stream_can_use():
    device = torch.empty(1, device="cuda").get_device()
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs clusters")
    ask = functools.partial(stream_target, device, 512, 96 * 1024)
    with torch.cuda.stream(stream_of(green_context(32))):
        part = ask()
    with ThreadPoolExecutor(1) as pool:  # a new thread has no context yet
        assert pool.submit(ask).result() == ask()
    assert part.sms == 32 and ask().sms == target_of(device).sms
    assert 2 <= part.max_cluster <= ask().max_cluster
