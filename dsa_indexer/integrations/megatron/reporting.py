"""Logs one line for an attention layer whose indexer the patch did not serve.

Megatron has many ways around the patched functions, and takes them silently. So a layer's call is judged by what it
did reach. Its configuration is read only to name the cause.
"""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch

from dsa_indexer.integrations.fallback import say_once
from dsa_indexer.integrations.patching import Function
from dsa_indexer.ops.arguments import Refusal


@dataclass
class LayerCall:
    """What the patched functions did during one forward pass of a layer."""

    has_selected: bool = False
    refusal: str | None = None  # the first one


_current_call: ContextVar[LayerCall | None] = ContextVar("layer_call", default=None)


def note_served() -> None:
    """Record that this library has selected for the running layer."""
    if call := _current_call.get():
        call.has_selected = True


def note_refusal(refusal: Refusal) -> None:
    """Record why a call of the running layer was left to Megatron."""
    call = _current_call.get()
    if call and call.refusal is None:
        call.refusal = str(refusal)


def reporting_forward(explain: Callable[..., str | None], original: Function) -> Function:
    """Wrap a layer's `forward`. `explain` gets its arguments by name, and returns None if nothing was to be served."""
    signature = inspect.signature(original)

    def forward(*args: Any, **kwargs: Any) -> Any:
        call = LayerCall()
        token = _current_call.set(call)
        try:
            output = original(*args, **kwargs)
        finally:
            _current_call.reset(token)
        if not call.has_selected:
            if reason := call.refusal or explain(signature.bind(*args, **kwargs).arguments):
                say_once(f"Megatron keeps its own indexer: {reason}")
        elif call.refusal:
            say_once(f"Megatron keeps its own scoring, and only selects with top_k: {call.refusal}")
        return output

    return forward


def explain_token_layer(arguments: dict[str, Any]) -> str | None:
    """Return why a call of `DSAttention` reached no patched function."""
    layer = arguments["self"]
    config = layer.config
    if layer.indexer is None:  # it reuses an earlier layer's selection
        return None
    if reason := _explain_backend(config):
        return reason
    if config.dsa_kernel_backend != "cudnn":
        return f"dsa_kernel_backend is {config.dsa_kernel_backend!r}, and only 'cudnn' is served"
    if getattr(layer.indexer, "index_kpool", 1) > 1:
        return "dsa_indexer_kpool pools the keys"
    if arguments.get("attn_mask_type") is None:
        return "the attention mask is not given as windows"
    if not (layer.training and torch.is_grad_enabled() and config.dsa_indexer_loss_coeff):
        return "its cuDNN backend declined the call"

    if not config.dsa_indexer_use_sparse_loss:
        if arguments.get("packed_seq_params") is not None:
            return "it computes the dense loss of packed sequences in torch"
        if config.context_parallel_size > 1:
            return "it computes the dense loss under context parallelism in torch"
        if layer.index_share:
            return "it computes the dense loss in torch where dsa_indexer_topk_freq shares a selection between layers"
    return "it computes the loss in torch, since its cuDNN backend does not take this layout of the attention"


def explain_compressed_layer(arguments: dict[str, Any]) -> str | None:
    """Return why a call of `CompressedSparseAttention` reached no patched function."""
    layer = arguments["self"]
    if layer.indexer is None or arguments.get("packed_seq_params") is not None:  # packed calls ignore the backend
        return None
    return _explain_backend(layer.config)  # with a fused one, only a sequence too short for a key is not served


def explain_grouped_layer(arguments: dict[str, Any]) -> str:
    """Return why no call of `DSGQACoreAttention` is served."""
    return "the simplified indexer of grouped-query attention is not served"


def _explain_backend(config: Any) -> str | None:
    from megatron.core.transformer.experimental_attention_variant.dsa_kernels import use_fused_dsa_kernels

    if use_fused_dsa_kernels(config):
        return None
    if getattr(config.attention_backend, "name", config.attention_backend) == "unfused":
        return "attention_backend is unfused"
    return f"dsa_kernel_backend is {config.dsa_kernel_backend!r}, and only 'cudnn' is served"
