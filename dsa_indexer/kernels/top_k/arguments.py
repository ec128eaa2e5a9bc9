"""The kernel's run-time arguments, as entry.py puts them together. Strides count bytes. An address of 0 means None."""

from typing import NamedTuple

from cutlass import Int32, Int64

from dsa_indexer.kernels.primitives.windows import Windows


class Inputs(NamedTuple):
    scores: Int64
    row_stride: Int64
    rows: Int32
    rows_per_team: Int32  # that it takes at a time: see sharing.py
    early: Int32  # 1 only if each team has one row, whose window it may then look at early: see opening.py
    k: Int32
    windows: Windows
    tie_flip: Int32  # see select/keys.py
    deterministic: Int32
    scratch: Int64
