"""The two kinds of kernel that a recording can go through."""

import pkgutil
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from dsa_indexer import dispatch, launch, reference
from dsa_indexer.call import Call, TopKResult
from dsa_indexer.capture.recording import OUTPUTS, Recording
from dsa_indexer.replay.guarded import Guard, GuardedAllocations
from dsa_indexer.replay.verdict import one_line


class OwnKernel:
    """`top_k`, into buffers that are laid out as the recorded ones."""

    def __init__(self, recording: Recording) -> None:
        self.call, self._outputs = recording
        arguments = recording.arguments()
        self._plain_result = TopKResult(arguments["out"], *map(arguments.get, OUTPUTS[1:]))

    def describe(self) -> str:
        return launch.describe(self.call) if self.call.scores.is_cuda else "the torch reference on the CPU"

    def run(self) -> None:
        dispatch.run(self.call, self._plain_result)

    def run_guarded(self, guard: Guard) -> TopKResult:
        result = guard.outputs_like(self._outputs)
        dispatch.run(self.call, result)
        return result


class ForeignKernel:
    """A function with the signature of cuDNN's `indexer_top_k_wrapper`."""

    def __init__(self, recording: Recording, name: str) -> None:
        try:
            self._function = pkgutil.resolve_name(name)
        except Exception as error:  # importing a module can raise anything
            raise ImportError(f"cannot import --kernel {name}: {type(error).__name__}: {one_line(error)}") from error
        if not callable(self._function):
            raise ImportError(f"--kernel {name} is no function")
        self._name, self.call = name, _in_cudnn_terms(recording.call)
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

    def run_guarded(self, guard: Guard) -> TopKResult:
        with GuardedAllocations(guard):
            returned = self.run()
        if isinstance(returned, Mapping):
            return TopKResult(returned["indices"], returned.get("values"))
        parts: Any = [returned] if isinstance(returned, Tensor | None) else returned
        return TopKResult(*parts)


def _in_cudnn_terms(call: Call) -> Call:
    """The same selection, written as plain columns. Lengths that cuDNN can take stay as they are, bad ones too."""
    call = call._replace(offsets=None, page_table=None, page_size=None)
    if call.seq_lens is None or call.seq_lens.dim() != 1 or call.compress_ratio != 1:
        call = call._replace(seq_lens=reference.windows(call)[1], next_n=1, compress_ratio=1)
    return call._replace(seq_lens=_int32(call.seq_lens), starts=_int32(call.starts))


def _int32(bounds: Tensor | None) -> Tensor | None:
    if bounds is None or bounds.dtype == torch.int32:
        return bounds
    return bounds.clamp(-(2**31), 2**31 - 1).int()
