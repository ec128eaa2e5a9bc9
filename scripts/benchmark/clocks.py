"""The ways to time a launch, in microseconds, and to weigh its memory."""

import functools
import random
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .peers import Launchers

_SAMPLES = 15
_GRAPH_LAUNCHES = 16
_EAGER_LAUNCHES = 192  # too few to fill the driver's queue, which would make the host wait for the GPU


def graph_time(launches: Launchers, samples: int = _SAMPLES) -> float:
    """GPU time: the median over replays of a CUDA graph that walks through `launches`."""
    launches = launches * (_GRAPH_LAUNCHES // len(launches))
    graph, _ = capture(launches)
    return time_in_turn([graph], samples)[0] / len(launches)


def capture(launches: Sequence[Callable[[], Any]]) -> tuple[torch.cuda.CUDAGraph, list[Any]]:
    """A graph of the launches, and what each returned."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        returned = [launch() for launch in launches]
    return graph, returned


def time_in_turn(graphs: list[torch.cuda.CUDAGraph], rounds: int) -> list[float]:
    """Each graph's median. They take turns in shuffled order, and so share the clocks of a card at its power limit."""
    times: list[list[float]] = [[] for _ in graphs]
    for _ in range(rounds):
        for turn in random.sample(range(len(graphs)), len(graphs)):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            graphs[turn].replay()  # keeps the GPU busy while the timed replay is queued
            start.record()
            graphs[turn].replay()
            end.record()
            end.synchronize()
            times[turn].append(start.elapsed_time(end) * 1e3)
    return [statistics.median(own) for own in times]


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


def product_rate(dtype: str) -> float:
    """Operations a microsecond of a large product in cuBLAS, on random data."""
    size, one = 8192, torch.ones((), device="cuda")
    a, b = torch.randn(2, size, size, device="cuda").to(getattr(torch, dtype))

    def product() -> object:
        if a.itemsize == 1:
            return torch._scaled_mm(a, b.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)
        return a @ b.T

    product()
    graph, _ = capture([product] * 2)
    return 4 * size**3 / time_in_turn([graph], _SAMPLES)[0]


def peak_bytes(launch: Callable[[], object]) -> int:
    """The most that one eager launch takes from torch's allocator."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    launch()
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


def wait() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


CLOCKS: dict[str, Callable[[Launchers], float]] = {
    "graph": graph_time,
    "brief": functools.partial(graph_time, samples=3),
    "host": host_time,
}
