"""The scorer's run-time arguments. A `Table` here may hold floats or whole vectors; its strides count bytes."""

from typing import NamedTuple

from cutlass import Int32, Int64

from dsa_indexer.kernels.primitives.tables import Divisor, Requests, Table
from dsa_indexer.kernels.primitives.windows import Windows


class Queries(NamedTuple):
    vectors: Table  # [rows, heads]
    weights: Table  # [rows, heads], or absent
    bf16_weights: Int32  # 1 if weights of two bytes are bf16, and 0 if fp16
    heads: Int32


class Keys(NamedTuple):
    """Packed keys are one page that holds them all."""

    vectors: Table  # [pages, keys per page]
    scales: Table  # [pages, keys per page], or absent
    table: Table  # [requests, pages per request]
    pages: Int32
    page_shift: Int32  # log2 of the keys per page
    cache_policy: Int64  # for TMA
    requests: Requests


class Tiling(NamedTuple):
    """How the rows are cut into row tiles, and those dealt to blocks. It depends on shapes, never on lengths."""

    rows_per_request: Int32  # that share their keys. Packed rows all do.
    query_tiles: Int32  # in a row tile: 1, 2 or 4
    row_tiles_per_request: Divisor
    row_tiles: Int32
    row_tiles_per_wave: Int32
    blocks_per_wave: Divisor
    stages: Int32
    item_cost: Int32  # the time that it takes to begin a work item, in key tiles


class Inputs(NamedTuple):
    queries: Queries
    keys: Keys
    windows: Windows
    min_length: Int32  # at least 1. A shorter window needs no scores, and may get some or none.
    tiling: Tiling
