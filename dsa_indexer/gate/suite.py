"""What the runner needs to know of an operator. Each folder under cases/ fills in a `Suite`.

A suite lists families of binaries. A family lists its cases, and makes a driver for each. A case builds trials, which
are calls that must agree. The driver says which launches a call gets, starts them, and judges their results.
"""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from dsa_indexer.capture.layout import Layout, rebuild, surroundings
from dsa_indexer.ops.operator import AnyCall, Operator, map_tensors
from dsa_indexer.ops.score.reference import Accuracy

STALE = 0xFF  # repeated, it is NaN in every dtype


class Form(NamedTuple):
    """One call of a trial, with the layout that its outputs must have."""

    call: AnyCall
    shared: tuple[slice, slice] = (slice(None), slice(None))  # the scores that every form of its trial has
    out_stride: int | None = None  # the driver's choice if None
    out_alignment: int = 0  # the bytes by which an output with `out_stride` starts past an aligned address


class Trial(NamedTuple):
    """Calls that must each be right. Those of `score` must also give their shared scores the same bits."""

    forms: Sequence[Form]
    accuracy: Accuracy = "exact"
    few_sms: int | None = None  # each variant of `score` also runs on so few SMs, or on 1 to 3 by chance

    def changed(self, change: Callable[[AnyCall], AnyCall]) -> "Trial":
        return self._replace(forms=[form._replace(call=change(form.call)) for form in self.forms])


@dataclass
class Case:
    """One kind of hard input, and how the runner treats it."""

    build: Callable[[Any], Iterable[Any]]  # from the operator's draw to trials, or to calls that stand alone
    name: str = ""  # also the seed. The default is the name of `build`.
    method: Literal["launches", "graphs", "memory"] = "launches"  # see runner.py
    dtypes: Collection[str] | None = None  # those for which it makes sense, if not all
    repeats: int = 1  # of each launch of `top_k`, for faults that strike only now and then
    max_launches: int | None = None  # of each call of `index`, which otherwise gets every variant
    large: bool = False  # it takes gigabytes, which are given back afterwards
    sanitized: int = 2  # how many of its first trials a sanitizer watches
    racechecked: int | None = None  # the same for racecheck, which is far slower, if it is to watch fewer

    def __post_init__(self) -> None:
        self.name = self.name or self.build.__name__

    def suits(self, dtype: str) -> bool:
        return self.dtypes is None or dtype in self.dtypes

    def trials_under(self, tool: str) -> int:
        """Count the trials that this tool of compute-sanitizer watches."""
        if tool == "racecheck" and self.racechecked is not None:
            return self.racechecked
        return self.sanitized


class Launch(NamedTuple):
    """One way to run a call."""

    variant: Any  # a config of the JIT, or an `IndexVariant`
    outputs: dict[str, Layout]  # those to write, under their keywords
    workspace: Layout | None = None
    sms: int | None = None  # to plan for, in place of the GPU's own number
    masks: bool = False  # whether `score` writes -inf around the windows


class Driver(ABC):
    """Takes one case through some configs of one operator. `draw` is the raw material that the case builds from."""

    operator: Operator

    def __init__(self, case: Case, draw: Any, device: str) -> None:
        self.case = case
        self.draw = draw
        self.device = device
        self.random = random.Random(case.name)  # not the draw's, so that the launches do not change the inputs

    def trials(self) -> Iterator[Trial]:
        """Build the case's trials one at a time, and put each on the device."""
        for built in self.case.build(self.draw):
            trial = built if isinstance(built, Trial) else Trial([Form(built)])
            yield trial.changed(lambda call: moved(call, self.device))

    @abstractmethod
    def launches(self, trial: Trial, form: Form) -> list[Launch]:
        """List the launches that one call gets."""

    def repeated_launches(self, trial: Trial, form: Form) -> list[Launch]:
        """List the launches to repeat on every trial's inputs, in a graph or while memory is watched."""
        return self.launches(trial, form)

    @abstractmethod
    def sanitized_launches(self, number: int, trial: Trial, sparingly: bool) -> Iterator[tuple[Form, Launch]]:
        """List the launches of the case's trial `number` that a sanitizer watches. Racecheck asks `sparingly`."""

    @abstractmethod
    def run(self, call: AnyCall, result: Any, workspace: Tensor | None, launch: Launch) -> None:
        """Start the launch on the current stream."""

    @abstractmethod
    def expect(self, trial: Trial, form: Form) -> Any:
        """Compute what `find_fault` compares with, once for all launches of a call."""

    @abstractmethod
    def find_fault(self, call: AnyCall, result: Any, expected: Any, launch: Launch) -> object:
        """Say what is wrong with a result, or return None."""

    def shared_bits(self, form: Form, result: Any, expected: Any) -> Tensor | None:
        """Return the part of a right result that all launches of a trial must agree on, if they could differ."""
        return None

    @abstractmethod
    def label(self, launch: Launch) -> str:
        """Name a launch for the report."""

    def some_outputs(self, form: Form) -> dict[str, Layout]:
        """Lay out the first output, and the optional ones by chance.

        A third of the launches get no optional output at all, since that call has the kernels' fastest path.
        """
        outputs = self.operator.outputs(form.call)
        first, *optional = outputs
        chance = 0.0 if self.random.random() < 1 / 3 else 0.5
        layouts = {}
        for name in [first, *(name for name in optional if self.random.random() < chance)]:
            shape = outputs[name].shape
            if form.out_stride and len(shape) == 2:
                layouts[name] = Layout(shape, (form.out_stride, 1), form.out_alignment)
            else:
                layouts[name] = Layout.dense(shape)
        return layouts


class Family(Protocol):
    """Binaries that can all run the same calls. `str` names the family in the report."""

    @property
    def dtype(self) -> str: ...

    def serves(self, k: int) -> bool:
        """Tell whether `--k` selects the family. It selects every family of an operator that has no k."""

    def configs(self, arch: str, like: str | None = None) -> Sequence[Any]:
        """List the JIT's configs, built for `arch`, with the code path of `like` if that is given."""

    def cases(self) -> Sequence[Case]:
        """List the cases that the family runs."""

    def driver(self, case: Case, configs: Sequence[Any], device: str, small: bool) -> Driver:
        """Make the driver of a case. `small` asks for small inputs that are built on the host, as for a sanitizer."""


class Suite(NamedTuple):
    """The families of one operator."""

    kernel_name: str  # part of every kernel's name: a sanitizer would spend most of its time on torch's
    families: Sequence[Family]
    sample: Sequence[Family]  # those of `--quick` and of the sanitizers
    other_families: Sequence[Family] = ()  # that a user's calls may compile, for `dsa-indexer cache` to name


def moved(call: AnyCall, device: str) -> AnyCall:
    """Move a call's tensors to `device`, unless they are on such a device already.

    Each keeps its strides, its alignment and what lies around it, and its allocation ends there.
    """
    target = torch.device(device)

    def move(tensor: Tensor) -> Tensor:
        if tensor.device.type == target.type:
            return tensor
        return rebuild(*surroundings(tensor), Layout.of(tensor), target)

    return map_tensors(call, move)
