"""What replay reads, and what it refuses. No kernel runs here."""

import io
import json
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from dsa_indexer import capture
from dsa_indexer.capture.layout import Layout
from dsa_indexer.cli import main
from dsa_indexer.harness.errors import BadInput
from dsa_indexer.ops.top_k.reference import top_k_windows
from dsa_indexer.replay import Hints, Verdict
from dsa_indexer.replay.readers import find_inputs, read_input

SCORES = torch.arange(80.0).reshape(4, 20)
LENGTHS = torch.tensor([10, 5, 0, 7], dtype=torch.int32)
STARTS = torch.tensor([0, 3, 9, 12], dtype=torch.int32)


def save(path, entries):
    if path.suffix == ".pt":
        torch.save(entries, path)
    elif path.suffix == ".npz":
        np.savez_compressed(path, **{name: np.asarray(value) for name, value in entries.items()})
    else:
        tensors = {name: value for name, value in entries.items() if isinstance(value, torch.Tensor)}
        save_file(tensors, path, {name: str(value) for name, value in entries.items() if name not in tensors})
    return path


def dump(folder, function, tensors, others, metadata_file="metadata.json", **more):
    folder.mkdir(parents=True)
    torch.save(tensors, folder / "inputs.pt")
    record = {"function_name": function, "input_metadata": others, **more}
    text = json.dumps(record, indent=2) if metadata_file == "metadata.json" else f"{json.dumps(record)}\n" * 2
    (folder / metadata_file).write_text(text)
    return folder


def read(path, **hints):
    return read_input(path, Hints(**hints)).call


def ends(call):
    return top_k_windows(call)[1].tolist()


@pytest.fixture
def refusal(capsys):
    def run(*arguments):
        assert main(["replay", *map(str, arguments)]) == 2
        printed = capsys.readouterr()
        assert not printed.out and printed.err.count("\n") == 1
        return printed.err

    return run


@pytest.mark.parametrize("suffix", [".pt", ".npz", ".safetensors"])
@pytest.mark.parametrize("names", ["scores seq_lens top_k", "logits lengths topk", "input_values seq_lens k"])
def test_the_usual_names(tmp_path, suffix, names):
    call = read(save(tmp_path / f"a{suffix}", dict(zip(names.split(), (SCORES, LENGTHS, 6), strict=True))))
    assert torch.equal(call.scores, SCORES) and torch.equal(call.seq_lens, LENGTHS) and call.k == 6


def test_bare_matrices(tmp_path):
    torch.save(SCORES, tmp_path / "a.pt")
    np.save(tmp_path / "a.npy", np.asfortranarray(SCORES.numpy().astype(">f4")))
    np.savez(tmp_path / "a.npz", SCORES.numpy())
    save_file({"anything": SCORES}, tmp_path / "a.safetensors")
    calls = [read(path, supplied={"k": 3, "seq_lens": 9}) for path in find_inputs(tmp_path)]
    assert [(torch.equal(call.scores, SCORES), ends(call), call.k) for call in calls] == [(True, [9] * 4, 3)] * 4


def test_a_saved_view_keeps_its_stride_and_alignment(tmp_path):
    path = save(tmp_path / "a.pt", {"scores": SCORES[1:, 3:14], "seq_lens": [4, 5, 6], "top_k": 2, "k": SCORES})
    assert Layout.of(read(path).scores) == ((3, 11), (20, 1), 23 * 4)


def test_flags_settle_what_is_ambiguous(tmp_path):
    path = save(tmp_path / "a.pt", {"logits": SCORES.double(), "ke": LENGTHS, "row_starts": STARTS, "k": 2})
    hints = {"keys": {"seq_lens": "ke"}, "dtype": torch.bfloat16}
    assert ends(read(path, **hints, lengths_are="ends")) == [10, 5, 0, 7]
    assert ends(read(path, **hints, lengths_are="counts")) == [10, 8, 9, 19]


def test_seq_lens_beside_starts_are_ends(tmp_path):
    path = save(tmp_path / "a.pt", {"scores": SCORES, "seq_lens": LENGTHS, "starts": STARTS, "k": 2})
    assert ends(read(path)) == [10, 5, 0, 7]


def test_a_flag_never_overrules_a_file_silently(tmp_path, caplog):
    assert read(save(tmp_path / "a.pt", {"scores": SCORES, "k": 2}), supplied={"k": 3}).k == 2
    assert read(capture.Recorder(tmp_path).save(SCORES, None, 2), supplied={"k": 3}).k == 2
    assert "has its own k" in caplog.text and "is a capture" in caplog.text


