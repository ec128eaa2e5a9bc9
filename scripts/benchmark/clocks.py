"""The ways to time a launch, in microseconds, and to weigh its memory."""

import functools
import itertools
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from .workload import Launch

GRAPH_LAUNCHES = 16  # at most, in one graph
# The calls of one sample of the host's time. Even at eight kernels each, they are too few to fill the driver's queue,
# which would make the host wait for the GPU.
HOST_CALLS = 64
_ROUNDS = 15


def capture(launches: Sequence[Launch]) -> tuple[torch.cuda.CUDAGraph, list[Any]]:
    """Return a CUDA graph of the launches, and what each returned."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        returned = [launch() for launch in launches]
    return graph, returned


def time_in_turn(graphs: list[torch.cuda.CUDAGraph], rounds: int) -> list[float]:
    """Return the GPU's median time for a replay of each graph."""
    return _medians([functools.partial(_time_replay, graph) for graph in graphs], rounds)


def time_host_in_turn(contenders: list[list[Launch]], rounds: int) -> list[float]:
    """Return the host's median time for an eager call of each contender, which walks through its launches."""
    return _medians([functools.partial(_time_calls, itertools.cycle(launches)) for launches in contenders], rounds)


def time_eager_in_turn(contenders: list[list[Launch]], rounds: int) -> list[float]:
    """Return the median time of each contender's launches, from an idle GPU until it is idle again."""
    return _medians([functools.partial(_time_to_the_end, launches) for launches in contenders], rounds)


def _time_to_the_end(launches: list[Launch]) -> float:
    wait()
    began = time.perf_counter()
    for launch in launches:
        launch()
    wait()
    return (time.perf_counter() - began) * 1e6


def _medians(samplers: Sequence[Callable[[], float]], rounds: int) -> list[float]:
    """Take samples in turns of shuffled order, so that all share the clocks of a card at its power limit."""
    samples: list[list[float]] = [[] for _ in samplers]
    for _ in range(rounds):
        for turn in random.sample(range(len(samplers)), len(samplers)):
            samples[turn].append(samplers[turn]())
    return [statistics.median(own) for own in samples]


def _time_replay(graph: torch.cuda.CUDAGraph) -> float:
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    graph.replay()  # keeps the GPU busy while the timed replay is queued
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3


def _time_calls(launches: Iterator[Launch]) -> float:
    """Time the next few launches, from an empty queue and without waiting for their kernels."""
    calls = list(itertools.islice(launches, HOST_CALLS))
    wait()
    began = time.perf_counter()
    for call in calls:
        call()
    return (time.perf_counter() - began) * 1e6 / len(calls)


def copy_bandwidth() -> float:
    """Measure the bytes that a large copy reads and writes in a microsecond."""
    source, target = torch.randn(2, 2**28, device="cuda")
    return 2 * source.nbytes / _time_alone(lambda: torch.neg(source, out=target), GRAPH_LAUNCHES)


def product_rate(dtype: str) -> float:
    """Measure the operations that a large product of random matrices does in a microsecond, in cuBLAS."""
    size = 8192
    one = torch.ones((), device="cuda")
    a, b = torch.randn(2, size, size, device="cuda").to(getattr(torch, dtype))

    def product() -> object:
        if a.itemsize == 1:
            return torch._scaled_mm(a, b.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)
        return a @ b.T

    return 2 * size**3 / _time_alone(product, 2)


def _time_alone(launch: Launch, repeats: int) -> float:
    launch()  # a library cannot set itself up while a graph is captured
    graph, _ = capture([launch] * repeats)
    return time_in_turn([graph], _ROUNDS)[0] / repeats


def peak_bytes(launch: Launch) -> int:
    """Measure the most that one eager launch takes from torch's allocator."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    launch()
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


def wait() -> None:
    """Wait for the GPU, if this process has used one."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
