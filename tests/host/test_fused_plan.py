"""The fused kernels without a GPU: their sizes, and the odds of their threshold."""

import itertools
import math
from dataclasses import replace

import pytest

from dsa_indexer.kernels.index.config import MAXIMA
from dsa_indexer.kernels.score.config import DIMS, FP8
from dsa_indexer.ops.index.variants import fused_variant, sample_rank, shrunken_fused
from dsa_indexer.ops.score.launch import score_variants


def config_of(k, layout="packed"):
    return fused_variant(score_variants(FP8, 128, 64, layout, "sm_90a")[-1], k)


def test_every_model_with_keys_of_up_to_256_bytes_has_a_variant_on_sm90_alone():
    for model in itertools.product(
        (FP8, "bfloat16"), DIMS, (1, 2, 4, 8, 16, 32, 64), ("packed", "paged", "small_pages")
    ):
        for scorer, k in itertools.product(score_variants(*model, "sm_90a"), (1, 4096)):
            config = fused_variant(scorer, k)
            assert config or scorer.key_bytes > 256, model
            assert not config or (config.rescorer.stages(1) >= 2 and shrunken_fused(config)), model
        assert fused_variant(score_variants(*model, "sm_100a")[0], 1) is None


@pytest.mark.parametrize("k", [1, 23, 512, 1000, 2048, 4096])
def test_a_threshold_is_almost_never_too_high_or_too_low(k):
    """In a row of a million different scores, each of which is sampled by chance."""
    config = config_of(k)
    rank, chance = sample_rank(k, config.sparsity, config.risk), 1 / config.sparsity

    def sampled(scores, counts):
        return sum(math.comb(scores, n) * chance**n * (1 - chance) ** (scores - n) for n in counts)

    assert sampled(k, range(rank, min(k, 150 + rank // 10) + 1)) < config.risk
    with_shared_piles = 1.15 * -MAXIMA * math.log(1 - rank / MAXIMA)
    assert (config.capacity - config.scorer.tile_keys) * chance > with_shared_piles + 5 * math.sqrt(rank)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"stack_depth": 1}, "a tile's scores must fit"),
        ({"stack_depth": 99}, "an SM has"),
        ({"capacity": 2048, "shared_capacity": 512}, "no tile fits past k"),
        ({"sparsity": 2}, "the maxima must hold the rank"),
    ],
)
def test_sizes_that_the_kernels_cannot_work_with_are_refused(change, reason):
    with pytest.raises(ValueError, match=reason):
        replace(config_of(2048), **change)
