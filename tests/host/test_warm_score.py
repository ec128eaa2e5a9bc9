"""Which of the scorer's binaries `warm` asks for, and how a server gets its own. tests/compile builds them."""

import pytest
import torch

from dsa_indexer import cli, warm, warming
from dsa_indexer.jit import ahead, cache, key, store
from dsa_indexer.kernels.archs import ARCHS
from dsa_indexer.kernels.index.candidate_blocks.config import blocks_configs
from dsa_indexer.ops.index.variants import fused_variant
from dsa_indexer.ops.score.backward.launch import backward_variants
from dsa_indexer.ops.score.launch import choose_score, gathering_variant, score_variants
from dsa_indexer.ops.top_k.launch import top_k_variants

MODEL = "--heads 64 --dim 128 --key-dtype float8_e4m3fn"


@pytest.fixture(autouse=True)
def built(monkeypatch):
    built = set()
    monkeypatch.setattr(warming, "warm_configs", lambda configs, jobs, progress: built.update(configs) or [])
    return built


@pytest.mark.parametrize("arch", ARCHS)
def test_it_builds_all_that_a_model_can_choose_and_no_more(arch, built):
    warm(arch=arch, heads=[5, 32], dim=128, key_dtype=torch.bfloat16, page_size=[64, 256])
    gathering = {gathering_variant("bfloat16", 128, n, layout, arch) for n in (5, 32) for layout in ("packed", "paged")}
    backward = set(backward_variants("bfloat16", 128, arch))
    assert built - gathering - backward == {
        choose_score("bfloat16", 128, heads, layout, rows, arch)
        for heads in (5, 32)
        for layout in ("packed", "paged")
        for rows in range(1, 40)
    }
    assert gathering | backward <= built


@pytest.mark.parametrize("layout", ["packed", "paged", "small_pages"])
def test_the_command_in_a_cache_miss_fills_it(layout, built):
    model = ("float8_e4m3fn", 64, 24, layout, "sm_90a")
    for config in *score_variants(*model), gathering_variant(*model):
        assert cli.main(["warm", "--arch", config.arch, *config.warm_flags.split()]) == 0
        assert config in built


def test_the_command_in_a_miss_of_the_backward_pass_fills_it(built):
    for config in backward_variants("float16", 256, "sm_86"):
        assert cli.main(["warm", "--arch", config.arch, *config.warm_flags.split()]) == 0
        assert config in built


def test_both_operators_at_once_as_index_needs(built):
    assert cli.main(f"warm --arch sm_90a --k 2048 {MODEL}".split()) == 0
    scorers = score_variants("float8_e4m3fn", 128, 64, "packed", "sm_90a")
    configs = *scorers, *top_k_variants("float32", 2048, "sm_90a"), *blocks_configs("sm_90a", scorers)
    fused = fused_variant(scorers[0], 2048)
    assert built == {fused, *configs, gathering_variant("float8_e4m3fn", 128, 64, "packed", "sm_90a")}


def test_the_command_in_a_miss_of_the_fused_kernels_fills_it(built):
    config = fused_variant(score_variants("bfloat16", 128, 32, "paged", "sm_90a")[0], 600)
    assert cli.main(["warm", "--arch", config.arch, *config.warm_flags.split()]) == 0
    assert config in built


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "there is nothing to warm"),
        ("--heads 64", "but got no dim or key_dtype"),
        ("--k 5 --page-size 64", "but got no heads or dim or key_dtype"),
        (f"{MODEL} --heads 65", "heads must be an int from 1 to 64, got 65"),
        (f"{MODEL} --dim 96", "dim must be one of (64, 128, 256), got 96"),
        (f"{MODEL} --page-size 48", "page_size must be a power of two up to 256, got 48"),
    ],
)
def test_refusals(flags, message, built, capsys):
    assert cli.main(f"warm --arch sm_90a {flags}".split()) == 2
    assert message in capsys.readouterr().err and not built


def test_a_key_dtype_that_has_no_kernel():
    with pytest.raises(ValueError, match="key_dtype must be one of float8_e4m3fn, bfloat16, float16"):
        warm(arch="sm_90a", heads=4, dim=128, key_dtype=torch.float32)


@pytest.fixture
def loading(tmp_path, monkeypatch):
    """Three configs, of which the cache holds the first, and a record of what is compiled together and loaded."""
    monkeypatch.setenv("DSA_INDEXER_CACHE_DIR", str(tmp_path))
    configs = top_k_variants("float32", 512, "sm_90a")[:3]
    store.write(key.entry_name(configs[0]), b"binary")
    events = []
    monkeypatch.setattr(ahead, "warm_configs", lambda missing, progress: events.append(missing))
    monkeypatch.setattr(cache, "load", events.append)
    return configs, events


def test_a_server_compiles_what_is_missing_together_and_then_loads_all(loading):
    configs, events = loading
    ahead.load_configs(configs)
    assert events == [list(configs[1:]), *configs]


def test_a_server_that_may_not_compile_starts_no_children(loading, monkeypatch):
    monkeypatch.setenv("DSA_INDEXER_NO_COMPILE", "1")
    configs, events = loading
    ahead.load_configs(configs)
    assert events == list(configs)


def test_a_server_whose_cache_cannot_be_written_still_loads(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("DSA_INDEXER_CACHE_DIR", str(tmp_path / "file" / "cache"))
    configs = top_k_variants("float32", 512, "sm_90a")
    loaded = []
    monkeypatch.setattr(cache, "load", loaded.append)
    ahead.load_configs(configs)
    assert loaded == list(configs)
