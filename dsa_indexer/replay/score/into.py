"""`score` with an `out`, of which it must leave all but the windows alone."""

import functools
import struct

from dsa_indexer.harness.guarded import POISON
from dsa_indexer.ops.score.api import SCORE, run_score_variant
from dsa_indexer.ops.score.reference import find_score_fault

(_UNWRITTEN,) = struct.unpack("f", bytes([POISON] * 4))

SCORE_INTO = SCORE._replace(
    run=lambda call, result, config: run_score_variant(call, result.scores, False, config),
    find_fault=functools.partial(find_score_fault, outside=_UNWRITTEN),
)
