"""Widens packed MXFP4 keys ahead of the scorer, which would do so anew for every few rows. No bit changes."""

import torch
from torch import Tensor

from dsa_indexer.jit import cache
from dsa_indexer.kernels.score.config import DIMS, MXFP4, WideningConfig
from dsa_indexer.ops.device import target_of
from dsa_indexer.ops.operator import AnyCall

MXFP4_DTYPE = getattr(torch, MXFP4)
LEAST_WIDENING_ROWS = 256  # then the copy is small beside the scores, and pays even for a pack of 16 requests


def widened_bytes(call: AnyCall) -> int:
    """Return the size of the FP8 keys and scales with which a call is quicker, or 0 if it reads its keys in place."""
    if call.keys.dtype is not MXFP4_DTYPE or call.key_table is not None or not call.queries.is_cuda:
        return 0
    rows, _, dim = call.queries.shape
    return len(call.keys) * (dim + 4) if rows >= LEAST_WIDENING_ROWS and dim in DIMS else 0


def with_widened_keys(call: AnyCall, memory: Tensor) -> AnyCall:
    """Return a call on the FP8 form of its keys, which is written to `widened_bytes` of memory."""
    dim = call.queries.shape[2]
    keys, scales = memory.split([len(call.keys) * dim, len(call.keys) * 4])
    widened = call._replace(keys=keys.view(torch.float8_e4m3fn).view(-1, dim), key_scales=scales.view(torch.float32))
    launch_widening(call.keys, call.key_scales, widened.keys, widened.key_scales)
    return widened


def launch_widening(
    codes: Tensor, exponents: Tensor, out: Tensor, scales: Tensor, factors: Tensor | None = None
) -> None:
    """Fill `out` and `scales` with the FP8 form of one or more packed MXFP4 vectors, each scale times its factor."""
    device = out.get_device()
    cache.load(WideningConfig(out.shape[1], target_of(device).arch))(out, scales, codes, exponents, factors, device)
