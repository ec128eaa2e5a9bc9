"""What every operator's suite is made of: one call through many variants, judged or laid bare for a sanitizer."""

import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dsa_indexer.capture.layout import Layout, rebuild, surroundings
from dsa_indexer.harness.guarded import Guard
from dsa_indexer.ops.operator import AnyCall, Operator, device_of, map_tensors


def judge_variants(
    operator: Operator, call: AnyCall, configs: Sequence[Any], chance: random.Random, repeats: int = 1,
) -> Iterator[tuple[Any, str]]:  # fmt: skip
    """Each config that fails, with its first fault. Launches write to poisoned buffers between guard bands.

    Args:
        chance: Decides which launches also write the optional outputs.
        repeats: Launches of each config, for faults that strike only now and then.
    """
    operator.validate(call)
    expected = operator.reference(call)
    for config in configs:
        for _ in range(repeats):
            guard = Guard(call, operator)
            result = guard.outputs(**{name: chance.random() < 0.5 for name in operator.result_type._fields[1:]})
            operator.run(call, result, config)
            if fault := guard.find_damage() or operator.find_fault(call, result, expected):
                yield config, str(fault)
                break


def moved(call: AnyCall, device: str) -> AnyCall:
    """Each tensor keeps its strides, its alignment and what lies around it, and its allocation ends there.

    One that is on such a device already stays where it is.
    """
    target = torch.device(device)

    def move(tensor: Tensor) -> Tensor:
        if tensor.device.type == target.type:
            return tensor
        return rebuild(*surroundings(tensor), Layout.of(tensor), target)

    return map_tensors(call, move)


def bare_outputs(operator: Operator, call: AnyCall) -> Any:
    """A result of exactly the right size, since guard bands would hide a stray store from memcheck."""
    outputs = operator.outputs(call).values()
    return operator.result_type(*(torch.empty(shape, dtype=dtype, device=device_of(call)) for shape, dtype in outputs))


def captured(step: Callable[[], None], on_gpu: bool) -> Callable[[], None]:
    """`step` as a CUDA graph to replay. The CPU just repeats it."""
    step()  # loads the binary, which a capture may not
    if not on_gpu:
        return step
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def describe(call: AnyCall) -> str:
    """The arguments that were given, for a report."""
    return ", ".join(
        f"{name} {list(value.shape)}" if isinstance(value, Tensor) else f"{name}={value}"
        for name, value in call._asdict().items()
        if isinstance(value, Tensor) or value != call._field_defaults.get(name)
    )
