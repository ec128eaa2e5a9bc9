"""The runner knows an operator by its record and driver alone. This one doubles a matrix; its configs are faults."""

from typing import NamedTuple

import pytest
import torch

from dsa_indexer.gate.runner import describe, run_case, sanitize_case
from dsa_indexer.gate.suite import Case, Driver, Launch, moved
from dsa_indexer.ops.operator import Fault, Operator, Output


class Call(NamedTuple):
    matrix: torch.Tensor
    factor: float = 2.0


class Result(NamedTuple):
    products: torch.Tensor


def run(call, result, config):
    out = result.products.copy_(call.matrix * call.factor)
    match config:
        case "rounds otherwise":
            out[1] = out[1].nextafter(torch.tensor(0.0))
        case "wrong":
            out[2] += 1
        case "overruns":
            out.as_strided((1,), (1,), out.storage_offset() + out.numel()).zero_()


def find_fault(call, result, expected):
    rows = (~result.products.isclose(expected)).any(1).nonzero()
    return Fault(int(rows[0]), "out of tolerance") if len(rows) else None


DOUBLE = Operator(
    call_type=Call,
    result_type=Result,
    outputs=lambda call: {"out": Output(tuple(call.matrix.shape), torch.float32)},
    row_inputs=("matrix",),
    validate=lambda call: None,
    run=run,
    describe=str,
    reference=lambda call: call.matrix * call.factor,
    find_fault=find_fault,
)


class Doubler(Driver):
    operator = DOUBLE

    def launches(self, trial, form):
        return [Launch(config, self.some_outputs(form)) for config in self.draw]

    def sanitized_launches(self, number, trial, sparingly):
        return [(form, launch) for form in trial.forms for launch in self.launches(trial, form)]

    def run(self, call, result, workspace, launch):
        DOUBLE.run(call, result, launch.variant)

    def expect(self, trial, form):
        return DOUBLE.reference(form.call)

    def find_fault(self, call, result, expected, launch):
        return DOUBLE.find_fault(call, result, expected)

    def label(self, launch):
        return launch.variant


class Doublers:
    def driver(self, case, configs, device, small):
        return Doubler(case, configs, device)


def one_call(draw):
    yield Call(torch.randn(3, 5))


def test_variants_are_judged_by_tolerance_and_guard_bands():
    configs = ["wrong", "sound", "rounds otherwise", "overruns", "wrong", "sound too"]
    assert run_case(Doublers(), Case(one_call), configs, "cpu") == [
        "trial 0 (matrix [3, 5]) on wrong: row 2: out of tolerance",
        "trial 0 (matrix [3, 5]) on overruns: a store landed 0 bytes past the end of out",
    ]


def test_a_sanitizer_gets_outputs_with_no_room_to_overrun():
    sanitize_case(Doublers(), Case(one_call), ["sound"], "cpu", "memcheck")
    with pytest.raises(RuntimeError, match="out of bounds"):
        sanitize_case(Doublers(), Case(one_call), ["overruns"], "cpu", "memcheck")


@pytest.mark.parametrize("method", ["launches", "graphs", "memory"])
@pytest.mark.parametrize(
    ("build", "configs", "missing"), [(one_call, [], "launch"), (lambda _: [], ["sound"], "trial")]
)
def test_a_case_that_runs_nothing_does_not_pass(method, build, configs, missing):
    case = Case(build, method=method)
    with pytest.raises(RuntimeError, match=f"no {missing}"):
        run_case(Doublers(), case, configs, "cpu")
    with pytest.raises(RuntimeError, match=f"no {missing}"):
        sanitize_case(Doublers(), case, configs, "cpu", "memcheck")


def test_a_call_keeps_its_layout_and_is_described():
    call = moved(Call(torch.randn(3, 9)[:, 1:6], factor=3.0), "cpu")
    assert call.matrix.stride() == (9, 1) and describe(call) == "matrix [3, 5], factor=3.0"
