"""Captures of `score` and `index`, which hold only the pages that their windows name."""

import hashlib
import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from score_calls import packed, paged
from server_calls import PAGE_BYTES, served

import dsa_indexer
from dsa_indexer import capture
from dsa_indexer.capture import file, pages, reading
from dsa_indexer.capture.layout import Layout

VERSION_2 = Path(__file__).parents[1] / "data/capture-v2.safetensors"

# Within the windows: a shared page, and entries that name no page. Beyond them: pages 8, 9 and 3.
TABLE, LENGTHS, NAMED = [[7, -1, 2, 8], [2, 10, 2**32 + 1, 5], [9, 3, 3, 3]], [129, 256, 0], [2, 5, 7]


def captured(folder, function, arguments, **more):
    with capture.Recorder(folder):
        result = function(**arguments, **more)
    (path,) = folder.iterdir()
    return path, result


def assert_same_bits(found, expected):
    assert torch.equal(found.view(torch.int32), expected.view(torch.int32))


def assert_same_layouts(loaded, arguments):
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor):
            assert (loaded[name].dtype, Layout.of(loaded[name])) == (value.dtype, Layout.of(value)), name
        else:
            assert loaded[name] == value


def test_a_servers_cache_is_rebuilt_from_the_named_pages(tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "_CHUNK_BYTES", 2 * PAGE_BYTES)
    arguments = served(TABLE, LENGTHS, pages=10, next_n=2)
    path, scores = captured(tmp_path, dsa_indexer.score, arguments)
    stored, loaded = load_file(path), capture.load(path)
    assert stored["pages"].tolist() == NAMED and len(stored["keys"]) == len(stored["key_scales"]) == 3
    assert_same_layouts(loaded, arguments)
    assert loaded["key_scales"].data_ptr() - loaded["keys"].data_ptr() == 64 * 128
    assert loaded["key_table"].tolist() == TABLE and not loaded["key_scales"][8].any() and "out" not in loaded
    assert_same_bits(dsa_indexer.score(**loaded), scores)


def test_pages_past_4_gib_stay_there_unless_that_is_too_large(tmp_path):
    arguments = served([[4200, -5, 1, 4201], [4202, 0, 1, 7]], [256, 130], pages=4202, page_stride=2**20)
    path, result = captured(tmp_path, dsa_indexer.index, arguments, k=100, return_values=True)
    assert path.stat().st_size < 60_000
    whole, compact = capture.load(path), capture.load(path, max_gb=1)
    assert_same_layouts(whole, arguments)
    assert compact["key_table"].tolist() == [[2, -5, 1, 3], [4202, 0, 1, -1]] and len(compact["keys"]) == 4
    for loaded in whole, compact:
        assert all(map(torch.equal, dsa_indexer.index(**loaded)[:2], result[:2]))


def test_packed_keys_are_kept_in_runs_around_the_windows(tmp_path):
    arguments = packed("cpu", rows=3, cols=1303, dtype=torch.bfloat16, heads=2, dim=64)
    arguments |= {"keys": arguments["keys"][3:], "key_scales": arguments["key_scales"][3:]}
    arguments |= {"starts": torch.tensor([300, 700, 1279]), "seq_lens": torch.tensor([512, 700, 2000])}
    path, scores = captured(tmp_path, dsa_indexer.score, arguments)
    assert load_file(path)["pages"].tolist() == [*range(256, 512), *range(1024, 1300)]
    assert_same_layouts(capture.load(path), arguments)
    assert_same_bits(dsa_indexer.score(**capture.load(path)), scores)
    with pytest.raises(ValueError, match="packed keys span"):
        capture.load(path, max_gb=1e-6)


def scales_first(_):
    buffer = torch.rand(7, 4 + 4 * 32)
    return {"key_scales": buffer[:, :4], "keys": buffer[:, 4:].view(torch.float16).unflatten(1, (4, 64)).normal_()}


