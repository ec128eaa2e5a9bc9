"""The built-in example for `--kernel`, which takes scores."""

import torch

from dsa_indexer.capture.recording import Recording
from dsa_indexer.replay.settings import Hints
from dsa_indexer.replay.top_k.arguments import to_recording


def example() -> Recording:
    """Four requests of a decode step, in a buffer that is wider than they are long."""
    scores = torch.randn(4, 32768, generator=torch.Generator().manual_seed(0))
    return to_recording({"scores": scores, "seq_lens": [32768, 20000, 9000, 5000], "k": 2048}, Hints())
