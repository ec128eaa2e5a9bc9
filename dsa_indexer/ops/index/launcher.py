"""The two launches of a call of one chunk, prepared for its repeats. Such a call may be shorter than its host time."""

from typing import NamedTuple

from torch import Tensor

from dsa_indexer.ops.index import chunks
from dsa_indexer.ops.index.call import Call, scoring_of, selection_of
from dsa_indexer.ops.indexer import launch as scorer
from dsa_indexer.ops.results import AnyResult, require_aligned
from dsa_indexer.ops.top_k import launch as selector


class Launcher(NamedTuple):
    """It serves any tensors with the same shapes, strides, dtypes and device."""

    plan: chunks.Plan
    scorer: scorer.Launcher

    def run(self, call: Call, result: AnyResult, workspace: Tensor | None) -> None:
        if workspace is not None:
            require_aligned(workspace)
        scores, spill = chunks.scratch_of(call, self.plan, workspace)
        self.scorer.run(scoring_of(call), scores)
        selector.launch(selection_of(call, scores), result, workspace=spill)


def prepare(call: Call, result: AnyResult, workspace: Tensor | None) -> Launcher | None:
    """For a valid call. None unless it is one chunk on a GPU, of queries that are read in place."""
    if not (call.queries.is_cuda and scorer.reads_in_place(call.queries)):
        return None
    plan = chunks.plan_of(call, chunks.bytes_of(workspace))
    if plan.fused or plan.chunk_rows != plan.rows or not (plan.rows and plan.cols):
        return None
    return Launcher(plan, scorer.prepare(scoring_of(call), False, min_length=chunks.min_length_of(call, result)))