@pytest.mark.parametrize("suffix", [".pt", ".npz"])
@pytest.mark.parametrize(
    ("entries", "windows"),
    [
        ({"context_lens": LENGTHS.view(2, 2)}, [[0] * 4, [10, 5, 0, 7]]),
        ({"context_lens": [10, 5, 0, 7]}, [[0] * 4, [10, 5, 0, 7]]),
        ({"cu_seqlen_ks": STARTS, "cu_seqlen_ke": LENGTHS}, [[0, 3, 0, 7], [10, 5, 0, 7]]),
    ],
)
def test_vllms_and_deepgemms_bounds_are_used(tmp_path, suffix, entries, windows):
    call = read(save(tmp_path / f"a{suffix}", {"logits": SCORES, "k": 2, **entries}))
    assert [bound.tolist() for bound in top_k_windows(call)] == windows


@pytest.mark.parametrize("known", [{}, {"seq_lens": LENGTHS}], ids=["alone", "beside seq_lens"])
@pytest.mark.parametrize(
    ("entries", "name"),
    [
        ({"a": LENGTHS}, "a"),
        ({"a": LENGTHS.view(2, 2)}, "a"),
        ({"a": LENGTHS[:, None].short()}, "a"),
        ({"a": LENGTHS.float()}, "a"),
        ({"a": LENGTHS.tolist()}, "a"),
        ({"a": tuple(LENGTHS)}, "a"),
        ({"a": torch.arange(64)}, "a"),
        ({"a": torch.stack([STARTS, LENGTHS], 1)}, "a"),
        ({"a": [[1, 2], [3]]}, "a"),
        ({"a": (STARTS, LENGTHS)}, "a.0"),
        ({"a": SCORES > 9}, "a"),
        ({"meta": {"seq_lens": LENGTHS}}, "meta.seq_lens"),
        ({"a": 8}, "a"),
        ({"a": 0}, "a"),
        ({"a": 8.0}, "a"),
        ({"a": torch.tensor(8)}, "a"),
        ({"a": True}, "a"),
        ({"a": "10,5,0,7"}, "a"),
        ({"a": torch.tensor([100, 105, 107, 109])}, "a"),
        ({"a": torch.ones(64, 3, dtype=torch.int32)}, "a"),
        ({"a": torch.zeros(1, dtype=torch.int32).expand(2**40)}, "a"),
        ({"a": (SCORES > 9).half()}, "a"),
        ({"a": torch.zeros(20).masked_fill(SCORES[0] > 9, -torch.inf)}, "a"),
        ({"topk_indices": LENGTHS}, "topk_indices"),
    ],
)
def test_what_might_be_a_bound_is_refused_until_it_is_ignored(tmp_path, known, entries, name):
    path = save(tmp_path / "a.pt", {"scores": SCORES, "k": 2, **known, **entries})
    for supplied in {}, {"seq_lens": 9}:
        with pytest.raises(BadInput, match=f"--key starts={name} or --ignore {name}$"):
            read(path, supplied=supplied)
    assert name in read_input(path, Hints(ignore=("a*", name))).ignored


@pytest.mark.parametrize("suffix", [".pt", ".npz", ".safetensors"])
def test_a_number_is_judged_by_whether_it_could_end_these_rows(tmp_path, refusal, suffix):
    entries = {"logits": torch.randn(4, 300), "top_k": 16}
    path = save(tmp_path / f"a{suffix}", entries | {"kv_size": 120})
    assert "REFUSED: 'kv_size' may bound the rows: give --key seq_lens=kv_size or" in refusal(path)
    assert ends(read(path, keys={"seq_lens": "kv_size"})) == [120] * 4
    assert ends(read(path, ignore=("kv_size",))) == [300] * 4
    path = save(tmp_path / f"b{suffix}", entries | {"kv_size": 300})
    assert ends(read(path)) == [300] * 4
    for flag in "--compress-ratio", "--next-n":
        assert "may bound" in refusal(path, flag, 2)


def test_other_entries_are_named_as_ignored(tmp_path):
    others = {"step": 300, "kv_len": 10, "eps": 1e-6, "causal": False, "filename": "run7", "weights": torch.rand(4)}
    others |= {"answer": STARTS.repeat(3, 1).T, "q": SCORES, "tokens": torch.tensor([900, 20, 77]), "names": ["a", "b"]}
    path = save(tmp_path / "a.pt", {"scores": SCORES, "seq_lens": STARTS, "lengths": LENGTHS, "k": 3, **others})
    recording = read_input(path, Hints(keys={"seq_lens": "lengths"}))
    assert recording.ignored == ("seq_lens", *others) and ends(recording.call) == LENGTHS.tolist()
    assert "\n  ignored   layer, q" in str(Verdict("exact", ignored=["layer", "q"]))


