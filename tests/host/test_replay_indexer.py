"""Replays of `score` and `index`. The worker runs in this process, so that a test can break their launches."""

import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from score_calls import packed
from server_calls import served

import dsa_indexer
from dsa_indexer import capture
from dsa_indexer.capture import file, reading
from dsa_indexer.cli import main
from dsa_indexer.ops.calls import IndexCall, ScoreCall, ScoreResult
from dsa_indexer.ops.score.reference import find_score_fault
from dsa_indexer.replay import index, score, worker
from dsa_indexer.replay.supervisor import Supervisor

DATA = Path(__file__).parents[1] / "data"
TABLE, LENGTHS = [[7, 1], [2, 9], [4, -1], [5, 0]], [128, 100, 90, 10]
CURSED = 0.125  # the weight of the rows that a broken launch gets wrong


@pytest.fixture
def replay(capsys, monkeypatch):
    monkeypatch.setattr(Supervisor, "_follow", lambda _, job: list(worker.judge(job))[-1])

    def run(*arguments):
        code = main(["replay", "--json", "--device", "cpu", *map(str, arguments)])
        out, run.errors = capsys.readouterr()
        return code, [json.loads(line) for line in out.splitlines()]

    return run


def record(folder, function, arguments, **more):
    with capture.Recorder(folder):
        function(**arguments, **more)
    return max(folder.iterdir())


def spoil(monkeypatch, damage):
    """Let `damage(call, result)` follow each launch of a replay."""
    fill = worker.OwnKernel._fill

    def fill_and_damage(kernel, result):
        damage(kernel.call, fill(kernel, result))
        return result

    monkeypatch.setattr(worker.OwnKernel, "_fill", fill_and_damage)


def by_kind(findings):
    return {finding.kind: (finding.rows, finding.row) for finding in findings}


def test_each_operator_is_replayed_with_its_origin(tmp_path, replay):
    record(tmp_path, dsa_indexer.score, packed("cpu"))
    record(tmp_path, dsa_indexer.score, packed("cpu"), out=torch.empty(6, 90)[:, 1:71])
    record(tmp_path, dsa_indexer.index, served(TABLE, LENGTHS, pages=10), k=20, deterministic=False)
    record(tmp_path, dsa_indexer.index, packed("cpu", rows=0), k=20)
    code, verdicts = replay(tmp_path, DATA / "capture-v1.safetensors")
    assert code == 0 and [verdict["operator"] for verdict in verdicts] == ["score", "score", "index", "index", "top_k"]
    here = {"library": dsa_indexer.__version__, "torch": torch.__version__, "gpu": None}
    assert [verdict["captured"] for verdict in verdicts] == [here] * 4 + [None]
    assert "10 x 64 x 128 (6 pages in use), strides (8464, 128, 1), address 32 mod 256" in verdicts[2]["input"]


