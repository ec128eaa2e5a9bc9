"""Refuses bad arguments before anything is launched. It looks at metadata only, never at a tensor's contents."""

import torch

from dsa_indexer.ops.checks import require_int, require_tensor
from dsa_indexer.ops.operator import AnyCall
from dsa_indexer.ops.placement import validate_placement
from dsa_indexer.ops.top_k.call import Call
from dsa_indexer.ops.top_k.plan import MAX_COLS, MAX_K, MAX_ROWS
from dsa_indexer.ops.windows import validate_windows

SCORE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def validate(call: Call) -> int:
    """Raise TypeError or ValueError, naming the argument, unless `call` is within the contract.

    Returns the number of rows, which is slow to read again.
    """
    scores = call.scores
    require_tensor("scores", scores, SCORE_DTYPES, None)
    shape, device = scores.shape, scores.device
    if len(shape) != 2:
        raise ValueError(f"scores must have shape [rows, cols], got {list(shape)}")
    rows, cols = shape
    if rows > MAX_ROWS or cols > MAX_COLS:
        raise ValueError(f"scores may have at most {MAX_ROWS} rows and {MAX_COLS} columns, got {list(shape)}")
    if call.requests is not None and call.page_table is None:
        raise ValueError("requests needs page_table too, got page_table=None")
    validate_choice(call, rows, validate_windows(call, rows, device), device)
    return rows


def validate_choice(call: AnyCall, rows: int, batch: int, device: torch.device) -> None:
    """The arguments that say how many columns are chosen, how ties fall and what is written, for any operator."""
    require_int("k", call.k, MAX_K)
    if call.ties not in ("first", "last"):
        raise ValueError(f"ties must be 'first' or 'last', got {call.ties!r}")
    if call.relative is not None and call.relative not in ("lengths", "indices", "both"):
        raise ValueError(f"relative must be None, 'lengths', 'indices' or 'both', got {call.relative!r}")
    if type(call.drop_masked) is not bool:
        raise TypeError(f"drop_masked must be a bool, got {type(call.drop_masked).__name__}")
    validate_placement(call, rows, batch, device)
