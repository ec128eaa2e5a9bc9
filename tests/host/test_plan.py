"""The planner's arithmetic, and the sizes on which the kernel's memory safety rests."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dsa_indexer import plan

H100 = plan.Target("sm_90a", 132)
SHIPPED = [
    config
    for dtype, k, arch in itertools.product(plan.ITEM_BYTES, (512, 1024, 2048, 4096), plan.ARCHS)
    for config in plan.variants(dtype, k, arch)
]
MAX_EDGES = 70


def sizes(limit):
    powers = st.integers(0, limit.bit_length()).flatmap(lambda bits: st.integers(2**bits // 2, 2**bits))
    return powers.map(lambda size: max(1, min(size, limit))) | st.just(limit)


@pytest.mark.parametrize("arch", plan.ARCHS)
@pytest.mark.parametrize("shrink", [False, True])
def test_every_buffer_holds_what_the_kernel_puts_in_it(arch, shrink):
    for shipped in (config for config in SHIPPED if config.arch == arch):
        c = plan.shrunken(shipped) if shrink else shipped
        winners, candidates = 4 * c.max_k, c.candidate_capacity + c.spill_capacity
        assert (c.shared_bytes + 1024) * c.blocks_per_sm <= plan.ARCHS[arch].shared_per_sm
        assert all(size % 16 == 0 for size in c.regions.values())
        # The parts of the arena that are live together do not overlap.
        assert c.resident_capacity * c.item_bytes + winners <= c.arena_bytes
        assert c.candidate_capacity * plan.CANDIDATE_BYTES + max(c.ring_bytes, winners) <= c.arena_bytes
        assert c.sample_capacity * c.item_bytes + c.ring_bytes <= c.arena_bytes
        assert 64 * c.threads + winners <= c.arena_bytes, "the bitmap of the sort"
        # A thread has one bit for each of its entries, and the swizzle stays within whole lines.
        assert max(c.resident_capacity, c.sample_capacity, candidates) <= 32 * c.threads
        assert c.resident_capacity % 64 == c.sample_capacity % 64 == c.candidate_capacity % c.threads == 0
        # A streamed row's body has k scores, and the re-read's last resort, a tile of ties beyond them, fits.
        assert c.resident_capacity - 7 - MAX_EDGES >= c.max_k
        assert candidates >= c.max_k + plan.TILE_BYTES // c.item_bytes + MAX_EDGES
        assert min(c.threads, c.candidate_capacity) >= MAX_EDGES


@settings(max_examples=500, derandomize=True, deadline=None)
@given(
    rows=sizes(plan.MAX_ROWS),
    cols=sizes(plan.MAX_COLS),
    k=st.integers(1, plan.MAX_K),
    dtype=st.sampled_from(list(plan.ITEM_BYTES)),
    target=st.builds(plan.Target, st.sampled_from(list(plan.ARCHS)), st.integers(1, 256)),
)
def test_any_shape_gets_a_known_variant_a_legal_grid_and_bounded_scratch(rows, cols, k, dtype, target):
    variants = plan.variants(dtype, k, target.arch)
    assert plan.choose(rows, cols, dtype, k, target) in variants and len(variants) <= 4
    for config in (*variants, *map(plan.shrunken, variants)):
        teams, team_size, scratch_bytes = plan.lay_out(config, rows, cols, target)
        assert config.max_k >= k and 1 <= teams <= min(rows, 65535)
        assert 2 <= team_size <= plan.ARCHS[target.arch].max_cluster if config.clustered else team_size == 1
        assert scratch_bytes <= 64 * 2**20
        if cols + 16 // config.item_bytes - 1 > config.resident_capacity:
            assert teams * team_size * config.spill_capacity * plan.CANDIDATE_BYTES <= scratch_bytes


@pytest.mark.parametrize(
    ("rows", "cols", "k", "variant", "team_size"),
    [
        (1, 8192, 2048, "block512", 1),
        (1, 2**20, 2048, "cluster512", 16),
        (16, 131072, 2048, "cluster512", 6),
        (64, 131072, 2048, "cluster512", 2),
        (67, 131072, 2048, "block512", 1),
        (132, 2**18, 2048, "block512", 1),
        (160, 2**18, 2048, "cluster512", 2),
        (160, 2**17, 2048, "block512", 1),
        (1, 1024, 512, "block256", 1),
        (8192, 8192, 2048, "block256", 1),
        (8192, 1024, 512, "block128", 1),
        (8192, 2**20, 512, "block512", 1),
    ],
)
def test_each_regime_gets_its_variant(rows, cols, k, variant, team_size):
    config = plan.choose(rows, cols, "float32", k, H100)
    assert config.label.endswith(variant)
    assert plan.lay_out(config, rows, cols, H100).team_size == team_size


def test_k_is_bucketed_upwards():
    assert [plan.bucket(k) for k in (1, 512, 513, 705, 2048, 2049, 4096)] == [512, 512, 1024, 1024, 2048, 4096, 4096]
