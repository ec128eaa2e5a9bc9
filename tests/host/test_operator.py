"""The gate's launches know an operator by its record alone. This one doubles a matrix, and its configs are faults."""

import random
from typing import NamedTuple

import torch

from dsa_indexer.gate.launches import bare_outputs, describe, judge_variants, moved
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


def test_variants_are_judged_by_tolerance_and_guard_bands():
    call, configs = Call(torch.randn(3, 5)), ["wrong", "sound", "rounds otherwise", "overruns", "sound too"]
    faults = {"wrong": "row 2: out of tolerance", "overruns": "a store landed 0 bytes past the end of out"}
    assert dict(judge_variants(DOUBLE, call, configs, random.Random(0))) == faults


def test_a_call_is_laid_bare_for_a_sanitizer_and_described():
    call = moved(Call(torch.randn(3, 9)[:, 1:6], factor=3.0), "cpu")
    assert call.matrix.stride() == (9, 1) and describe(call) == "matrix [3, 5], factor=3.0"
    assert bare_outputs(DOUBLE, call).products.untyped_storage().nbytes() == 3 * 5 * 4
