"""What the timing loop needs of an operator: a case's inputs, and each kernel's ways to run them."""

import abc
import functools
import itertools
import random
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from torch import Tensor

INPUT_BYTES = 2**28  # a graph's inputs exceed L2 when they are large, as they do in a model
_MOST_SHAPES = 8192  # enough for every kernel of the three host suites

Launch = Callable[[], Any]


class Way(NamedTuple):
    """One way to run a kernel on one set of inputs, and to judge its answer."""

    launch: Launch
    output: Callable[[Any], Tensor]  # finds the answer, given what `launch` returned
    error: Callable[[Tensor], float]  # of an answer. That of a selection is 0 if it is right, and 1 if not.
    tolerance: float = 0


class Workload(abc.ABC):
    """The tensors of one task. Each operator has a subclass."""

    layers: list[Any]  # sets of inputs at different addresses, which a graph walks through
    passes: int  # how often it does so
    moved_bytes: int  # one read of the live inputs and one write of the outputs
    flops: int = 0

    @abc.abstractmethod
    def ways(self, kernel: str, inputs: Any) -> list[Way]:
        """Return the ways in which a kernel can run these inputs, which may be none."""

    @abc.abstractmethod
    def changing_inputs(self) -> Iterator[Any]:
        """Yield views of the first layer without end, each in another shape."""


@functools.cache
def changing_shapes(rows: int, cols: int) -> Iterator[tuple[int, int]]:
    """Yield shapes of over three quarters of these sizes, in random order.

    All callers in a process share one iterator for each size, so no shape recurs while others are left.
    """
    heights = range(rows, rows * 3 // 4, -1)
    widths = range(cols, cols * 3 // 4, -1)
    count = len(heights) * len(widths)
    for number in itertools.cycle(random.Random(0).sample(range(count), min(count, _MOST_SHAPES))):
        height, width = divmod(number, len(widths))
        yield heights[height], widths[width]


def list_peers(title: str, wanted: Collection[str], found: Collection[str]) -> str:
    """Say which peers are at hand, and how to get the others."""
    text = f"{title}: {', '.join(found) or 'none'}."
    if skipped := [name for name in wanted if name not in found]:
        text += f" Skipped: {', '.join(skipped)}, which `python -m scripts.benchmark.build_peers` builds."
    return text
