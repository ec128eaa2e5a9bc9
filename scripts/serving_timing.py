"""The time and peak memory of serving_example.py's indexer, beside DeepGEMM's scoring followed by `top_k`.

It needs a GPU. DeepGEMM is measured if `python -m scripts.benchmark.build_peers` has built it and it is on the path.
"""

import functools
import sys
from collections.abc import Callable

import serving_example as example
import torch
from benchmark import clocks
from benchmark.score import peers
from benchmark.score.inputs import ScoreInputs, make_inputs
from benchmark.score.suites import ScoreCase
from torch import Tensor

import dsa_indexer

K = 2048
CONTEXTS = {"32K": 2**15, "128K": 2**17, "1M": 2**20}
STEPS = {"prefill": (1, 2048), "decode": (16, 2)}  # requests, and the new tokens of each
CHUNK_BYTES = 512 * 2**20  # of DeepGEMM's scores in a prefill
COLUMNS = "Step", "index, µs", "DeepGEMM and top_k, µs", "index, MiB", "DeepGEMM and top_k, MiB", "Same slots"
_ROUNDS = 7
_DECODE_CALLS = 10

Step = Callable[[], Tensor]  # gives the slots


def with_index(inputs: ScoreInputs) -> Step:
    assert inputs.cache is not None and inputs.table is not None
    return functools.partial(
        example.select, inputs.cache, inputs.table, inputs.queries, inputs.weights, inputs.lengths, K
    )


def with_deepgemm(inputs: ScoreInputs) -> Step:
    """Return the step by DeepGEMM, which is spared its planning and, in a prefill, gathering the pages' keys."""
    case = inputs.case
    slots = inputs.windows.new_empty(case.rows, K)
    chunk_rows = min(case.rows, CHUNK_BYTES // (4 * case.cols)) if case.group == "prefill" else case.rows
    scores = inputs.weights.new_empty(chunk_rows, case.cols)
    chunks = []
    for first in range(0, case.rows, chunk_rows):
        rows = slice(first, first + chunk_rows)
        part = _packed_rows(inputs, rows) if case.group == "prefill" else inputs
        scoring = peers.deepgemm(part, scores)
        assert scoring, "it has a kernel for this model"
        chunks.append((scoring, part.windows.view(case.requests, -1), slots[rows]))

    def step() -> Tensor:
        for scoring, ends, out in chunks:
            dsa_indexer.top_k(scoring.launch(), ends, K, page_table=inputs.table, page_size=example.PAGE_SIZE, out=out)
        return slots

    return step


def _packed_rows(inputs: ScoreInputs, rows: slice) -> ScoreInputs:
    taken = {name: getattr(inputs, name)[rows] for name in ("queries", "weights", "starts", "windows")}
    case = inputs.case._replace(tokens=len(taken["windows"]), page_size=None)
    return inputs._replace(case=case, cache=None, table=None, **taken)


def measure(inputs: ScoreInputs) -> list[str]:
    """Return a row of the table. Its peak memory counts the scratch, the scores and the slots."""
    ways = [with_index, with_deepgemm] if "deepgemm" in peers.find_score_peers() else [with_index]
    peaks = [clocks.peak_bytes(functools.partial(_set_up_and_run, way, inputs)) for way in ways]
    steps = [way(inputs) for way in ways]
    calls = _DECODE_CALLS if inputs.case.group == "decode" else 1
    graphs, slots = zip(*(clocks.capture([step] * calls) for step in steps), strict=True)
    times = [f"{time / calls:.0f}" for time in clocks.time_in_turn(list(graphs), _ROUNDS)]
    sizes = [f"{peak / 2**20:.0f}" for peak in peaks]
    if len(ways) == 1:
        return [*times, "-", *sizes, "-", "-"]
    ours, theirs = (own[-1][:: len(own[-1]) // 16] for own in slots)  # the two scorers round differently
    return [*times, *sizes, f"{(ours[:, :, None] == theirs[:, None]).any(2).float().mean():.2%}"]


def _set_up_and_run(way: Callable[[ScoreInputs], Step], inputs: ScoreInputs) -> None:
    way(inputs)()


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


@torch.inference_mode()
def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("serving_timing.py needs a CUDA GPU; serving_example.py runs without one")
    heads = example.INDEX_HEADS
    page_size = example.PAGE_SIZE
    dsa_indexer.warm(K, heads=heads, dim=example.INDEX_DIM, key_dtype=example.FP8, page_size=page_size)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {heads} heads, k = {K}\n")
    print_row(*COLUMNS)
    print_row("---", *["--:"] * (len(COLUMNS) - 1))
    for group, (requests, tokens) in STEPS.items():
        for name, context in CONTEXTS.items():
            inputs = make_inputs(ScoreCase(group, requests, tokens, context, heads, page_size=page_size), "cuda")
            print_row(f"{group}, {requests} x {tokens} tokens, {name}", *measure(inputs))


if __name__ == "__main__":
    main()
