"""The planner's arithmetic, and the preconditions on which the kernel's memory safety rests."""

import itertools
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dsa_indexer.kernels.archs import arch_name
from dsa_indexer.kernels.top_k.config import ITEM_BYTES, MAX_COLS
from dsa_indexer.ops.top_k.launch import (
    ARCHS,
    CANDIDATE_BYTES,
    MAX_K,
    MAX_ROWS,
    Target,
    bucket,
    choose_top_k,
    shrunken_top_k,
    top_k_grid,
    top_k_variants,
)

H100 = Target("sm_90a", 132)


def sizes(limit):
    powers = st.integers(0, limit.bit_length()).flatmap(lambda bits: st.integers(2**bits // 2, 2**bits))
    return powers.map(lambda size: max(1, min(size, limit))) | st.just(limit)


@pytest.mark.parametrize("arch", ARCHS)
def test_every_shipped_and_shrunken_config_meets_the_preconditions_and_uses_its_sm(arch):
    """`Config` checks them as it is made."""
    for dtype, k in itertools.product(ITEM_BYTES, (512, 1024, 2048, 4096)):
        for config in top_k_variants(dtype, k, arch):
            assert shrunken_top_k(config).shared_bytes == config.shared_bytes
            spare = ARCHS[arch].shared_per_sm // config.blocks_per_sm - 1024 - config.shared_bytes
            assert 0 <= spare < 128


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"finalist_capacity": 256}, "holds from 1 to 64 finalists"),
        ({"finalist_capacity": 0}, "holds from 1 to 64 finalists"),
        ({"threads": 384}, "bins are dealt out evenly"),
        ({"threads": 1024}, "bins are dealt out evenly"),
        ({"stages": 0}, "needs a tile"),
        ({"stages": 3}, "the sample and the pipeline"),
        ({"arena_bytes": 109_888}, "start on a line"),
        ({"arena_bytes": 65_536}, "a whole row and the winners"),
        ({"candidate_capacity": 8192}, "the candidates and the pipeline"),
        ({"candidate_capacity": 5000}, "each thread must own as many"),
        ({"spill_capacity": 16_384}, "has 32 bits"),
        ({"spill_capacity": 4095}, "two at a time"),
        ({"resident_capacity": 16_448}, "has 32 bits"),
        ({"resident_capacity": 8200}, "whole lines"),
        ({"resident_capacity": 2048}, "must hold max_k scores"),
        ({"sample_capacity": 64}, "could be empty"),
        ({"sample_sparsity": 0}, "a divisor"),
        ({"candidate_capacity": 512, "spill_capacity": 2048}, "needs 2630 to go on"),
        ({"max_k": 2046}, "vectors of four"),
        ({"blocks_per_sm": 3}, "an SM has"),
        ({"clustered": True, "like": "sm_80"}, "clusters on sm_80"),
    ],
    ids=str,
)
def test_a_config_that_the_kernel_cannot_run_is_refused(change, reason):
    config = top_k_variants("float32", 2048, "sm_90a")[1]
    with pytest.raises(ValueError, match=reason):
        replace(config, **change)


@settings(max_examples=500, derandomize=True, deadline=None)
@given(
    rows=sizes(MAX_ROWS),
    cols=sizes(MAX_COLS),
    k=st.integers(1, MAX_K),
    dtype=st.sampled_from(list(ITEM_BYTES)),
    target=st.builds(Target, st.sampled_from(list(ARCHS)), st.integers(1, 256), st.integers(1, 16)),
)
def test_any_shape_gets_a_known_variant_a_legal_grid_and_bounded_scratch(rows, cols, k, dtype, target):
    variants = top_k_variants(dtype, k, target.arch)
    assert choose_top_k(rows, cols, dtype, k, target) in variants and len(variants) <= 4
    for config in (*variants, *map(shrunken_top_k, variants)):
        if config.clustered and target.max_cluster == 1:
            continue
        clusters, cluster_size, scratch_bytes = top_k_grid(config, rows, cols, target)
        assert config.max_k >= k and 1 <= clusters <= min(rows, 65535)
        most = min(target.max_cluster, config.limits.max_cluster)
        assert 2 <= cluster_size <= most if config.clustered else cluster_size == 1
        assert scratch_bytes <= 64 * 2**20
        skew = 16 // config.item_bytes - 1 if config.clustered else 0  # the others wrap such a row around
        if cols + skew > config.resident_capacity:
            assert clusters * cluster_size * config.spill_capacity * CANDIDATE_BYTES <= scratch_bytes


