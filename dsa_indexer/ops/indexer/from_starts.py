"""Scores with each window at the front of its row, which is the form that vLLM's prefill asks DeepGEMM for."""

import torch
from torch import Tensor

from dsa_indexer.ops.dispatch import is_watched, recorders, refuse_gradients
from dsa_indexer.ops.indexer import launch
from dsa_indexer.ops.indexer.api import score
from dsa_indexer.ops.indexer.call import Call
from dsa_indexer.ops.indexer.validation import require_aligned, validate
from dsa_indexer.ops.operator import tensors_of
from dsa_indexer.ops.windows import bounds


def score_from_starts(call: Call, out: Tensor) -> Tensor:
    """Write as much of each window as fits into a new `out` of any width, and nothing else."""
    (rows, cols), tensors = validate(call), tensors_of(call)
    if out.is_cuda and not recorders and not is_watched(*tensors.values()):
        refuse_gradients("score", **tensors)
        require_aligned(call.keys)
        launch.launch(call, out, from_start=True)
    elif cols:  # the reference, the custom op and a capture know only the keys' own columns
        scores, (start, end) = score(**call._asdict()), bounds(call, rows, cols, out.device)
        column = start[:, None] + torch.arange(out.shape[1], device=out.device)
        out.copy_(scores.gather(1, column.clamp(max=cols - 1)).where(column < end[:, None], out))
    return out
