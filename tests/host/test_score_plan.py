"""The scorer's plan and launch without a GPU: the configs, the grid, and the arguments that go by position."""

import itertools

import pytest

from dsa_indexer.kernels.archs import ARCHS, DRIVER_SHARED_BYTES
from dsa_indexer.kernels.score.config import DIMS, FP8, KEY_ITEM_BYTES, MAX_HEADS, PART_KEYS
from dsa_indexer.ops.score.launch import (
    layout_of,
    score_variants,
)
from dsa_indexer.ops.score.validation import PAGE_SIZES

LAYOUTS = ("packed", "paged", "small_pages")
MODELS = list(itertools.product(KEY_ITEM_BYTES, DIMS, range(1, MAX_HEADS + 1)))


@pytest.mark.parametrize("arch", ARCHS)
def test_every_model_fits_with_at_most_three_binaries(arch):
    for model, page_layout in itertools.product(MODELS, LAYOUTS[1:]):
        configs = [config for layout in ("packed", page_layout) for config in score_variants(*model, layout, arch)]
        assert len({config.label for config in configs}) == len(configs) <= 3
        for config in configs:
            assert config.shared_bytes + DRIVER_SHARED_BYTES <= ARCHS[arch].shared_per_sm
            assert config.heads // 2 < model[2] <= config.heads, "a padded head repeats one of the first half"
            assert (config.mma == "wgmma") == (arch == "sm_90a")


@pytest.mark.parametrize(
    ("like", "mma"), [("sm_80", "mma_sync_widened"), ("sm_89", "mma_sync"), ("sm_100a", "mma_sync_widened")]
)
def test_hopper_can_build_the_products_of_other_gpus(like, mma):
    (config,) = score_variants(FP8, 128, 64, "paged", "sm_90a", like)
    assert (config.arch, config.mma, config.limits) == ("sm_90a", mma, ARCHS[like])


def test_a_box_of_tma_never_crosses_a_page():
    for size in PAGE_SIZES:
        for config in score_variants(FP8, 128, 64, layout_of(size), "sm_90a"):
            assert config.uses_tma == (size >= PART_KEYS)