def test_the_gate_takes_them_with_a_real_worker(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    record(tmp_path, dsa_indexer.score, packed("cpu"))
    record(tmp_path, dsa_indexer.index, packed("cpu"), k=5)
    assert main(["check", "--captures", str(tmp_path)]) == 0
    assert "2 passed, 0 failed" in capsys.readouterr().out


def test_the_report_shows_the_origin(replay, capsys):
    assert main(["replay", "--device", "cpu", str(DATA / "capture-v2.safetensors")]) == 0
    assert "  captured  by dsa-indexer 0.2.0 with torch 2.13.0+cpu, on the CPU\n" in capsys.readouterr().out


def test_too_large_a_cache_is_replayed_from_its_named_pages(tmp_path, replay):
    path = record(tmp_path, dsa_indexer.index, served(TABLE, LENGTHS, pages=1000), k=20)
    code, (verdict,) = replay(path, "--max-gb", 0.001)
    assert code == 0 and "6 x 64 x 128" in verdict["input"] and "moved together" in verdict["input"]


@pytest.mark.parametrize("given_out", [False, True])
def test_score_is_held_to_what_it_promises_around_the_windows(tmp_path, monkeypatch, replay, given_out):
    arguments = packed("cpu") | {"seq_lens": torch.full((6,), 60)}
    path = record(tmp_path, dsa_indexer.score, arguments, out=torch.empty(6, 70) if given_out else None)
    spoil(monkeypatch, lambda call, result: result.scores[:, -1].fill_(-torch.inf if given_out else 0))
    code, (verdict,) = replay(path)
    assert code == 1 and "though it is outside the window" in verdict["reason"]


def test_a_wrong_score_is_shrunk_to_its_request_and_its_pages(tmp_path, monkeypatch, replay):
    arguments = served(TABLE, LENGTHS, pages=10, next_n=2)
    arguments["weights"][3] = CURSED
    path, small = record(tmp_path, dsa_indexer.score, arguments), tmp_path / "a.safetensors"

    def damage(call, result):
        result.scores[call.weights[:, 0] == CURSED, 70] *= 1.1

    spoil(monkeypatch, damage)
    code, (verdict,) = replay(path, "--shrink", small)
    assert code == 1 and verdict["reason"].startswith("run 1: row 3: column 70 is")
    assert load_file(small)["pages"].tolist() == [2, 9]
    code, (again,) = replay(small)
    assert (code, again["row"], again["captured"]) == (1, 1, verdict["captured"])


def test_a_wrong_index_is_plotted_and_shrunk_to_its_row_of_a_prefill(tmp_path, monkeypatch, replay):
    arguments = served([[7, 1, 3]], [140], pages=10, next_n=40)
    arguments["weights"][17] = CURSED
    path, small = record(tmp_path, dsa_indexer.index, arguments, k=20), tmp_path / "a.safetensors"

    def damage(call, result):
        result.indices[call.weights[:, 0] == CURSED, 0] = 190

    spoil(monkeypatch, damage)
    code, (verdict,) = replay(path, "--shrink", small, "--plot", tmp_path / "row.svg")
    assert (code, verdict["row"]) == (1, 17)
    assert "Row 17: top 20 of columns [0, 118)" in (tmp_path / "row.svg").read_text()
    assert capture.load(small)["seq_lens"].tolist() == [118] and load_file(small)["pages"].tolist() == [1, 7]
    assert replay(small)[1][0]["row"] == 0


def test_what_only_top_k_takes_is_refused(tmp_path, replay):
    path = record(tmp_path, dsa_indexer.score, packed("cpu"))
    code, verdicts = replay(path, DATA / "capture-v2.safetensors", "--kernel", "faulty_kernels:top_k")
    reasons = [f"--kernel names a top-k kernel, and this is a call of {name}" for name in ("score", "index")]
    assert (code, [verdict["reason"] for verdict in verdicts]) == (2, reasons)
    assert replay(path, "--plot", tmp_path / "row.png") == (2, []) and "score has none" in replay.errors
    torch.save(served(TABLE, LENGTHS, pages=10) | {"key_scales": None, "k": 5}, tmp_path / "call.pt")
    code, (verdict,) = replay(tmp_path / "call.pt")
    assert code == 2 and "from captures only" in verdict["reason"]


def test_a_row_to_plot_must_exist(tmp_path, replay):
    code, _ = replay(DATA / "capture-v2.safetensors", "--plot", tmp_path / "row.png", "--row", 2)
    assert code == 2 and "--row must be one of the 2 rows" in replay.errors


def test_findings_of_paged_keys():
    call = ScoreCall(**served([[7, 1], [2, 2050], [4, -1], [5, 0], [3, 3]], [128, 100, 90, 10, -4], 2051, 2**20))
    call.key_scales[5, 10:] = call.key_scales[0] = torch.nan  # beyond the window
    call.key_scales[7, 63] = torch.inf
    call.keys.view(torch.uint8)[1, :2, 5] = 0x7F
    call.weights[3, 9] = torch.nan
    findings = score.explain(call)
    assert by_kind(findings) == {
        "clamped": (1, 4),
        "empty": (1, 4),
        "no_page": (1, 2),
        "far_keys": (1, 1),
        "bad_query": (1, 3),
        "bad_keys": (1, 0),
    }
    counts = {finding.kind: finding.text.partition("up to ")[2].partition(",")[0] for finding in findings}
    assert (counts["no_page"], counts["far_keys"], counts["bad_keys"]) == ("26", "36", "3")


def test_findings_of_packed_keys():
    windows = {"starts": torch.tensor([600, 0, 701]), "seq_lens": torch.tensor([701, 10, 900])}
    call = ScoreCall(**packed("cpu", rows=3, cols=900, dtype=torch.float16) | windows)
    call.keys[700, 3] = call.keys[10, 0] = torch.inf
    assert by_kind(score.explain(call)) == {"bad_keys": (1, 0)}


def test_ties_are_counted_in_as_many_rows_as_a_cpu_can_score(monkeypatch):
    call = IndexCall(k=20, **served(TABLE, LENGTHS, pages=10))
    call.weights[[0, 2]] = 0
    assert by_kind(index.explain(call)) == {"no_page": (1, 2), "short": (1, 3), "ties": (2, 0)}
    monkeypatch.setattr(index, "_MAX_SCORED", 2 * 128)
    assert index.explain(call)[-1].text == "1 row(s) with ties at the cutoff (counted from row 2): up to 64, in row 2"


def scaled(factor, heads=64, weight=1.0, scale=1.0):
    """A call whose bf16 queries and keys are both times `factor`."""
    arguments = packed("cpu", dtype=torch.bfloat16, heads=heads)
    for name, times in ("queries", factor), ("keys", factor), ("weights", weight), ("key_scales", scale):
        arguments[name] = (arguments[name].double() * times).to(arguments[name].dtype)
    return arguments


def cut_to_fp32(sums):
    """Round towards zero, and to an infinity from 2^128 on."""
    nearest = sums.float()
    overshoots = (nearest.double().abs() > sums.abs()) & (sums.abs() < 2.0**128)
    return nearest.nextafter(torch.zeros(())).where(overshoots, nearest)


def in_fp32(call, block):
    """The scores of tensor cores that add `block` truncated products at a time, or for 1, of plain fp32 arithmetic."""
    products = call.queries.double()[:, None] * call.keys.double()[None, :, None]
    dots = torch.zeros(products.shape[:-1])
    for some in products.split(block, -1):
        if block == 1:
            dots += some[..., 0].float()
        else:
            dots = cut_to_fp32(dots + (some - some.fmod(2.0**-150)).sum(-1))
    sums = torch.zeros(dots.shape[:-1])
    for head in range(dots.shape[-1]):
        sums = (sums + dots[..., head].relu().double() * call.weights[:, head, None]).float()
    column = torch.arange(len(call.keys))
    inside = (column >= call.starts[:, None]) & (column < call.seq_lens[:, None])
    return (sums * call.key_scales).where(inside, -torch.inf)


@pytest.mark.parametrize("factor", [1e19, 1e-22])
def test_a_right_call_at_the_ends_of_fp32_is_exact(tmp_path, replay, factor):
    record(tmp_path, dsa_indexer.score, scaled(factor))
    record(tmp_path, dsa_indexer.index, scaled(factor), k=20, return_values=True)
    code, verdicts = replay(tmp_path)
    assert (code, [verdict["status"] for verdict in verdicts]) == (0, ["exact", "exact"])


@pytest.mark.parametrize("block", [1, 8, 16])
@pytest.mark.parametrize("heads", [1, 4, 64])
@pytest.mark.parametrize(
    ("factor", "weight", "scale"),
    [
        *[(factor, 1, 1) for factor in (1e30, 1e19, 4e18, 1e18, 1e-20, 1e-22, 1e-24)],
        (1e19, 1e-20, -1),
        (1e19, 0, 1),
        (1e-22, 1e20, 1e20),
        (1, 1e37, 1e-30),
        (1, 1e37, 0),
        (1, 1e-44, 1e30),
        (1, 1, -1e37),
        (1, 1, 1e-44),
    ],
)
def test_what_fp32_makes_of_overflow_and_underflow_is_right(block, heads, factor, weight, scale):
    call = ScoreCall(**scaled(factor, heads, weight, scale))
    assert find_score_fault(call, ScoreResult(in_fp32(call, block))) is None


@pytest.mark.parametrize(
    ("factor", "wrong"),
    [
        (1e19, lambda scores: scores.clamp(-3e38, 3e38)),
        (1e19, torch.zeros_like),
        (1e19, torch.neg),
        (1e18, lambda scores: scores * 1.01),
        (1e17, lambda scores: scores * torch.inf),
        (1e-21, lambda scores: scores * 1.05),
        (1e-22, torch.zeros_like),
        (1e-22, torch.neg),
        (1e-22, lambda scores: scores * 2),
        (1e-22, lambda scores: scores * torch.nan),
    ],
)
def test_a_wrong_score_at_the_ends_of_fp32_is_caught(factor, wrong):
    arguments = scaled(factor) | {"seq_lens": None, "starts": None}
    arguments["weights"].abs_()
    scores = dsa_indexer.score(**arguments)
    assert find_score_fault(ScoreCall(**arguments), ScoreResult(wrong(scores))).row == 0


def test_overflow_excuses_no_score_of_a_missing_page_or_of_a_nan():
    arguments = scaled(1e19) | {"seq_lens": None, "starts": None, "key_table": torch.tensor([[0, -1]] * 6)}
    arguments |= {"keys": arguments["keys"][None, :64], "key_scales": None}
    arguments["queries"][1, 5, 5] = torch.nan
    for row, column in (0, 64), (1, 3):
        scores = dsa_indexer.score(**arguments)
        scores[row, column] = torch.inf
        assert str(find_score_fault(ScoreCall(**arguments), ScoreResult(scores))).startswith(
            f"row {row}: column {column}"
        )


def rewrite(path, change):
    with safe_open(path, "pt") as original:
        header = json.loads(original.metadata()[file.HEADER_KEY])
    change(header)
    save_file(
        {name: tensor.clone() for name, tensor in load_file(path).items()}, path, {file.HEADER_KEY: json.dumps(header)}
    )


@pytest.mark.parametrize("stored", [{}, {"deterministic": None}, {"deterministic": False}])
def test_a_call_that_was_stored_in_free_order_is_replayed_in_it(tmp_path, monkeypatch, replay, stored):
    path = record(tmp_path, dsa_indexer.index, packed("cpu"), k=5)
    rewrite(path, lambda header: header.update(scalars={"k": 5, **stored}))
    spoil(monkeypatch, lambda call, result: result.indices.copy_(result.indices.flip(1)))
    assert capture.load(path)["deterministic"] is False and replay(path)[0] == 0


HUGE_CALLS = {  # an operator, and the shapes that its header then claims with a stride of 0
    "rows of queries": ("score", {"queries": [2**28, 1, 64]}),
    "rows of index": ("index", {"queries": [2**28, 1, 64], "out": [2**28, 1]}),
    "the reference of score": ("score", {"queries": [2**10, 1, 64], "keys": [2**13, 64]}),
    "packed keys": ("index", {"keys": [2**24, 64]}),
    "keys for no rows": ("score", {"queries": [0, 1, 64], "keys": [2**30, 64]}),
    "a wide table": ("score", {"keys": [1, 1, 64], "key_table": [1, 2**30]}),
    "a tall, empty table": ("score", {"keys": [1, 1, 64], "key_table": [2**30, 0], "requests": [1]}),
    "a table's row for every request": (
        "index",
        {
            "queries": [2**12, 1, 64],
            "keys": [1, 1, 64],
            "key_table": [1, 2**12],
            "requests": [2**12],
            "out": [2**12, 1],
        },
    ),
    "columns": ("top_k", {"scores": [1, 2**30]}),
    "rows without columns": ("top_k", {"scores": [2**22, 0], "out": [2**22, 1]}),
    "slots": ("top_k", {"scores": [2**12, 1], "out": [2**12, 4096]}),
    "a page table": ("top_k", {"page_table": [1, 2**30]}),
    "drafts of no request": ("top_k", {"scores": [0, 1], "seq_lens": [0], "out": [0, 1]}),
    "the gaps of an output": ("top_k", {"scores": [2, 1], "out": [2, 1]}),
}


@pytest.mark.parametrize("case", HUGE_CALLS)
def test_a_tiny_capture_of_a_huge_call_is_refused_before_it_is_read(tmp_path, monkeypatch, replay, case):
    operator, claimed = HUGE_CALLS[case]
    shapes = ({"scores": [1, 1]} if operator == "top_k" else {"queries": [1, 1, 64], "keys": [1, 64]}) | claimed
    out = shapes.pop("out", [1, 1])
    header = {
        "version": 2,
        "operator": operator,
        "origin": None,
        "scalars": {},
        "inputs": {},
        "cache": {},
        "outputs": {},
    }
    tensors = {"pages": torch.zeros(1, dtype=torch.int32)}
    for name, shape in shapes.items():
        is_vectors = name in ("queries", "keys")
        layout = {"shape": shape, "strides": [0] * (len(shape) - 1) + [int(is_vectors)], "alignment": 0, "offset": 0}
        header["cache" if name == "keys" else "inputs"][name] = layout
        tensors[name] = torch.zeros(64, dtype=torch.bfloat16 if is_vectors or name == "scores" else torch.int32)
    if operator != "score":
        header["scalars"]["k"] = out[1]
        stride = 2**30 if case == "the gaps of an output" else out[1]
        header["outputs"]["out"] = {"shape": out, "strides": [stride, 1], "alignment": 0}
    header["scalars"] |= {"page_table": {"page_size": 1}, "seq_lens": {"next_n": 2**30}}.get(next(reversed(shapes)), {})
    save_file(tensors, tmp_path / "tiny.safetensors", {file.HEADER_KEY: json.dumps(header)})
    monkeypatch.setattr(reading, "read", lambda *_, **__: pytest.fail("it was read"))
    code, (verdict,) = replay(tmp_path, "--max-gb", 0.1)
    assert (code, verdict["status"]) == (2, "refused") and "see --max-gb" in verdict["reason"]
