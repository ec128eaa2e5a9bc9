"""The ways to time a launch, in microseconds."""

import statistics
import time

import torch

from .peers import Launchers

_SAMPLES = 15
_GRAPH_LAUNCHES = 16
_EAGER_LAUNCHES = 192  # too few to fill the driver's queue, which would make the host wait for the GPU


def graph_time(launches: Launchers) -> float:
    """GPU time: the median over replays of a CUDA graph that walks through `launches`."""
    launches = launches * (_GRAPH_LAUNCHES // len(launches))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for launch in launches:
            launch()
    times = []
    for _ in range(_SAMPLES):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()  # keeps the GPU busy while the timed replay is queued
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / len(launches))
    return statistics.median(times)


def host_time(launches: Launchers) -> float:
    """What an eager call costs its caller, without the wait for the GPU."""
    launches = launches * (_EAGER_LAUNCHES // len(launches))
    times = []
    for _ in range(_SAMPLES):
        wait()
        began = time.perf_counter()
        for launch in launches:
            launch()
        times.append((time.perf_counter() - began) * 1e6 / len(launches))
    return statistics.median(times)


def copy_bandwidth() -> float:
    """Bytes a microsecond, counting what a large copy reads and what it writes."""
    source, target = torch.randn(2, 2**28, device="cuda")
    return 2 * source.nbytes / graph_time([lambda: torch.neg(source, out=target)])


def wait() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


CLOCKS = {"graph": graph_time, "host": host_time}
