"""Another library's top-k kernel, as `--kernel` names it."""

import functools
import os
import pkgutil
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from dsa_indexer.capture.recording import Recording
from dsa_indexer.child import one_line
from dsa_indexer.harness.errors import BadInput
from dsa_indexer.harness.guarded import Guard, GuardedAllocations
from dsa_indexer.ops.arguments import INDEX_DTYPES
from dsa_indexer.ops.calls import TopKCall
from dsa_indexer.ops.results import AnyResult, TopKResult
from dsa_indexer.ops.top_k.reference import top_k_windows
from dsa_indexer.ops.windows import RELATIVE_LENGTHS


class ForeignKernel:
    """A function with the signature of cuDNN's `indexer_top_k_wrapper`."""

    def __init__(self, recording: Recording, name: str) -> None:
        if os.getcwd() not in sys.path:
            sys.path.insert(0, os.getcwd())  # only now, or the folder could stand in for a package of ours
        try:
            self._function = pkgutil.resolve_name(name)
        except Exception as error:  # importing a module can raise anything
            raise BadInput(f"cannot import --kernel {name}: {type(error).__name__}: {one_line(error)}") from error
        if not callable(self._function):
            raise BadInput(f"--kernel {name} is no function")
        self._name = name
        self.call = _in_cudnn_terms(recording.call)
        self.operator = recording.operator
        self._keywords: dict[str, Any] = {"next_n": self.call.next_n, "return_val": "out_values" in recording.outputs}
        # The rest only when they matter, since earlier releases of cuDNN lack them.
        if self.call.starts is not None:
            self._keywords["starts"] = self.call.starts
        if self.call.deterministic:
            self._keywords["deterministic"] = True
        if self.call.ties == "last":
            self._keywords["tie_break"] = 2

    def describe(self) -> str:
        scores = self.call.scores
        return f"{self._name} on {torch.cuda.get_device_name(scores.device) if scores.is_cuda else 'the CPU'}"

    def run(self) -> Any:
        return self._function(self.call.scores, self.call.seq_lens, self.call.k, **self._keywords)

    def guarded(self, guard: Guard) -> Callable[[], TopKResult]:
        return functools.partial(self.run_guarded, guard)

    def run_guarded(self, guard: Guard) -> TopKResult:
        """Run the kernel with the outputs and scratch that it allocates between guard bands."""
        with GuardedAllocations(guard):
            returned = self.run()
        if isinstance(returned, Mapping):
            return TopKResult(returned["indices"], returned.get("values"))
        parts: Any = [returned] if isinstance(returned, Tensor | None) else returned
        return TopKResult(*parts)


def find_malformed(result: TopKResult, expected: AnyResult) -> str | None:
    """Say what is wrong with the types or shapes that another kernel returned, or return None."""
    for name, got, want in zip(TopKResult._fields, result, expected[:3], strict=True):
        if want is None or (got is None and name != "indices"):
            continue
        if not isinstance(got, Tensor):
            return f"the {name} are a {type(got).__name__}, not a tensor"
        dtypes = (want.dtype,) if name == "values" else INDEX_DTYPES
        if got.shape != want.shape or got.device != want.device or got.dtype not in dtypes:
            return f"the {name} are {_signature(got)}, not {_signature(want)}"
    return None


def _signature(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"


def _in_cudnn_terms(call: TopKCall) -> TopKCall:
    """Restate a selection as plain columns. Lengths that cuDNN can take stay as they are, bad ones too."""
    call = call._replace(offsets=None, page_table=None, page_size=None, requests=None, drop_masked=False)
    lengths = call.seq_lens
    if lengths is None or lengths.dim() != 1 or call.compress_ratio != 1 or call.relative in RELATIVE_LENGTHS:
        call = call._replace(seq_lens=top_k_windows(call)[1], next_n=1, compress_ratio=1)
    return call._replace(seq_lens=_int32(call.seq_lens), starts=_int32(call.starts), relative=None)


def _int32(bounds: Tensor | None) -> Tensor | None:
    if bounds is None or bounds.dtype == torch.int32:
        return bounds
    return bounds.clamp(-(2**31), 2**31 - 1).int()