CHANGES = {
    "nothing optional": lambda _: {"weights": None, "seq_lens": None, "key_scales": None},
    "a table for each row": lambda call: {"key_table": torch.randint(-1, 8, (6, 2))},
    "starts": lambda _: {"starts": torch.tensor([4, 5, 4, 9, -1, 3]), "compress_ratio": 2},
    "a scale for each page": lambda call: {"key_scales": call["key_scales"][:, :1].expand(7, 4)},
    "one page for all": lambda call: {"keys": call["keys"][2].expand(7, 4, 64)},
    "pages innermost": lambda call: {"keys": call["keys"].transpose(0, 1).contiguous().transpose(0, 1)},
    "scales first": scales_first,
    "no pages": lambda call: {"keys": call["keys"][:0], "key_scales": call["key_scales"][:0]},
    "no columns": lambda call: {"key_table": call["key_table"][:, :0]},
    "no packed keys": lambda call: {"keys": call["keys"][0, :0], "key_scales": None, "key_table": None},
    "no rows": lambda call: {name: call[name][:0] for name in ("queries", "weights", "seq_lens", "key_table")},
    "idle": lambda call: {"seq_lens": call["seq_lens"] * 0},
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("max_gb", [1, 0], ids=["in place", "compacted"])
@pytest.mark.parametrize("change", CHANGES)
def test_any_layout_gives_the_same_scores(tmp_path, change, max_gb):
    arguments = paged("cpu", page_size=4, dtype=torch.float16, heads=3, dim=64)
    arguments |= CHANGES[change](arguments)
    path, scores = captured(tmp_path, dsa_indexer.score, arguments)
    assert_same_bits(dsa_indexer.score(**capture.load(path, max_gb=max_gb)), scores)


def test_out_keeps_its_layout(tmp_path):
    arguments = packed("cpu") | {"out": torch.zeros(6, 80)[:, 3:73]}
    assert_same_layouts(capture.load(captured(tmp_path, dsa_indexer.score, arguments)[0]), arguments)


@pytest.mark.parametrize("traced", [False, True])
def test_a_call_of_index_is_one_capture_with_every_argument(tmp_path, traced):
    arguments = served(TABLE, LENGTHS, pages=10, next_n=2) | {"k": 9, "ties": "last", "offsets": torch.arange(6)}
    arguments |= {"page_table": torch.randint(99, (3, 70)), "page_size": 4}
    index = torch.compile(dsa_indexer.index, backend="eager") if traced else dsa_indexer.index
    workspace = torch.empty(2 * 256 * 4, dtype=torch.uint8)  # for two of the six rows at a time
    path, result = captured(tmp_path, index, arguments, return_values=True, return_counts=True, workspace=workspace)
    assert_same_layouts(capture.load(path), arguments | {"deterministic": True})
    assert all(map(torch.equal, dsa_indexer.index(**capture.load(path)), result))


def test_the_disk_budget_counts_the_named_pages(tmp_path, caplog):
    arguments = served([list(range(20))], [64], pages=1000)
    with capture.Recorder(tmp_path, max_gb=50e-6):
        dsa_indexer.score(**arguments)
        dsa_indexer.score(**arguments | {"seq_lens": None})
    assert len(list(tmp_path.iterdir())) == 1 and "raise max_gb" in caplog.text


def test_the_origin_is_recorded(tmp_path):
    path = capture.Recorder(tmp_path).save(torch.randn(2, 8), None, 3)
    assert reading.read(path, torch.device("cpu")).origin == (dsa_indexer.__version__, torch.__version__, None)


def test_a_version_2_capture_opens_whole():
    assert hashlib.sha256(VERSION_2.read_bytes()).hexdigest()[:16] == "3201aadb75af8010", "it is never written again"
    arguments = capture.load(VERSION_2)
    assert Layout.of(arguments["keys"]) == ((9, 2, 64), (144, 64, 1), 32)
    assert arguments["key_scales"].data_ptr() - arguments["keys"].data_ptr() == 128
    assert arguments["key_table"].tolist() == [[7, -1, 2], [4, 8, 0]]
    result = dsa_indexer.index(**arguments)  # key j of page p scores 2 * p + j
    assert result.indices.tolist() == [[0, 1, 4], [0, 1, -1]]
    assert result.values.tolist() == [[14, 15, 4], [8, 9, -torch.inf]]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda header, _: header.update(operator="top_k"), "damaged"),
        (lambda header, _: header.update(operator="rank"), "damaged"),
        (lambda header, _: header.update(origin=[1]), "damaged"),
        (lambda header, _: header["outputs"].pop("out"), "damaged"),
        (lambda header, _: header["cache"].pop("keys"), "damaged"),
        (lambda header, _: header["cache"]["keys"].update(alignment=4), "do not start on 16"),
        (lambda header, _: header["cache"]["keys"].update(strides=[145, 64, 1]), "read in place"),
        (lambda header, _: header["cache"]["key_scales"].update(bytes_from_keys=3), "cannot lie"),
        (lambda _, tensors: tensors.pop("pages"), "damaged"),
        (lambda _, tensors: tensors["pages"].add_(1), "does not hold the pages"),
        (lambda _, tensors: tensors["seq_lens"].add_(2), "does not hold the pages"),
        (lambda _, tensors: tensors.update(keys=tensors["keys"][:1]), "does not hold the pages"),
    ],
)
def test_a_damaged_capture_is_refused(tmp_path, damage, message):
    with safe_open(VERSION_2, "pt") as original:
        header = json.loads(original.metadata()[file.HEADER_KEY])
    tensors = load_file(VERSION_2)
    damage(header, tensors)
    save_file(tensors, tmp_path / "damaged", {file.HEADER_KEY: json.dumps(header)})
    with pytest.raises(ValueError, match=message):
        capture.load(tmp_path / "damaged")
