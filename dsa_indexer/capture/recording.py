"""What a capture holds: a call, and the layouts of the buffers that it was to fill."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsa_indexer.capture.layout import Layout, rebuild
from dsa_indexer.ops.top_k.call import Call

OUTPUTS = ("out", "out_values", "out_counts")  # `top_k`'s keywords, in the order of TopKResult's fields


class Recording(NamedTuple):
    call: Call
    outputs: dict[str, Layout]  # only those that were asked for
    ignored: tuple[str, ...] = ()  # the entries of a foreign file that the call leaves out

    @staticmethod
    def with_dense_outputs(call: Call, values: bool = False, counts: bool = False) -> "Recording":
        wanted = [name for name, asked in zip(OUTPUTS, (True, values, counts), strict=True) if asked]
        return Recording(call, {name: Layout.dense(output_shape(name, call)) for name in wanted})

    def arguments(self) -> dict[str, Any]:
        """The keywords that make `top_k` repeat the call, with new output buffers."""
        arguments = self.call._asdict()
        for name, layout in self.outputs.items():
            memory = torch.zeros(layout.extent, dtype=output_dtype(name, self.call))
            arguments[name] = rebuild(memory, 0, layout, self.call.scores.device)
        return arguments


def map_tensors(call: Call, change: Callable[[Tensor], Tensor]) -> Call:
    return Call._make(change(value) if isinstance(value, Tensor) else value for value in call)


def output_shape(name: str, call: Call) -> tuple[int, ...]:
    rows = call.scores.shape[0]
    return (rows,) if name == "out_counts" else (rows, call.k)


def output_dtype(name: str, call: Call) -> torch.dtype:
    return call.scores.dtype if name == "out_values" else torch.int32
