"""Works out the call that a file's entries stand for, or which flag would settle it."""

import fnmatch
import logging
from typing import Any

import torch
from torch import Tensor

from dsa_indexer.capture.layout import ALIGNMENT, Layout, rebuild, surroundings
from dsa_indexer.capture.recording import Recording
from dsa_indexer.harness.errors import BadInput, refusing
from dsa_indexer.ops.arguments import INDEX_DTYPES, INT32_MAX
from dsa_indexer.ops.calls import TopKCall
from dsa_indexer.ops.operator import map_tensors
from dsa_indexer.ops.top_k.api import SCORE_DTYPES, validate_top_k
from dsa_indexer.ops.windows import RELATIVE_LENGTHS
from dsa_indexer.replay.operators import replay_bytes
from dsa_indexer.replay.readers.bounds import could_bound
from dsa_indexer.replay.readers.containers import Entries
from dsa_indexer.replay.settings import Hints

_END_NAMES = ("cu_seqlen_ke", "row_ends")  # vLLM's, which leave no doubt that they are ends
_NAMES = {argument: (argument,) for argument in TopKCall._fields} | {
    "scores": ("scores", "score", "logits", "input_values", "input"),
    "seq_lens": ("seq_lens", "lengths", "context_lens", *_END_NAMES),
    "k": ("top_k", "topk", "k"),
    "starts": ("starts", "row_starts", "cu_seqlen_ks"),
}
_SCORER_NAMES = {"weights", "keys", "key_scales"}  # matrices that are no scores
_SCALARS = ("k", "next_n", "compress_ratio", "deterministic", "page_size", "drop_masked")

_log = logging.getLogger("dsa_indexer")


def to_recording(entries: Entries, hints: Hints) -> Recording:
    """Make a call of `top_k` from a file's entries, or raise BadInput with the flag that would settle a doubt."""
    given = {name: value for name, value in entries.items() if value is not None}
    considered = {name: value for name, value in given.items() if not _is_ignored(name, hints)}
    names = _match_names({name: value for name, value in considered.items() if _can_be_argument(name, value)}, hints)
    call = _to_call(given, names, hints)
    hints.require_fit("replaying the call", replay_bytes(Recording.with_dense_outputs(call, hints.return_values)))

    ambiguous = call.starts is not None and call.seq_lens is not None and call.relative not in RELATIVE_LENGTHS
    if ambiguous and _lengths_are(names, hints) == "counts":
        call = call._replace(seq_lens=_ends(call))

    passed_over = [name for argument in hints.keys for name in _NAMES[argument]]  # for the entry that --key names
    for name, value in considered.items():
        if name not in (*names.values(), *passed_over) and could_bound(value, call):
            uses = [f"--key {argument}={name}" for argument in ("seq_lens", "starts") if argument not in names]
            raise BadInput(f"{name!r} may bound the rows: give {' or '.join([*uses, f'--ignore {name}'])}")

    recording = Recording.with_dense_outputs(map_tensors(call, _placed), hints.return_values)
    return recording._replace(ignored=tuple(name for name in given if name not in names.values()))


def _to_call(entries: Entries, names: dict[str, str], hints: Hints) -> TopKCall:
    """Make a valid call from the entries that `names` matches to arguments, and from the flags."""
    found = {argument: entries[name] for argument, name in names.items()}
    if overruled := [argument for argument in hints.supplied if argument in found]:
        _log.warning("the file has its own %s: flags only supply what it lacks", " and ".join(overruled))
    arguments = hints.supplied | found
    if "k" not in arguments:
        raise BadInput("it does not say how many to select: give --top-k")
    for argument, value in arguments.items():
        if isinstance(value, Tensor):
            if not value.is_cpu or value.layout is not torch.strided or value.is_nested:
                raise BadInput(f"{argument} is a sparse, nested or meta tensor, which has no data for a kernel to read")
            # A stride of 0 lets a small file hold a huge tensor, which converting it would write out.
            widened = value.itemsize if value.is_floating_point() or value.dtype in INDEX_DTYPES else 8
            hints.require_fit(argument, value.numel() * widened)
    call = _typed(arguments, hints)
    with refusing():
        validate_top_k(call)
    return call


def _is_ignored(name: str, hints: Hints) -> bool:
    return name not in hints.keys.values() and any(fnmatch.fnmatchcase(name, pattern) for pattern in hints.ignore)


def _can_be_argument(name: str, value: Any) -> bool:
    """Rule out a tensor called `k` or `topk`, which is the attention's keys or a kernel's output."""
    return not (name in _NAMES["k"] and isinstance(value, Tensor) and value.numel() != 1)


