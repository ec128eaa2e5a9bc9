"""Runs a server's layer as `ours`, with the plugin on, and as `server`, with it off. The server must be installed."""

import functools
import importlib
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from ..results import Measurement, Results
from ..summary import Comparison, leads
from ..tasks import Task
from ..workload import Way, Workload
from .batch import Batch, Layer

_KEYS_PAST_L2 = 2**22  # tokens of all of a graph's layers
_MOST_LAYERS = 4
_SAMPLED_ROWS = 16
_LEAST_SHARED = 0.85  # of the server's slots. SGLang rounds V4.1's scores to bf16, and its blocks' edges add to that.


@functools.cache
def load_server(server: str) -> tuple[Any, Any]:
    """Start as much of a server as its layers need, and return its plugin and the module that builds them."""
    os.environ["DSA_INDEXER_PLUGIN"] = "1"
    if server == "vllm":
        importlib.import_module("vllm.plugins").load_general_plugins()
        importlib.import_module("vllm.v1.worker.workspace").init_workspace_manager(torch.device("cuda", 0))
    else:
        importlib.import_module("sglang.srt.plugins").load_plugins()
        importlib.import_module("sglang.srt.runtime_context").get_context().override_server_args().install()
    plugin = importlib.import_module(f"dsa_indexer.integrations.servers.{server}").PLUGIN
    return plugin, importlib.import_module(f"{__package__}.{server}_layers")


class LayerWorkload(Workload):
    def __init__(self, task: Task) -> None:
        case = task.case
        server, _, phase = task.suite.partition("-")
        self._plugin, builders = load_server(server)
        batch = Batch([(case.context, case.tokens)] * case.requests, case.context, task.device, phase == "decode")
        count = min(_MOST_LAYERS, max(1, _KEYS_PAST_L2 // (case.requests * case.context))) if batch.is_decode else 1
        torch.manual_seed(0)
        self.layers = [builders.LAYERS[case.group](batch) for _ in range(count)]
        self.passes = _MOST_LAYERS // count
        self.moved_bytes = 0

    def ways(self, kernel: str, inputs: Layer) -> list[Way]:
        def run(is_on: bool) -> Tensor:
            with mock.patch.object(self._plugin, "is_on", is_on and self._plugin.is_on):
                return inputs.run()

        expected = run(False).clone()
        launch = functools.partial(run, kernel == "ours")
        launch()  # so that whatever either compiles is ready before a graph is captured
        return [Way(launch, lambda slots: slots, functools.partial(_share_missing, expected), 1 - _LEAST_SHARED)]

    def changing_inputs(self) -> Iterator[Layer]:
        return iter(())


def _share_missing(expected: Tensor, slots: Tensor) -> float:
    """Return the largest share of the server's slots that a row lacks, among some rows. The tests are exact."""
    rows = range(0, len(slots), max(1, len(slots) // _SAMPLED_ROWS))
    return max(1 - float(torch.isin(expected[row], slots[row]).float().mean()) for row in rows)


def servers_legend(results: Results) -> str:
    return (
        "Microseconds per call of a server's own indexer layer, with the plugin on (`ours`) and off (`server`). A case "
        "is the layer, and requests x new tokens of each x tokens of context."
    )


def summarize_servers(results: Results, rows: list[Measurement]) -> list[Comparison]:
    return leads(rows)
