"""Cuts a failing recording down to the rows that matter."""

import bisect
import logging
from collections.abc import Callable

from torch import Tensor

from dsa_indexer.capture.recording import Recording
from dsa_indexer.ops.operator import AnyCall, tensors_of
from dsa_indexer.ops.windows import Windowed, is_staggered

_MAX_DRAFT_ROWS = 8  # a request of more rows is a prefill, which may be all of the call

_log = logging.getLogger("dsa_indexer")


def shrink(recording: Recording, fails: Callable[[Recording], bool], suspect: int | None) -> range:
    """Find consecutive rows that still fail: the suspect's request if it does, or what bisecting both ends leaves.

    Consecutive rows keep their stride, addresses and neighbours, and some faults need many rows. Requests stay whole,
    unless a single long one is left.
    """

    def still_fails(first: int, end: int) -> bool:
        failed = fails(take_rows(recording, range(first, end)))
        _log.info("rows %d to %d %s", first, end - 1, "fail" if failed else "pass")
        return failed

    group = _rows_per_request(recording.call)
    rows = _narrow(range(recording.rows), group, still_fails, suspect)
    return _narrow(rows, 1, still_fails, suspect) if len(rows) == group > _MAX_DRAFT_ROWS else rows


def take_rows(recording: Recording, rows: range) -> Recording:
    """Make a recording that views the given rows, which must be whole requests or lie within one."""
    total = max(recording.rows, 1)

    def cut(tensor: Tensor) -> Tensor:  # it has an entry for each row, or for each request
        first = rows.start * len(tensor) // total
        end = (rows.stop * len(tensor) + total - 1) // total
        return tensor[first:end]

    operator = recording.operator
    tensors = tensors_of(recording.call)
    names = tensors.keys() & operator.row_inputs
    if "requests" in names:  # which name rows of the whole tables
        names -= {"key_table", "page_table"}
    call = recording.call._replace(**{name: cut(tensors[name]) for name in names})
    if 0 < len(rows) < (group := _rows_per_request(recording.call)):
        call = _within_request(call, rows.start % group, len(rows))
    shapes = operator.outputs(call)
    outputs = {name: layout._replace(shape=shapes[name].shape) for name, layout in recording.outputs.items()}
    return recording._replace(call=call, outputs=outputs)


def _narrow(rows: range, group: int, still_fails: Callable[[int, int], bool], suspect: int | None) -> range:
    """Narrow `rows` in steps of `group`. The answer was seen to fail, even if failing is not monotone in the rows."""
    if suspect is not None and suspect in rows:
        first = suspect - suspect % group
        if still_fails(first, first + group):
            return range(first, first + group)
    ends = range(rows.start + group, rows.stop, group)
    kept_groups = 1 + bisect.bisect_left(ends, True, key=lambda end: still_fails(rows.start, end))
    end = min(rows.stop, rows.start + group * kept_groups)
    firsts = range(rows.start + group, end, group)
    dropped_groups = bisect.bisect_left(firsts, True, key=lambda row: not still_fails(row, end))
    return range(rows.start + group * dropped_groups, end)


def _within_request(call: AnyCall, skipped: int, count: int) -> AnyCall:
    """Give `count` rows of the only request the ends that they had after `skipped` others."""
    lengths = call.seq_lens
    if lengths is not None and not is_staggered(lengths, call.next_n):
        lengths = lengths[:, skipped : skipped + count]
    elif lengths is not None:
        lengths = lengths.clamp(min=-1) - (call.next_n - skipped - count)
    return call._replace(seq_lens=lengths, next_n=count)


def _rows_per_request(call: Windowed) -> int:
    lengths = call.seq_lens
    return call.next_n if lengths is None or is_staggered(lengths, call.next_n) else max(lengths.shape[1], 1)
