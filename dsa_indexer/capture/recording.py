"""What a capture holds: a call, and the layouts of the buffers that it was to fill."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsa_indexer.capture.layout import Layout, rebuild
from dsa_indexer.ops.operator import AnyCall, Operator, device_of, tensors_of
from dsa_indexer.ops.top_k.operator import TOP_K

_OPERATORS = {operator.call_type: operator for operator in (TOP_K,)}  # those that are captured and replayed


def operator_of(call: AnyCall) -> Operator:
    return _OPERATORS[type(call)]


class Recording(NamedTuple):
    call: AnyCall
    outputs: dict[str, Layout]  # only those that were asked for
    ignored: tuple[str, ...] = ()  # the entries of a foreign file that the call leaves out

    @staticmethod
    def with_dense_outputs(call: AnyCall, values: bool = False, counts: bool = False) -> "Recording":
        wanted = {"out": True, "out_values": values, "out_counts": counts}
        outputs = operator_of(call).outputs(call)
        return Recording(call, {name: Layout.dense(output.shape) for name, output in outputs.items() if wanted[name]})

    @property
    def operator(self) -> Operator:
        return operator_of(self.call)

    @property
    def rows(self) -> int:
        return self.outputs["out"].shape[0]

    @property
    def nbytes(self) -> int:
        """Of the inputs, were they dense, and the outputs."""
        outputs = self.operator.outputs(self.call)
        written = sum(layout.extent * outputs[name].dtype.itemsize for name, layout in self.outputs.items())
        return written + sum(tensor.nbytes for tensor in tensors_of(self.call).values())

    def new_buffers(self) -> dict[str, Tensor]:
        """Laid out as the recorded ones."""
        outputs, device = self.operator.outputs(self.call), device_of(self.call)
        return {
            name: rebuild(torch.zeros(1, dtype=outputs[name].dtype).expand(layout.extent), 0, layout, device)
            for name, layout in self.outputs.items()
        }

    def arguments(self) -> dict[str, Any]:
        """The keywords that make the operator's function repeat the call."""
        return self.call._asdict() | self.new_buffers()
