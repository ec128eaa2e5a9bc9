"""`top_k`, as capture, replay and the gate see it."""

from dsa_indexer.ops.operator import Operator, selection_outputs
from dsa_indexer.ops.results import AnyResult, TopKOutputs
from dsa_indexer.ops.top_k import dispatch, launch, reference
from dsa_indexer.ops.top_k.call import Call
from dsa_indexer.ops.top_k.plan import Config
from dsa_indexer.ops.top_k.validation import validate
from dsa_indexer.ops.top_k.verify import find_fault


def _run(call: Call, result: AnyResult, config: Config | None) -> None:
    if config and call.scores.is_cuda:
        launch.launch(call, result, config)
    else:
        dispatch.run(call, result)


TOP_K = Operator(
    call_type=Call,
    result_type=TopKOutputs,
    outputs=lambda call: selection_outputs(len(call.scores), call.k, call.scores.dtype),
    row_inputs=("scores", "seq_lens", "starts", "offsets", "page_table", "requests"),
    validate=validate,
    run=_run,
    describe=launch.describe,
    reference=reference.outputs,
    find_fault=find_fault,
)
