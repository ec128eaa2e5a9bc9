"""`score`, as capture, replay and the gate see it."""

import torch
from torch import Tensor

from dsa_indexer.kernels.indexer.config import Config
from dsa_indexer.ops.indexer import dispatch, launch
from dsa_indexer.ops.indexer.call import Call, Result, shape_of
from dsa_indexer.ops.indexer.validation import validate
from dsa_indexer.ops.indexer.verify import expect, find_fault
from dsa_indexer.ops.operator import Operator, Output


def run_variant(call: Call, out: Tensor, masks: bool, config: Config | None, sms: int | None = None) -> None:
    """As `launch.launch`, but CPU tensors run the reference."""
    if out.is_cuda:
        launch.launch(call, out, masks, config, sms)
    else:
        dispatch.run_now(call, out, masks)


SCORE = Operator(
    call_type=Call,
    result_type=Result,
    outputs=lambda call: {"out": Output(shape_of(call), torch.float32)},
    row_inputs=("queries", "weights", "seq_lens", "key_table", "starts", "requests"),
    validate=validate,
    run=lambda call, result, config: run_variant(call, result.scores, True, config),
    describe=launch.describe,
    reference=expect,
    find_fault=find_fault,
)
