"""Refuses bad arguments before anything is launched: those that `score` or `top_k` would, and too wide a row."""

from dsa_indexer.ops.index.call import Call, count_requests, scoring_of
from dsa_indexer.ops.index.chunks import MAX_COLS
from dsa_indexer.ops.indexer import validation as scoring
from dsa_indexer.ops.top_k.validation import validate_choice


def validate(call: Call) -> tuple[int, int]:
    """Raise TypeError or ValueError, naming the argument, unless `call` is within the contract.

    Returns the rows and columns of its scores, which are slow to read again.
    """
    rows, cols = scoring.validate(scoring_of(call))
    if cols > MAX_COLS:
        raise ValueError(
            f"{'keys' if call.key_table is None else 'key_table'} may give a row at most {MAX_COLS} columns, which "
            f"fill the scratch, got {cols}: pass only the keys in use, or call score and then top_k"
        )
    if call.requests is not None and call.key_table is None and call.page_table is None:
        raise ValueError("requests needs key_table or page_table too, got None for both")
    validate_choice(call, rows, count_requests(call, rows), call.queries.device)
    return rows, cols
