"""`index`, as capture, replay and the gate see it."""

import torch

from dsa_indexer.ops.index import chunks, dispatch, verify
from dsa_indexer.ops.index.call import Call
from dsa_indexer.ops.index.validation import validate
from dsa_indexer.ops.operator import Operator, selection_outputs
from dsa_indexer.ops.results import AnyResult, TopKOutputs


def _run(call: Call, result: AnyResult, variant: chunks.Variant | None) -> None:
    if variant:
        chunks.run(call, result, variant=variant)
    else:
        dispatch.run_now(call, result)


INDEX = Operator(
    call_type=Call,
    result_type=TopKOutputs,
    outputs=lambda call: selection_outputs(len(call.queries), call.k, torch.float32),
    row_inputs=("queries", "weights", "seq_lens", "key_table", "starts", "offsets", "page_table", "requests"),
    validate=validate,
    run=_run,
    describe=chunks.describe,
    reference=verify.reference,
    find_fault=verify.find_fault,
)
