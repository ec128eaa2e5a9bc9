"""MXFP4 keys through the public calls, against the format as it is stated."""

import pytest
import torch
from score_calls import assert_scores, packed, paged, stated

import dsa_indexer
from dsa_indexer import index, score, top_k
from dsa_indexer.capture import Recorder
from dsa_indexer.compat import deep_gemm
from dsa_indexer.ops.score.widening import LEAST_WIDENING_ROWS
from dsa_indexer.replay import Settings, replay

VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
FP4, E8M0 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu

both_layouts = pytest.mark.parametrize("make", [packed, paged])


def vectors(*shape, device="cpu"):
    """Bytes of codes and of exponents, and the numbers that they stand for."""
    codes = torch.randint(16, (*shape, 128))
    exponents = torch.randint(125, 129, (*shape, 4))
    numbers = VALUES[codes] * 2.0 ** (exponents - 127).repeat_interleave(32, -1)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).to(device, torch.uint8), exponents.to(device, torch.uint8), numbers


def in_mxfp4(make, device="cpu"):
    """A call's arguments, and the scores that it should give."""
    arguments = make(device, heads=32)
    codes, exponents, numbers = vectors(*arguments["keys"].shape[:-1], device=device)
    expected = stated(**arguments | {"keys": numbers, "key_scales": None})
    return arguments | {"keys": codes.view(FP4), "key_scales": exponents.view(E8M0)}, expected


@both_layouts
def test_scores_are_those_of_the_numbers_that_the_keys_stand_for(make, device):
    arguments, expected = in_mxfp4(make, device)
    assert_scores(score(**arguments), expected)


@both_layouts
def test_index_selects_from_those_scores(make, device):
    arguments, _ = in_mxfp4(make, device)
    windows = {name: arguments[name] for name in ("seq_lens", "starts", "next_n") if name in arguments}
    assert torch.equal(index(**arguments, k=9).indices, top_k(score(**arguments), k=9, **windows).indices)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_keys_that_many_rows_widen_ahead_keep_their_bits(dim):
    rows, cols = LEAST_WIDENING_ROWS, 3001
    keys = torch.randint(256, (cols, dim), dtype=torch.uint8, device="cuda")[:, : dim // 2].view(FP4)
    exponents = torch.randint(105, 135, (cols, dim // 32), dtype=torch.uint8, device="cuda")
    exponents[:3, 0] = torch.tensor([0, 254, 255])
    queries = torch.randn(rows, 32, dim, device="cuda").to(torch.float8_e4m3fn)
    scales = {"key_scales": exponents.view(E8M0)}
    in_halves = torch.cat([score(half, keys, None, None, **scales) for half in queries.chunk(2)])
    torch.testing.assert_close(score(queries, keys, None, None, **scales), in_halves, rtol=0, atol=0, equal_nan=True)
    expected = top_k(in_halves, None, 100).indices
    for size in None, 2**26, 2**25 + 2**20:  # the last has no room for the keys
        workspace = size and torch.empty(size, dtype=torch.uint8, device="cuda")
        for blocks in None, expected.new_empty(rows, 16):
            result = index(queries, keys, None, None, 100, **scales, workspace=workspace, candidate_out=blocks)
            assert torch.equal(result.indices, expected)


@pytest.mark.parametrize(("below", "expected"), [(14, 0.5 * 2.0**-14), (15, 0), (200, 0)])
def test_a_group_is_exact_until_it_lies_14_below_the_top(below, expected, device):
    codes = torch.full((1, 64), 0x11, dtype=torch.uint8, device=device)  # every item is 0.5
    exponents = torch.tensor([[227, 227 - below, 0, 0]], dtype=torch.uint8, device=device)
    queries = torch.zeros(1, 32, 128, device=device)
    queries[0, 0, 32] = 1
    scores = score(queries.to(torch.float8_e4m3fn), codes.view(FP4), None, None, key_scales=exponents.view(E8M0))
    assert scores.item() == expected * 2.0**100


def test_an_exponent_of_255_makes_its_keys_scores_nan(device):
    arguments, _ = in_mxfp4(packed, device)
    arguments["key_scales"].view(torch.uint8)[30, 2] = 255
    assert score(**arguments).isnan().any(0).nonzero().tolist() == [[30]]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda a: {"key_scales": None}, ValueError, "MXFP4 keys need key_scales"),
        (lambda a: {"key_scales": a["key_scales"].view(torch.float32)[:, 0]}, TypeError, "key_scales must have dtype"),
        (lambda a: {"key_scales": a["key_scales"][:, :2]}, ValueError, r"key_scales must have shape \[70, 4\]"),
        (lambda a: {"key_scales": a["key_scales"][:, :1].expand(-1, 4)}, ValueError, "key_scales are read in place"),
        (lambda a: {"keys": a["keys"][:, :32]}, ValueError, "keys must have shape"),
        (lambda a: {"queries": a["queries"].bfloat16()}, TypeError, "keys must have dtype torch.bfloat16"),
    ],
)
def test_a_bad_argument_is_named(change, error, message, device):
    arguments, _ = in_mxfp4(packed, device)
    with pytest.raises(error, match=message):
        score(**arguments | change(arguments))


@both_layouts
def test_a_capture_holds_the_keys_and_replays(make, tmp_path):
    arguments, _ = in_mxfp4(make)
    with Recorder(tmp_path):
        indices = index(**arguments, k=9).indices
    (path,) = tmp_path.iterdir()
    loaded = dsa_indexer.capture.load(path)
    assert (loaded["keys"].dtype, loaded["key_scales"].dtype) == (FP4, E8M0)
    assert torch.equal(index(**loaded).indices, indices)
    assert [verdict.status for verdict in replay([path], Settings(device="cpu"))] == ["exact"]


@pytest.mark.parametrize("ending", [(False, 0), (0,), ()], ids=str)
def test_deep_gemms_packed_call(ending, device):
    given = packed(device, heads=32)
    *q, queries = vectors(6, 32, device=device)
    *kv, keys = vectors(70, device=device)
    q, kv = ((codes.view(torch.int8), words.view(torch.int32)[..., 0]) for codes, words in (q, kv))
    expected = stated(queries, keys, given["weights"], given["seq_lens"], starts=given["starts"])
    logits = deep_gemm.fp8_fp4_mqa_logits(q, kv, given["weights"], given["starts"], given["seq_lens"], *ending)
    assert_scores(logits.cpu().masked_fill(expected.isneginf(), -torch.inf).to(device), expected)


@pytest.mark.parametrize("page_size", [64, 128])
def test_deep_gemms_paged_call(page_size, device):
    given = paged(device, heads=32, page_size=page_size)
    codes, words, queries = vectors(3, 2, 32, device=device)
    *pages, keys = vectors(7, page_size, device=device)
    cache = torch.cat([part.flatten(1) for part in pages], 1).view(7, page_size, 1, 68)
    rest = (given["weights"], given["seq_lens"])
    expected = stated(queries.flatten(0, 1), keys, *rest, key_table=given["key_table"], next_n=2)
    q = codes.view(torch.int8), words.view(torch.int32)[..., 0]
    logits = deep_gemm.fp8_fp4_paged_mqa_logits(q, cache, *rest, given["key_table"], None, 2 * page_size, True)
    assert_scores(logits, expected)
