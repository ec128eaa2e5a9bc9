"""The benchmarks of the training stacks. tests/stacks runs Megatron's part."""

import pytest
import torch
import training_shapes
import training_timing


@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU it runs at full size")
def test_the_timing_runs_at_toy_sizes(capsys):
    training_timing.main(["--stacks", "transformers"])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("| transformers")]
    assert len(rows) == 7 and all(float(row[2]) > 0 for row in rows)


def test_by_its_shapes_a_32k_prefill_fits_in_16_gib_only_when_patched():
    stock, patched = (training_shapes.usage("prefill", 1, 32768, is_patched).peak_bytes for is_patched in (False, True))
    assert 2**30 < patched < 16 * 2**30 and stock > 32768**2 * 64 * 4


@pytest.mark.parametrize("batch", [1, 16])
def test_a_patched_decode_step_takes_fewer_operations(batch):
    """Fake tensors have no contents, so this also shows that the patch reads none on the host."""
    stock, patched = (training_shapes.usage("decode", batch, 64, is_patched).operations for is_patched in (False, True))
    assert 0 < patched < stock
