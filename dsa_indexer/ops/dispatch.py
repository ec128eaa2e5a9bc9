"""How a call meets torch: when it may skip the dispatcher, and when it must fix the order of its slots."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.forward_ad import unpack_dual
from torch.compiler import is_compiling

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
            raise ValueError(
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