def _match_names(entries: Entries, hints: Hints) -> dict[str, str]:
    """Find the file's name for each argument that it has."""
    names = {}
    for argument, usual in _NAMES.items():
        present = [name for name in usual if name in entries and name not in hints.keys.values()]
        if name := hints.keys.get(argument):
            if name not in entries:
                raise BadInput(f"it has no entry {name!r}, only {_listed(entries)}")
            present = [name]
        if len(present) > 1:
            raise BadInput(f"it has both {' and '.join(present)}: give --key {argument}=NAME")
        if present:
            names[argument] = present[0]
    if "page_table" not in names and "requests" not in hints.keys:  # then the word means something else
        names.pop("requests", None)
    if "scores" not in names:
        matrices = [name for name, value in entries.items() if _is_matrix(value)]
        if _SCORER_NAMES & set(matrices):
            raise BadInput(
                "it seems to hold the inputs of score or index, which replay reads from captures only. "
                "If it holds scores, give --key scores=NAME"
            )
        if len(matrices) != 1:
            raise BadInput(f"cannot tell the scores among {_listed(entries)}: give --key scores=NAME")
        names["scores"] = matrices[0]
    return names


def _is_matrix(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() == 2 and value.is_floating_point()


def _listed(entries: Entries) -> str:
    return str([*entries][:12])


def _typed(arguments: dict[str, Any], hints: Hints) -> TopKCall:
    """Give the arguments their types. Files hold numbers as tensors, vectors as lists, and one length for all rows."""
    scores = _scores(arguments["scores"], hints)
    typed: dict[str, Any] = {"seq_lens": None, **arguments, "scores": scores}
    for name in _SCALARS:
        if isinstance(value := typed.get(name), Tensor) and value.numel() == 1:
            typed[name] = value.item()
    mode = typed.get("deterministic", False)  # the file is another kernel's, which may order its slots freely
    if isinstance(mode, Tensor) or mode not in (False, True):
        raise BadInput(f"deterministic must be true or false, got {mode!r:.60}")
    typed["deterministic"] = bool(mode)
    rows = len(scores)
    next_n = typed.get("next_n", 1)
    requests = rows // next_n if type(next_n) is int and next_n > 0 else rows
    for name, count in (("seq_lens", requests), ("starts", rows)):
        if typed.get(name) is not None:
            typed[name] = _bounds(name, typed[name], count)
    lengths = typed["seq_lens"]
    if lengths is not None and "next_n" not in typed and 0 < lengths.numel() < rows and rows % lengths.numel() == 0:
        raise BadInput(f"it has {lengths.numel()} lengths for {rows} rows: give --next-n {rows // lengths.numel()}")
    return TopKCall(**typed)


def _scores(scores: Any, hints: Hints) -> Tensor:
    if not _is_matrix(scores):
        got = f"{scores.dtype} {list(scores.shape)}" if isinstance(scores, Tensor) else type(scores).__name__
        raise BadInput(f"the scores must be a floating-point matrix, got {got}")
    converted = scores.numel() * (hints.dtype or scores.dtype).itemsize
    hints.require_fit("the score matrix", converted + 16 * len(scores))  # with a length and a start for each row
    if hints.dtype is None and scores.dtype not in SCORE_DTYPES:
        raise BadInput(f"the scores are {scores.dtype}, which no kernel takes: give --dtype")
    return scores.detach().to(hints.dtype or scores.dtype)


def _bounds(name: str, value: Any, count: int) -> Tensor:
    try:
        bounds = torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise BadInput(f"{name} must be integers, got {value!r:.60}") from error
    if bounds.dtype is torch.bool or bounds.is_complex() or bounds.is_quantized:
        raise BadInput(f"{name} must be integers, got {bounds.dtype}")
    if not bounds.is_floating_point() and bounds.dtype not in INDEX_DTYPES:
        bounds = bounds.long()
    return bounds.repeat(count) if bounds.dim() == 0 else bounds


def _lengths_are(names: dict[str, str], hints: Hints) -> str:
    """Say whether lengths are "ends" or "counts". They are ends under our names and vLLM's, and unknown otherwise."""
    lengths = names.get("seq_lens", "seq_lens")
    starts = names.get("starts", "starts")
    if hints.lengths_are is None and lengths not in _END_NAMES and (lengths, starts) != ("seq_lens", "starts"):
        raise BadInput(
            f"{lengths!r} may be where rows end or count from {starts!r}: "
            "give --lengths-are ends (cuDNN, vLLM) or --lengths-are counts (FlashInfer, SGLang)"
        )
    return hints.lengths_are or "ends"


def _ends(call: TopKCall) -> Tensor:
    """Turn lengths that count from the starts into ends."""
    assert call.seq_lens is not None and call.starts is not None
    if call.next_n != 1 or call.compress_ratio != 1:
        raise BadInput("lengths that count from starts cannot go with next_n or compress_ratio")
    ends = call.starts.long() + call.seq_lens.flatten().clamp(-INT32_MAX, INT32_MAX)
    return ends.clamp(-INT32_MAX, INT32_MAX).to(call.seq_lens.dtype)


def _placed(tensor: Tensor) -> Tensor:
    """Copy a tensor to the alignment that it had on the GPU, which the offset that torch.save keeps gives away."""
    layout = Layout.of(tensor)._replace(alignment=int(tensor.storage_offset()) * tensor.itemsize % ALIGNMENT)
    return rebuild(*surroundings(tensor), layout, tensor.device)
