"""The tests of every indexer class in one release of transformers. The modules that pick the release import them."""

import importlib
import inspect
import os
import re
from pathlib import Path

import mutants
import pytest
import torch
import transformers
from small_models import CONTEXT, FAMILIES, assert_close, both_ways, build, left_padding, prompts, record_calls

from dsa_indexer.integrations.transformers import patch, selecting
from dsa_indexer.integrations.transformers.indexers import SUPPORTED, UNSUPPORTED, VERSION

torch.backends.cuda.enable_cudnn_sdp(False)  # it would plan anew for each length

CLASSES = {
    name: path.parent.name
    for path in Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    for name in re.findall(r"^class (\w+Indexer)\(", path.read_text(), re.MULTILINE)
}
every_family = pytest.mark.parametrize("family", [family for name, family in SUPPORTED.items() if name in CLASSES])


def test_every_class_is_supported_or_has_a_reason():
    assert CLASSES.items() - SUPPORTED.items() == {(name, CLASSES[name]) for name in UNSUPPORTED if name in CLASSES}
    assert set(SUPPORTED.values()) <= set(FAMILIES)


@pytest.mark.parametrize("name", [name for name in UNSUPPORTED if name in CLASSES])
def test_the_error_names_an_unsupported_indexer(name):
    kind = getattr(importlib.import_module(f"transformers.models.{CLASSES[name]}.modeling_{CLASSES[name]}"), name)
    indexer = kind.__new__(kind)  # its sizes do not matter
    torch.nn.Module.__init__(indexer)
    with pytest.raises(ValueError, match=f"no indexer of a supported model: .*Its {name} {UNSUPPORTED[name]}"):
        patch(torch.nn.Sequential(indexer))


@every_family
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
@torch.no_grad()
def test_a_padded_batch_matches_through_prefill_and_decode(family, dtype, device, monkeypatch):
    model, tokens, calls = build(family, device, dtype), prompts(device), record_calls(monkeypatch)
    mask = left_padding([0, 37, 88], device=device)
    steps = [slice(0, 70), slice(70, 93), *(slice(position, position + 1) for position in range(93, CONTEXT))]
    cache_name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

    def run():
        outputs, cache = [], None
        for step in steps:
            output = model(tokens[:, step], attention_mask=mask[:, : step.stop], use_cache=True, **{cache_name: cache})
            outputs.append(output[0])
            cache = getattr(output, cache_name)
        return torch.cat(outputs, 1)[mask.bool()]

    assert_close(*both_ways(model, run))
    assert len(calls["top_k"]) == 2 * len(steps)
    # dots3_note applies RoPE in fp32, whatever its dtype.
    assert len(calls["score"]) == (2 * len(steps) if dtype is torch.bfloat16 and family != "dots3_note" else 0)


@every_family
def test_a_prefill_in_chunks_matches(family, device, monkeypatch):
    monkeypatch.setattr(selecting, "CHUNK_SCORES", 1000)
    monkeypatch.setattr(selecting, "SKIPPING_ROWS", 1)
    model, tokens, mask = build(family, device), prompts(device, batch=2), left_padding([0, 37], device=device)
    assert_close(*both_ways(model, lambda: model(tokens, attention_mask=mask, use_cache=False)[0][mask.bool()]))


@pytest.mark.skipif(VERSION < (5, 27), reason="the indexers take packed sequences from 5.27 on")
@pytest.mark.parametrize("family", ["deepseek_v32", "glm5_next", "qwen4"])
def test_packed_sequences_match(family, device):
    model, tokens = build(family, device), prompts(device, batch=1)
    bounds = torch.tensor([0, 3, 50, CONTEXT], dtype=torch.int32, device=device)
    positions = torch.cat([torch.arange(length, device=device) for length in (3, 47, 46)])[None]
    packing = {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": 47, "max_length_k": 47}
    actual, expected = both_ways(model, lambda: model(tokens, position_ids=positions, use_cache=False, **packing)[0])
    assert_close(actual, expected)
    assert not torch.allclose(expected, model(tokens, position_ids=positions, use_cache=False)[0], atol=0.1)


@pytest.mark.parametrize(
    "family", sorted({"deepseek_v32", "deepseek_v4", "glm5_next", "qwen4"} & set(CLASSES.values()))
)
def test_a_sample_of_an_indexers_mutants_is_refused_or_selects_as_unpatched(family):
    """MUTANT_STRIDE=1 takes them all, in about 20 s for each family."""
    verdicts = mutants.judge_mutants(family, stride=int(os.environ.get("MUTANT_STRIDE", "7")))
    assert {"refused", "followed", "unchanged"} <= set(verdicts)