def test_a_search_follows_links_and_says_what_it_leaves_out(tmp_path, caplog):
    for name in "elsewhere/a.npy", "here/b.PT", "here/.c.pt", "here/d.bin":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    for name, target in ("linked", "../elsewhere"), ("loop", "."), ("unmounted", "../missing"):
        (tmp_path / "here" / name).symlink_to(target)
    with caplog.at_level("INFO"):
        assert [path.name for path in find_inputs(tmp_path / "here")] == ["b.PT", "a.npy", "unmounted"]
    assert re.findall("such as (.*)", caplog.text) == [".c.pt", "d.bin", "loop"]
    with pytest.raises(BadInput, match="broken link"):
        read(tmp_path / "here/unmounted")


def test_each_replay_of_a_flashinfer_graph_is_an_input(tmp_path):
    graph = {"graph_capture": True, "tensor_details": {"arg_0": {"stride": [32, 1]}, "result": {"stride": [6, 1]}}}
    tensors = {"arg_0": SCORES, "arg_1": STARTS}
    for name in "replayed", "pending":
        dump(tmp_path / name, "top_k_varlen", tensors, {"arg_2": 6}, "metadata.jsonl", **graph)
    (tmp_path / "pending/inputs.pt").unlink()
    for number, lengths in (9999, LENGTHS), (10000, STARTS):
        snapshot = tmp_path / f"replayed/graph_flushes/flush_{number}"
        snapshot.mkdir(parents=True)
        torch.save({"arg_0": SCORES, "arg_1": lengths}, snapshot / "inputs.pt")
    for folder in tmp_path, tmp_path / "replayed":
        calls = [read(path) for path in find_inputs(folder)]
        assert list(map(ends, calls)) == [LENGTHS.tolist(), STARTS.tolist()]
        assert all(call.scores.stride() == (32, 1) for call in calls)
    with pytest.raises(BadInput, match="never replayed"):
        read(tmp_path / "pending")


@pytest.mark.parametrize(("dim", "rows"), [(-1, SCORES), (0, SCORES.T)])
def test_sglangs_fast_topk_is_torchs(tmp_path, dim, rows):
    call = read(dump(tmp_path / "a", "sgl_kernel.fast_topk", {"arg_0": SCORES}, {"arg_1": 3, "kwarg_dim": dim}))
    assert torch.equal(call.scores, rows) and (call.seq_lens, call.k) == (None, 3)


def test_a_known_functions_new_argument_is_not_dropped(tmp_path):
    with pytest.raises(BadInput, match="'row_limits' may bound"):
        read(dump(tmp_path / "a", "top_k", {"arg_0": SCORES, "kwarg_row_limits": LENGTHS}, {"arg_1": 3}))


def test_flashinfer_lengths_count_from_the_start(tmp_path):
    tensors = {"arg_0": SCORES, "arg_1": STARTS + 100, "arg_2": LENGTHS, "kwarg_row_starts": STARTS}
    others = {"arg_3": 6, "kwarg_tie_break": {"type": "enum", "value": 0}}
    details = {"arg_0": {"stride": [32, 1]}, "arg_2": {"stride": [1]}}
    folder = dump(tmp_path / "a", "top_k_ragged_transform", tensors, others, "metadata.jsonl", tensor_details=details)
    for call in read(folder), read(folder / "inputs.pt"):
        assert (ends(call), call.k, call.offsets, call.scores.stride()) == ([10, 8, 9, 19], 6, None, (32, 1))
        assert torch.equal(call.scores, SCORES)


def test_flashinfer_decode(tmp_path):
    others = {"kwarg_top_k": 6, "kwarg_next_n": 2, "kwarg_compress_ratio": None, "kwarg_page_size": 64}
    folder = dump(tmp_path / "a", "top_k_varlen", {"arg_0": SCORES, "arg_1": LENGTHS[:2]}, others, "metadata.jsonl")
    assert ends(read(folder)) == [9, 10, 4, 5]


