"""What one call of `index` reads, and the scoring and the selection that it stands for."""

from typing import NamedTuple

from torch import Tensor

from dsa_indexer.ops.indexer.call import Call as Scoring
from dsa_indexer.ops.top_k.call import Call as Selection
from dsa_indexer.ops.windows import RELATIVE_LENGTHS


class Call(NamedTuple):
    """The inputs of `index`, under its own names, so that `index(**call._asdict())` repeats it."""

    queries: Tensor
    keys: Tensor
    weights: Tensor | None
    seq_lens: Tensor | None
    k: int
    key_scales: Tensor | None = None
    key_table: Tensor | None = None
    starts: Tensor | None = None
    next_n: int = 1
    compress_ratio: int = 1
    deterministic: bool | None = False  # None only on the way into the custom op, which decides when it runs
    ties: str = "first"
    offsets: Tensor | None = None
    page_table: Tensor | None = None
    page_size: int | None = None
    requests: Tensor | None = None
    relative: str | None = None
    drop_masked: bool = False


def scoring_of(call: Call) -> Scoring:
    requests = None if call.key_table is None else call.requests
    relative = "lengths" if call.relative in RELATIVE_LENGTHS else None
    return Scoring._make(call[:4] + call[5:10] + (requests, relative))


def selection_of(call: Call, scores: Tensor) -> Selection:
    requests = None if call.page_table is None else call.requests
    return Selection._make((scores, call.seq_lens, call.k, *call[7:15], requests, *call[16:]))


def count_requests(call: Call, rows: int) -> int:
    return rows // call.next_n if call.seq_lens is None else call.seq_lens.shape[0]
