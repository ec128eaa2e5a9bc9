"""Cuts a failing recording down to the rows that matter."""

import bisect
import logging
from collections.abc import Callable

from torch import Tensor

from dsa_indexer.capture.recording import Recording
from dsa_indexer.ops.operator import tensors_of
from dsa_indexer.ops.windows import Windowed

_log = logging.getLogger("dsa_indexer")


def shrink(recording: Recording, fails: Callable[[Recording], bool], suspect: int | None) -> range:
    """Consecutive rows that still fail: the suspect's alone if they do, or else what bisecting both ends leaves.

    Consecutive rows keep their stride, addresses and neighbours, and some faults need many rows. Requests stay whole.
    """
    rows, group = recording.rows, _rows_per_request(recording.call)

    def still_fails(first: int, end: int) -> bool:
        failed = fails(take_rows(recording, range(first, end)))
        _log.info("rows %d to %d %s", first, end - 1, "fail" if failed else "pass")
        return failed

    if suspect is not None and still_fails(first := suspect - suspect % group, first + group):
        return range(first, first + group)
    # Whatever bisection settles on was seen to fail, even if failing is not monotone in the rows.
    ends = range(group, rows, group)
    end = min(rows, group * (1 + bisect.bisect_left(ends, True, key=lambda end: still_fails(0, end))))
    firsts = range(group, end, group)
    return range(group * bisect.bisect_left(firsts, True, key=lambda first: not still_fails(first, end)), end)


def take_rows(recording: Recording, rows: range) -> Recording:
    """Views of the given rows, which must be whole requests."""
    total = max(recording.rows, 1)

    def cut(tensor: Tensor) -> Tensor:  # it has an entry for each row, or for each request
        return tensor[rows.start * len(tensor) // total : rows.stop * len(tensor) // total]

    operator, tensors = recording.operator, tensors_of(recording.call)
    call = recording.call._replace(**{name: cut(tensors[name]) for name in operator.row_inputs if name in tensors})
    shapes = operator.outputs(call)
    outputs = {name: layout._replace(shape=shapes[name].shape) for name, layout in recording.outputs.items()}
    return Recording(call, outputs)


def _rows_per_request(call: Windowed) -> int:
    return max(call.seq_lens.shape[1], 1) if call.seq_lens is not None and call.seq_lens.dim() == 2 else call.next_n
