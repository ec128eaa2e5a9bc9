"""The GPU time of one layer's scoring and selection, as each server's plugin calls them and as the server does.

It needs a GPU and the benchmark's peers, but neither server. Both score with DeepGEMM. SGLang then selects with its
top-k v2. vLLM's top-k is not among the peers, so `top_k` stands in for it, and its gain is that of the scoring alone.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from benchmark import clocks
from benchmark.score import peers
from benchmark.score.inputs import ScoreInputs, make_inputs
from benchmark.score.suites import ScoreCase
from benchmark.top_k.peers import library_path
from torch import Tensor

from dsa_indexer import top_k
from dsa_indexer.integrations.servers.calls import Scores, score_packed, score_paged, select

K, HEADS, PAGE_SIZE = 2048, 64, 64
CASES = [
    ScoreCase("prefill", 1, 2048, 8192, HEADS),
    ScoreCase("prefill", 1, 4096, 32768, HEADS),
    ScoreCase("prefill", 1, 1024, 131072, HEADS),
    ScoreCase("decode", 1, 1, 131072, HEADS, page_size=PAGE_SIZE),
    ScoreCase("decode", 16, 1, 32768, HEADS, page_size=PAGE_SIZE),
    ScoreCase("decode", 16, 2, 131072, HEADS, page_size=PAGE_SIZE),
    ScoreCase("decode", 64, 1, 163840, HEADS, "mixed", page_size=PAGE_SIZE),
]
_ROUNDS, _DECODE_LAYERS = 7, 8  # enough layers that a step's keys are not in L2

Step = Callable[[], object]


def vllm(inputs: ScoreInputs, theirs: Tensor, ours: Tensor) -> tuple[Step, Step]:
    """The stock step and the plugin's. They write columns."""
    scores = _deepgemm(inputs)
    return (
        lambda: top_k(scores(), inputs.windows, K, out=theirs),
        lambda: select(_score(inputs, inputs.case.cols), inputs.windows, K, out=ours),
    )


def sglang(inputs: ScoreInputs, theirs: Tensor, ours: Tensor) -> tuple[Step, Step]:
    """The same. They write offset columns in a prefill, and slots in a decode step."""
    kernels, lengths, starts = _sglang_top_k(), inputs.windows, inputs.starts
    if inputs.table is None:
        scores = _deepgemm(inputs)
        return (
            lambda: kernels.transform_ragged(scores(), lengths, None, starts, theirs),
            lambda: select(_score(inputs, 0), lengths, K, starts=starts, offsets=starts, out=ours),
        )
    case, table = inputs.case, inputs.table.repeat_interleave(inputs.case.tokens, 0)
    # On Hopper it makes each draft token a request.
    scores = _deepgemm(inputs._replace(case=case._replace(requests=case.rows, tokens=1), table=table))
    plan = lengths.new_zeros(case.rows + 1, 2)
    kernels.plan(lengths, plan, -1)
    return (
        lambda: kernels.transform_paged(scores(), lengths, table, theirs, PAGE_SIZE, plan, None),
        lambda: select(_score(inputs, 0), lengths, K, page_table=table, page_size=PAGE_SIZE, out=ours),
    )


def _score(inputs: ScoreInputs, compressed_width: int) -> Scores:
    case, queries, weights = inputs.case, inputs.queries, inputs.weights
    if inputs.cache is None or inputs.table is None:
        # With one request, a window's length is its end.
        kv = inputs.keys[: case.cols], inputs.scales[: case.cols]
        return score_packed(queries, kv, weights, inputs.starts, inputs.windows, compressed_width=compressed_width)
    batch, cache = (case.requests, case.tokens), inputs.cache.unflatten(1, (PAGE_SIZE, 1, -1))
    return score_paged(
        queries.unflatten(0, batch), cache, weights, inputs.windows.view(batch), inputs.table, case.cols,
        deterministic=False,
    )  # fmt: skip


def _deepgemm(inputs: ScoreInputs) -> Callable[[], Tensor]:
    """It is spared its planning, which a server does once for all layers."""
    way = peers.deepgemm(inputs)
    assert way, "it has a kernel for this model"
    return lambda: way.launch()[: inputs.case.rows]


@functools.cache
def _sglang_top_k() -> Any:
    import tvm_ffi

    return tvm_ffi.load_module(str(library_path("sglang_v2")))


def measure(server: Callable[[ScoreInputs, Tensor, Tensor], tuple[Step, Step]], layers: list[ScoreInputs]) -> list[str]:
    theirs, ours = layers[0].windows.new_zeros(2, layers[0].case.rows, K)
    ways = list(zip(*(server(layer, theirs, ours) for layer in layers), strict=True))
    for steps in ways:
        steps[0]()  # loads the binaries
    graphs = [clocks.capture(steps)[0] for steps in ways]
    stock, plugin = (time / len(layers) for time in clocks.time_in_turn(graphs, _ROUNDS))
    theirs, ours = (slots[:: max(len(slots) // 16, 1)] for slots in (theirs, ours))
    shared = (ours[:, :, None] == theirs[:, None]).any(2).float().mean()  # the two scorers round differently
    return [f"{stock:.1f}", f"{plugin:.1f}", f"{stock / plugin:.2f}", f"{shared:.2%}"]


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


@torch.inference_mode()
def main() -> None:
    if not torch.cuda.is_available() or "deepgemm" not in peers.find_score_peers():
        sys.exit("serving_plugins.py needs a CUDA GPU, and the peers of `python -m scripts.benchmark.build_peers`")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {HEADS} heads, k = {K}, free order\n")
    print_row("Server", "Step", "Stock, µs", "Plugin, µs", "Times as fast", "Same slots")
    print_row("---", "---", *["--:"] * 4)
    for name, server in ("vLLM", vllm), ("SGLang", sglang):
        for case in CASES:
            inputs = make_inputs(case, "cuda")
            layers = [inputs.next_layer() for _ in range(_DECODE_LAYERS if case.group == "decode" else 1)]
            step = f"{case.group}, {case.requests} x {case.tokens} x {case.cols}, {case.lengths}"
            print_row(name, step, *measure(server, layers))


if __name__ == "__main__":
    main()
