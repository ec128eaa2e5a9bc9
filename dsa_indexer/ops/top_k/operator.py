"""`top_k`, as capture, replay and the gate see it."""

import torch

from dsa_indexer.ops.operator import Operator, Output
from dsa_indexer.ops.results import TopKResult
from dsa_indexer.ops.top_k import dispatch, launch, reference
from dsa_indexer.ops.top_k.call import Call
from dsa_indexer.ops.top_k.plan import Config
from dsa_indexer.ops.top_k.validation import validate
from dsa_indexer.ops.top_k.verify import find_fault


def _outputs(call: Call) -> dict[str, Output]:
    slots = (len(call.scores), call.k)
    return {
        "out": Output(slots, torch.int32),
        "out_values": Output(slots, call.scores.dtype),
        "out_counts": Output(slots[:1], torch.int32),
    }


def _run(call: Call, result: TopKResult, config: Config | None) -> None:
    if config and call.scores.is_cuda:
        launch.launch(call, result, config)
    else:
        dispatch.run(call, result)


TOP_K = Operator(
    call_type=Call,
    result_type=TopKResult,
    outputs=_outputs,
    row_inputs=("scores", "seq_lens", "starts", "offsets", "page_table"),
    validate=validate,
    run=_run,
    describe=launch.describe,
    reference=reference.top_k,
    find_fault=find_fault,
)