def test_sglang_dumps_are_found_among_those_of_other_functions(tmp_path):
    tensors = {"kwarg_score": SCORES, "kwarg_lengths": LENGTHS, "kwarg_row_starts": STARTS}
    wanted = dump(tmp_path / "rank0/b", "top_k.fast_topk_transform_fused", tensors, {"kwarg_topk": 6})
    other = dump(tmp_path / "rank0/a", "elementwise.rmsnorm", {"arg_0": SCORES, "arg_1": LENGTHS}, {"arg_2": 3})
    assert find_inputs(tmp_path) == [wanted]
    assert ends(read(wanted)) == [10, 8, 9, 19]
    assert ends(read(other, keys={"seq_lens": "arg_1", "k": "arg_2"})) == [10, 5, 0, 7]


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (SCORES, "give --top-k"),
        ({"scores": SCORES, "logits": SCORES, "k": 2}, "give --key scores=NAME"),
        ({"q": SCORES, "v": SCORES, "k": 2}, "give --key scores=NAME"),
        ({"scores": SCORES, "context": LENGTHS, "k": 2}, "give --key seq_lens=context"),
        ({"scores": SCORES, "lengths": LENGTHS, "row_starts": STARTS, "k": 2}, "give --lengths-are"),
        ({"scores": SCORES, "seq_lens": LENGTHS[:2], "k": 2}, "give --next-n 2"),
        ({"scores": SCORES.double(), "k": 2}, "give --dtype"),
        ({"scores": SCORES[None], "k": 2}, "must be a floating-point matrix"),
        ({"scores": SCORES, "k": 5000}, "k must be from 1 to 4096"),
        ({"scores": SCORES, "seq_lens": "long", "k": 2}, "seq_lens must be integers"),
        ({"scores": SCORES, "seq_lens": 10**30, "k": 2}, "seq_lens must be integers"),
        ({"scores": SCORES, "seq_lens": LENGTHS > 0, "k": 2}, "seq_lens must be integers"),
        ({"scores": SCORES.to_sparse(), "k": 2}, "has no data"),
        ({"scores": SCORES, "k": 2, "deterministic": "no"}, "true or false"),
        ({"scores": SCORES.to("meta"), "k": 2}, "has no data"),
        ({"scores": torch.zeros(1).expand(2**30, 2**20), "k": 2}, "--max-gb"),
        ({"scores": torch.zeros(1).expand(2**28, 1), "k": 4096}, "--max-gb"),
        ({"scores": SCORES, "seq_lens": torch.zeros(1, dtype=torch.int8).expand(2**33), "k": 2}, "--max-gb"),
        ([SCORES], "holds a list"),
    ],
)
def test_what_is_missing_or_absurd_is_named(tmp_path, refusal, entries, message):
    assert message in refusal(save(tmp_path / "a.pt", entries))


@pytest.mark.parametrize("suffix", [".pt", ".npz", ".npy", ".safetensors"])
@pytest.mark.parametrize("damage", ["truncated", "empty", "foreign"])
def test_damaged_files(tmp_path, refusal, suffix, damage):
    path = tmp_path / f"a{suffix}"
    np.save(path, SCORES.numpy()) if suffix == ".npy" else save(path, {"scores": SCORES, "k": 2})
    path.write_bytes({"truncated": path.read_bytes()[:-60], "empty": b"", "foreign": b"<html>404</html>"}[damage])
    assert re.match(rf"{path}: REFUSED: (cannot read it|it is no torch.save)", refusal(path, "-k", 2))


def test_code_is_never_unpickled(tmp_path, refusal):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"scores": SCORES, "k": Payload()}, tmp_path / "a.pt")
    np.save(tmp_path / "a.npy", np.array([Payload()]))
    np.savez(tmp_path / "a.npz", scores=np.array([Payload()]))
    for name in "a.pt", "a.npy", "a.npz":
        refusal(tmp_path / name, "-k", 2)
    assert not (tmp_path / "ran").exists()


def test_size_is_checked_before_reading(tmp_path, refusal):
    with (tmp_path / "sparse.pt").open("wb") as sparse:
        sparse.truncate(17 * 10**9)
    assert "17 GB" in refusal(tmp_path / "sparse.pt")
    assert "unpacked" in refusal(save(tmp_path / "a.npz", {"scores": torch.zeros(999, 999)}), "--max-gb", 0.001)
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (2**25, 2**25)})
    (tmp_path / "liar.npy").write_bytes(header.getvalue())
    with zipfile.ZipFile(tmp_path / "liar.npz", "w") as archive:
        archive.writestr("scores.npy", header.getvalue())
    assert all("cannot read it" in refusal(tmp_path / name) for name in ("liar.npy", "liar.npz"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.pt", "no such file"),
        ("empty", "holds no"),
        ("notes.txt", "unknown kind of file"),
        ("--repeat 0", "must be positive"),
        ("--kernel cudnn", "MODULE:FUNCTION"),
        ("--sanitize --device cpu", "needs a GPU"),
        ("--key lengths", "ARGUMENT=NAME"),
        ("--seq-lens notes.txt", "an integer or a file"),
        ("--row 3", "goes with --plot"),
        ("--plot missing/row.png", "no folder"),
        ("--plot row.xyz", "must end in"),
        ("--shrink kept.safetensors", "a new .safetensors file"),
        ("notes.txt kept.safetensors --plot row.png", "take one input"),
    ],
)
def test_bad_command_lines(tmp_path, monkeypatch, refusal, arguments, message):
    monkeypatch.chdir(tmp_path)
    Path("empty").mkdir()
    Path("notes.txt").touch()
    Path("kept.safetensors").touch()
    assert message in refusal(*arguments.split())
