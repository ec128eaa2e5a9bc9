"""The words in which any operator's input is described."""

from collections.abc import Iterator

import torch
from torch import Tensor

from dsa_indexer.capture.layout import ALIGNMENT, Layout
from dsa_indexer.ops.operator import AnyCall
from dsa_indexer.ops.paging import table_rows
from dsa_indexer.ops.windows import RELATIVE_LENGTHS, Windowed, stated_ends
from dsa_indexer.replay.verdict import Finding


def dtype_and_shape(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {' x '.join(map(str, tensor.shape))}"


def placement(tensor: Tensor) -> str:
    layout = Layout.of(tensor)
    return f"strides {layout.strides}, address {layout.alignment} mod {ALIGNMENT}"


def options(call: AnyCall) -> Iterator[str]:
    """Name the optional arguments that were given."""
    for name, default in call._field_defaults.items():
        if isinstance(value := getattr(call, name), Tensor):
            yield f"with {name}"
        elif value != default or name == "deterministic":
            yield f"{name} {value}"


def clamped(call: Windowed, start: Tensor, end: Tensor) -> Finding | None:
    """Report the rows whose window, as `start` and `end` give it, is not the one that the call states."""
    mask = torch.zeros_like(start, dtype=torch.bool) if call.starts is None else call.starts != start
    if call.seq_lens is not None:
        mask |= stated_ends(call) != (end - start if call.relative in RELATIVE_LENGTHS else end)
    return rows_with("clamped", mask, "a length or start out of range, which is clamped")


def no_table_row(name: str, call: AnyCall, rows: int) -> Finding | None:
    """Report the rows whose request names no row of the table called `name`."""
    if (table := getattr(call, name)) is None:
        return None
    return rows_with(f"no_{name}_row", table_rows(table, call.requests, rows) < 0, f"a request outside {name}")


def rows_with(kind: str, mask: Tensor, what: str) -> Finding | None:
    """Report the rows that `mask` marks, and point at the first."""
    rows = int(mask.sum())
    first = int(mask.int().argmax())
    return Finding(kind, rows, first, f"{rows} row(s) with {what}, from row {first}") if rows else None


def most(kind: str, counts: Tensor, what: str) -> Finding | None:
    """Report the rows whose count is not zero, and point at the one with the highest."""
    rows = int(counts.count_nonzero())
    worst = int(counts.argmax())
    text = f"{rows} row(s) with {what}: up to {int(counts[worst])}, in row {worst}"
    return Finding(kind, rows, worst, text) if rows else None
