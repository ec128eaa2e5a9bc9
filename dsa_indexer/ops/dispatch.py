"""How a call meets torch: when it may skip the dispatcher, and when it must fix the order of its slots."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.forward_ad import unpack_dual
from torch.compiler import is_compiling

from dsa_indexer.ops.arguments import ArgumentValueError
from dsa_indexer.ops.operator import AnyCall
from dsa_indexer.ops.results import AnyResult, TopKOutputs, TopKResult, new_result, validate_written

# Those of capture/ that are active, innermost last. An operator calls the last one's `record` before each launch.
recorders: list[Any] = []

_included_keys = torch._C._dispatch_tls_local_include_set
# A thread's dispatch keys in and out of inference mode. A dispatch mode, a functorch transform or a tracer adds one.
_INFERENCE_KEYS = torch.DispatchKeySet(torch.DispatchKey.BackendSelect)
_USUAL_KEYS = _INFERENCE_KEYS.raw_repr(), _INFERENCE_KEYS.add(torch.DispatchKey.ADInplaceOrView).raw_repr()


def is_watched(*tensors: Tensor | None) -> bool:
    """Whether a compiler, tracer, mode, transform or subclass expects to see the call, which then needs a custom op.

    Other calls launch directly, because the dispatcher alone costs more host time than all the rest of a call.
    """
    for tensor in tensors:
        if tensor is not None and type(tensor) is not Tensor:
            return True
    return is_compiling() or _included_keys().raw_repr() not in _USUAL_KEYS


def fixes_order(deterministic: bool | None) -> bool:
    """Whether a call that runs now is deterministic. A traced graph asks on every run, since its mode may change.

    Activation checkpointing runs a call twice, pairs one run's slots with the other's gradients, and gives no sign of
    it: its first run may be under `no_grad`. Only `inference_mode` rules out a backward pass.
    """
    if deterministic is None and not torch.is_inference_mode_enabled():
        return True
    return bool(deterministic) or torch.are_deterministic_algorithms_enabled()


def carries_gradients(tensor: Tensor) -> bool:
    """Whether autograd may follow `tensor`, backwards or forwards."""
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    # The wrapper of one functorch transform hides what an outer one tracks.
    return torch._C._are_functorch_transforms_active() or unpack_dual(tensor).tangent is not None


def refuse_gradients(operator: str, **inputs: Tensor | None) -> None:
    """For an operator that has no derivative, whose result would otherwise cut autograd's graph without a word."""
    backwards, forwards = torch.is_grad_enabled(), forward_ad._current_level >= 0  # asking each tensor takes longer
    if not backwards and not forwards:
        return
    for name, tensor in inputs.items():
        if tensor is None:
            continue
        if (backwards and tensor.requires_grad) or (forwards and unpack_dual(tensor).tangent is not None):
            raise ArgumentValueError(
                f"{operator} carries no gradients, but {name} requires them: detach it, or call under torch.no_grad()"
            )


def vmap_by_looping(op: Callable[..., list[Tensor]]) -> Callable[..., tuple[list[Tensor], list[int]]]:
    """The vmap rule of a custom op that returns a list of tensors: one call for each member of the batch."""

    def rule(info: Any, dims: tuple[int | None, ...], *arguments: Any) -> tuple[list[Tensor], list[int]]:
        results = [
            op(*(each if dim is None else each.select(dim, member) for each, dim in zip(arguments, dims, strict=True)))
            for member in range(info.batch_size)
        ]
        return [torch.stack(outputs) for outputs in zip(*results, strict=True)], [0] * len(results[0])

    return rule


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
