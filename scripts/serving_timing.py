"""Times the selection inside the steps of serving_example.py, beside `torch.topk`. Needs a GPU."""

import statistics
import sys
import time
from collections.abc import Callable

import serving_example as example
import torch
from torch import Tensor

K = 2048
CONTEXTS = 32768, 131072
DECODE_REQUESTS, NEXT_N = 16, 2
PREFILL_TOKENS = [768, 256]
COLUMNS = "Step", "Scores", "Step, µs", "top_k, µs", "Share", "torch.topk, µs", "Share", "top_k on normal scores, µs"


def microseconds(function: Callable[[], Tensor], calls: int) -> float:
    """The median time of one call, from replays of a CUDA graph of `calls` calls."""
    replay = example.graphed(lambda: [function() for _ in range(calls)][-1])
    time.sleep(0.5)  # a capture frees torch's cached memory, and for a moment after that all kernels run slower
    times = []
    for _ in range(5):
        begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        replay()  # keeps the GPU busy while the timed replay is queued
        begin.record()
        replay()
        end.record()
        end.synchronize()
        times.append(begin.elapsed_time(end) * 1000 / calls)
    return statistics.median(times)


def measure(cache: example.Cache, batch: example.Batch, rows: int) -> list[str]:
    queries = example.random_queries(rows, cache)
    scores = example.score(cache, queries, batch)
    noise = torch.randn_like(scores)
    ours = microseconds(lambda: example.select(scores, batch, K), calls=10)
    ours_on_noise = microseconds(lambda: example.select(noise, batch, K), calls=10)
    # torch.topk is spared the masking and the page lookup that it would need.
    theirs = microseconds(lambda: scores.topk(K, sorted=False).indices, calls=10)
    whole = microseconds(lambda: example.step(cache, queries, batch, K), calls=1)
    return [
        f"{rows} x {scores.shape[1]}",
        f"{whole:.0f}",
        f"{ours:.1f}",
        f"{ours / whole:.1%}",
        f"{theirs:.1f}",
        f"{theirs / (whole - ours + theirs):.1%}",
        f"{ours_on_noise:.1f}",
    ]


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


@torch.inference_mode()
def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("serving_timing.py needs a CUDA GPU; serving_example.py runs without one")
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, k = {K}, free order (inference mode)\n")
    print_row(*COLUMNS)
    print_row("---", *["--:"] * (len(COLUMNS) - 1))
    for context in CONTEXTS:
        cache = example.random_cache(DECODE_REQUESTS, context, "cuda", torch.bfloat16)
        batch = example.decode_batch(cache, cache.page_table.new_full((DECODE_REQUESTS,), context), NEXT_N)
        print_row(f"decode, {context // 1024}K", *measure(cache, batch, DECODE_REQUESTS * NEXT_N))
        cache = example.random_cache(len(PREFILL_TOKENS), context, "cuda", torch.bfloat16)
        batch = example.prefill_batch(cache, [context, context // 4], PREFILL_TOKENS)
        print_row(f"prefill, {context // 1024}K", *measure(cache, batch, sum(PREFILL_TOKENS)))


if __name__ == "__main__":
    main()
