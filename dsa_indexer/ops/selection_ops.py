"""The two custom ops of an operator that returns a `TopKResult`: one makes new tensors, and one fills buffers.

Not every watcher can follow the second. A selective checkpoint that saved it would skip it in the second run, and
leave the buffers unwritten.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dsa_indexer.ops.dispatch import fixes_order, vmap_by_looping
from dsa_indexer.ops.operator import AnyCall
from dsa_indexer.ops.results import AnyResult, TopKOutputs, TopKResult, new_result, validate_written

BUFFERS = "Tensor(a!) indices, Tensor(b!)? values, Tensor(c!)? counts"
OPTIONS = "Tensor? requests, str? relative, bool drop_masked"  # the last fields of a selection's call


def define_ops(
    functional_name: str,
    into_name: str,
    inputs: str,
    call_type: type[Any],
    validated_slots: Callable[[AnyCall], tuple[tuple[int, int], torch.dtype]],
    run_now: Callable[[AnyCall, AnyResult, Tensor | None], None],
) -> None:
    """`inputs` is the schema of `call_type`'s fields. `validated_slots` gives the shape and the dtype of the values.

    The ops validate again, since an exported program checks its inputs' shapes, but not their strides.
    """

    def unwritten(call: AnyCall, values: bool, counts: bool) -> TopKResult:
        return new_result(call[0], *validated_slots(call), values, counts)

    @torch.library.custom_op(
        into_name,
        mutates_args=(*TopKOutputs._fields, "workspace"),
        schema=f"({inputs}, {BUFFERS}, Tensor(d!)? columns, Tensor(e!)? workspace) -> ()",
    )
    def into(*arguments: Any) -> None:
        call, buffers, workspace = resolved(call_type(*arguments[:-5])), TopKOutputs(*arguments[-5:-1]), arguments[-1]
        validate_written(buffers, workspace, *validated_slots(call), call[0])
        run_now(call, buffers, workspace)

    @torch.library.custom_op(
        functional_name, mutates_args=(), schema=f"({inputs}, bool values, bool counts) -> Tensor[]"
    )
    def functional(*arguments: Any) -> list[Tensor]:
        call = resolved(call_type(*arguments[:-2]))
        result = unwritten(call, *arguments[-2:])
        run_now(call, result, None)
        return [output for output in result if output is not None]

    @functional.register_fake
    def _(*arguments: Any) -> list[Tensor]:
        return [output for output in unwritten(call_type(*arguments[:-2]), *arguments[-2:]) if output is not None]

    functional.register_vmap(vmap_by_looping(functional))
    into.register_fake(lambda *arguments: None)  # an op that only fills buffers has no shape to infer


def resolved(call: AnyCall) -> AnyCall:
    return call._replace(deterministic=fixes_order(call.deterministic))


def as_result(outputs: list[Tensor], values: bool, counts: bool) -> TopKResult:
    """From what the functional op returns."""
    return TopKResult(outputs[0], outputs[1] if values else None, outputs[-1] if counts else None)