@pytest.mark.parametrize(
    ("rows", "cols", "k", "variant", "cluster_size"),
    [
        (1, 8192, 2048, "block512", 1),
        (1, 2**20, 2048, "cluster512", 16),
        (16, 131072, 2048, "cluster512", 6),
        (64, 131072, 2048, "cluster512", 2),
        (67, 131072, 2048, "block512", 1),
        (132, 2**18, 2048, "block512", 1),
        (128, 2**19, 2048, "cluster512", 8),
        (256, 2**19, 2048, "cluster512", 4),
        (160, 2**18, 2048, "cluster512", 2),
        (160, 2**17, 2048, "block512", 1),
        (1, 1024, 512, "block256", 1),
        (8192, 8192, 2048, "block256", 1),
        (8192, 1024, 512, "block128", 1),
        (8192, 2**20, 512, "block512", 1),
    ],
)
def test_each_regime_gets_its_variant(rows, cols, k, variant, cluster_size):
    config = choose_top_k(rows, cols, "float32", k, H100)
    assert config.label.endswith(variant)
    assert top_k_grid(config, rows, cols, H100).cluster_size == cluster_size


@pytest.mark.parametrize(
    ("target", "variant", "cluster_size"),
    [
        (H100, "cluster512", 16),
        (Target("sm_90a", 78, max_cluster=10), "cluster512", 10),
        (Target("sm_90a", 32, max_cluster=8), "cluster512", 8),
        (Target("sm_90a", 132, max_cluster=1), "block512", 1),
        (Target("sm_80", 108), "block512", 1),
    ],
)
def test_a_cluster_is_no_larger_than_what_fits(target, variant, cluster_size):
    config = choose_top_k(3, 80_000, "float32", 2048, target)
    assert config.label.endswith(variant)
    assert top_k_grid(config, 3, 80_000, target).cluster_size == cluster_size


@pytest.mark.parametrize(
    ("rows", "clusters", "size"), [(66, 66, 2), (67, 26, 8), (133, 26, 8), (211, 27, 8), (212, 53, 4), (264, 66, 4)]
)
def test_clusters_that_fit_at_once_deal_out_the_rows_that_fill_the_gpu(rows, clusters, size):
    assert top_k_grid(choose_top_k(rows, 2**20, "float32", 2048, H100), rows, 2**20, H100)[:2] == (clusters, size)


def test_a_cluster_that_is_asked_for_and_does_not_fit_is_refused():
    with pytest.raises(ValueError, match="needs clusters"):
        top_k_grid(top_k_variants("float32", 2048, "sm_90a")[-1], 3, 80_000, H100._replace(max_cluster=1))


def test_a_newer_gpu_can_take_the_configs_of_an_older_one():
    imitations = top_k_variants("bfloat16", 512, "sm_90a", like="sm_86")
    assert [replace(c, arch="sm_86", like=None) for c in imitations] == list(top_k_variants("bfloat16", 512, "sm_86"))
    assert all(c.arch == "sm_90a" and not c.limits.has_sm90_instructions and not c.clustered for c in imitations)
    for arch, like in ("sm_80", "sm_90a"), ("sm_120a", "sm_80"):
        with pytest.raises(ValueError, match=f"{arch} cannot run the code of {like}"):
            top_k_variants("bfloat16", 512, arch, like)


def test_only_sm90_and_later_take_the_suffix():
    assert [arch_name(each) for each in ("sm_80", "sm_89a", "sm_90", "sm_121a")] == [
        "sm_80",
        "sm_89",
        "sm_90a",
        "sm_121a",
    ]
    with pytest.raises(ValueError, match="arch must be one of"):
        arch_name("sm_75")


def test_k_is_bucketed_upwards():
    assert [bucket(k) for k in (1, 512, 513, 705, 2048, 2049, 4096)] == [512, 512, 1024, 1024, 2048, 4096, 4096]
