"""For GPU tests that need launches to overlap, or to follow each other with no gap."""

from concurrent.futures import ThreadPoolExecutor

import torch


def hold_the_stream():
    """What is launched next piles up behind this, then runs with no gaps."""
    torch.cuda._sleep(40_000_000)


def held_streams(count):
    streams = [torch.cuda.Stream() for _ in range(count)]
    hold_the_stream()
    for stream in streams:
        stream.wait_stream(torch.cuda.current_stream())
    return streams


def capture(*steps, pool=None):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool):
        for step in steps:
            step()
    return graph


def repeat_on_threads(steps, own_streams):
    """A thread for each step. On the default stream, the step is the first thing that its thread asks of CUDA."""
    streams = held_streams(len(steps)) if own_streams else [None] * len(steps)

    def work(step, stream):
        if stream is not None:
            torch.cuda.set_stream(stream)
        for _ in range(50):
            step()

    with ThreadPoolExecutor(len(steps)) as pool:
        list(pool.map(work, steps, streams))
