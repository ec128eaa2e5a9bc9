"""Works out the call that a file's entries stand for, or which flag would settle it."""

import logging
from typing import Any

import torch
from torch import Tensor

from dsa_indexer.call import Call
from dsa_indexer.capture.layout import ALIGNMENT, Layout, rebuild, surroundings
from dsa_indexer.capture.recording import map_tensors
from dsa_indexer.replay.containers import Entries
from dsa_indexer.replay.settings import Hints
from dsa_indexer.validation import INDEX_DTYPES, INT32_MAX, SCORE_DTYPES, validate

_NAMES = {argument: (argument,) for argument in Call._fields} | {
    "scores": ("scores", "score", "logits", "input_values", "input"),
    "seq_lens": ("seq_lens", "lengths"),
    "k": ("top_k", "topk", "k"),
    "starts": ("starts", "row_starts"),
}
_SCALARS = ("k", "next_n", "compress_ratio", "deterministic", "page_size")

_log = logging.getLogger("dsa_indexer")


def to_call(entries: Entries, hints: Hints) -> Call:
    entries = {name: value for name, value in entries.items() if _can_be_argument(name, value)}
    names = _match_names(entries, hints)
    found = {argument: entries[name] for argument, name in names.items()}
    if overruled := [argument for argument in hints.supplied if argument in found]:
        _log.warning("the file has its own %s: flags only supply what it lacks", " and ".join(overruled))
    arguments = hints.supplied | found
    if "k" not in arguments:
        raise ValueError("it does not say how many to select: give --top-k")
    if "seq_lens" not in arguments:
        _refuse_unnamed_lengths({name: value for name, value in entries.items() if name not in names.values()})
    call = _typed(arguments, hints)
    validate(call)
    if call.starts is not None and call.seq_lens is not None and _lengths_are(names, hints) == "counts":
        call = call._replace(seq_lens=_ends(call))
    return map_tensors(call, _placed)


def _can_be_argument(name: str, value: Any) -> bool:
    """A tensor called `k` or `topk` is the attention's keys or a kernel's output."""
    return value is not None and not (name in _NAMES["k"] and isinstance(value, Tensor) and value.numel() != 1)


def _match_names(entries: Entries, hints: Hints) -> dict[str, str]:
    """The file's name for each argument that it has."""
    names = {}
    for argument, usual in _NAMES.items():
        present = [name for name in usual if name in entries and name not in hints.keys.values()]
        if name := hints.keys.get(argument):
            if name not in entries:
                raise ValueError(f"it has no entry {name!r}, only {_listed(entries)}")
            present = [name]
        if len(present) > 1:
            raise ValueError(f"it has both {' and '.join(present)}: give --key {argument}=NAME")
        if present:
            names[argument] = present[0]
    if "scores" not in names:
        matrices = [name for name, value in entries.items() if _is_matrix(value)]
        if len(matrices) != 1:
            raise ValueError(f"cannot tell the scores among {_listed(entries)}: give --key scores=NAME")
        names["scores"] = matrices[0]
    return names


def _is_matrix(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() == 2 and value.is_floating_point()


def _listed(entries: Entries) -> str:
    return str([*entries][:12])


def _refuse_unnamed_lengths(unused: Entries) -> None:
    """Replaying whole rows by mistake would pass, and prove nothing."""
    for name, value in unused.items():
        if isinstance(value, Tensor) and value.dim() == 1 and value.dtype in INDEX_DTYPES:
            raise ValueError(f"{name!r} may be the lengths: give --key seq_lens={name}, or --seq-lens")


def _typed(arguments: dict[str, Any], hints: Hints) -> Call:
    """Files hold numbers as tensors, vectors as lists, and one length for all rows."""
    scores = _scores(arguments["scores"], hints)
    typed: dict[str, Any] = {"seq_lens": None, **arguments, "scores": scores}
    for name in _SCALARS:
        if isinstance(value := typed.get(name), Tensor) and value.numel() == 1:
            typed[name] = value.item()
    if typed.get("deterministic", False) not in (False, True):
        raise ValueError(f"deterministic must be true or false, got {typed['deterministic']!r:.60}")
    rows, next_n = len(scores), typed.get("next_n", 1)
    requests = rows // next_n if type(next_n) is int and next_n > 0 else rows
    for name, count in (("seq_lens", requests), ("starts", rows)):
        if typed.get(name) is not None:
            typed[name] = _bounds(name, typed[name], count)
    lengths = typed["seq_lens"]
    if lengths is not None and "next_n" not in typed and 0 < lengths.numel() < rows and rows % lengths.numel() == 0:
        raise ValueError(f"it has {lengths.numel()} lengths for {rows} rows: give --next-n {rows // lengths.numel()}")
    return Call(**typed)


def _scores(scores: Any, hints: Hints) -> Tensor:
    if not _is_matrix(scores):
        got = f"{scores.dtype} {list(scores.shape)}" if isinstance(scores, Tensor) else type(scores).__name__
        raise ValueError(f"the scores must be a floating-point matrix, got {got}")
    hints.require_fit("the score matrix", max(scores.numel(), len(scores)) * scores.itemsize)
    if hints.dtype is None and scores.dtype not in SCORE_DTYPES:
        raise ValueError(f"the scores are {scores.dtype}, which no kernel takes: give --dtype")
    return scores.detach().to(hints.dtype or scores.dtype)


def _bounds(name: str, value: Any, count: int) -> Tensor:
    try:
        bounds = torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise ValueError(f"{name} must be integers, got {value!r:.60}") from error
    if not bounds.is_floating_point() and bounds.dtype not in INDEX_DTYPES:
        bounds = bounds.long()
    return bounds.repeat(count) if bounds.dim() == 0 else bounds


def _lengths_are(names: dict[str, str], hints: Hints) -> str:
    """`seq_lens` with `starts` is this library's and cuDNN's way. Under other names, libraries disagree."""
    lengths, starts = names.get("seq_lens", "seq_lens"), names.get("starts", "starts")
    if hints.lengths_are is None and (lengths, starts) != ("seq_lens", "starts"):
        raise ValueError(
            f"{lengths!r} may be where rows end or count from {starts!r}: "
            "give --lengths-are ends (cuDNN, vLLM) or --lengths-are counts (FlashInfer, SGLang)"
        )
    return hints.lengths_are or "ends"


def _ends(call: Call) -> Tensor:
    assert call.seq_lens is not None and call.starts is not None
    if call.next_n != 1 or call.compress_ratio != 1:
        raise ValueError("lengths that count from starts cannot go with next_n or compress_ratio")
    ends = call.starts.long() + call.seq_lens.flatten().clamp(-INT32_MAX, INT32_MAX)
    return ends.clamp(-INT32_MAX, INT32_MAX).to(call.seq_lens.dtype)


def _placed(tensor: Tensor) -> Tensor:
    """At the address that it had on the GPU, where storage is aligned. torch.save keeps a view's offset."""
    if not tensor.is_cpu:
        raise ValueError(f"it holds a {tensor.device} tensor, which has no data")
    layout = Layout.of(tensor)._replace(alignment=int(tensor.storage_offset()) * tensor.itemsize % ALIGNMENT)
    return rebuild(*surroundings(tensor), layout, tensor.device)
