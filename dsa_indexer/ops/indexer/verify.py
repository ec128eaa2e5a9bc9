"""Decides whether scores are ones that the contract allows, and says which is wrong if not."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from dsa_indexer.ops.indexer.call import Call, Result, shape_of
from dsa_indexer.ops.indexer.reference import write_windows
from dsa_indexer.ops.operator import Fault
from dsa_indexer.ops.windows import bounds

# exact:      for inputs on which no sum rounds, in any order.
# contract:   for long rows of normal inputs, a share of the row's largest score.
# magnitudes: a share of what the score would be if nothing cancelled. It takes rounding errors to have random signs.
Accuracy = Literal["exact", "contract", "magnitudes"]

# By the bytes of an item. Hopper's tensor cores sum FP8 products in some 14 bits.
_SHARE_OF_LARGEST = {1: 1e-3, 2: 1e-4}
_SHARE_OF_MAGNITUDE = {1: 2**-9, 2: 2**-16}


class Expected(NamedTuple):
    scores: Tensor  # fp64
    tolerance: Tensor | float
    inside: Tensor  # whether a score lies in its row's window


def expect(call: Call, accuracy: Accuracy = "magnitudes") -> Expected:
    (rows, cols), device, item_bytes = shape_of(call), call.queries.device, call.queries.itemsize
    scores = write_windows(call, torch.zeros(rows, cols, dtype=torch.float64, device=device))
    tolerance: Tensor | float = 0.0
    if accuracy == "contract" and cols:
        tolerance = _SHARE_OF_LARGEST[item_bytes] * scores.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True)
    elif accuracy == "magnitudes":
        magnitudes = write_windows(call, torch.zeros_like(scores), lambda inputs: inputs.double().abs())
        tolerance = _SHARE_OF_MAGNITUDE[item_bytes] * magnitudes
    (start, end), column = bounds(call, rows, cols, device), torch.arange(cols, device=device)
    return Expected(scores, tolerance, (column >= start[:, None]) & (column < end[:, None]))


def find_fault(
    call: Call, result: Result, expected: Expected | None = None, outside: float = -math.inf
) -> Fault | None:
    """The first wrong score, or None. Around the windows there must be `outside`, such as what `out` held before."""
    wanted, tolerance, inside = expected or expect(call)
    if result.scores.shape != wanted.shape:
        return Fault(0, f"the scores have shape {list(result.scores.shape)}, not {list(wanted.shape)}")
    got = result.scores.double()
    close = ((got - wanted).abs() <= tolerance) & got.isfinite() & wanted.isfinite()
    wrong = ~torch.where(inside, close | (got == wanted) | (got.isnan() & wanted.isnan()), got == outside)
    if not wrong.any():
        return None
    place = row, column = divmod(int(wrong.flatten().byte().argmax()), wrong.shape[1])
    found, others = f"column {column} is {float(got[place]):.9g}", f"({int(wrong.sum())} wrong in all)"
    if not inside[place]:
        return Fault(row, f"{found}, though it is outside the window {others}")
    allowed = float(torch.as_tensor(tolerance).expand_as(wanted)[place])
    return Fault(row, f"{found}, not {float(wanted[place]):.9g} within {allowed:.3g} {others}")
