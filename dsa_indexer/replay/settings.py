"""How to replay, and what to assume of files that do not say."""

from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from dsa_indexer.harness import sanitizer
from dsa_indexer.harness.errors import BadInput


@dataclass(frozen=True)
class Settings:
    """How each input is run."""

    device: str = field(default_factory=lambda: "cuda" if torch.cuda.is_available() else "cpu")
    repeat: int = 3
    kernel: str | None = None  # MODULE:FUNCTION with cuDNN's signature, or None for `top_k`
    sanitizers: tuple[str, ...] = ()
    timeout: float = 120.0  # seconds per run

    def __post_init__(self) -> None:
        if self.repeat < 1 or not 0 < self.timeout <= 1e6:
            raise BadInput(f"--repeat and --timeout must be positive, got {self.repeat} and {self.timeout}")
        if self.kernel is not None and not (self.kernel.count(":") == 1 and all(self.kernel.split(":"))):
            raise BadInput(f"--kernel must be MODULE:FUNCTION, got {self.kernel!r}")
        if self.device == "cuda" and not torch.cuda.is_available():
            raise BadInput("--device cuda needs a GPU, and torch finds none")
        if self.sanitizers:
            if self.device != "cuda":
                raise BadInput("--sanitize needs a GPU, and this replay runs on the CPU")
            sanitizer.executable()


@dataclass(frozen=True)
class Hints:
    """What the flags say of the inputs."""

    supplied: dict[str, Any] = field(default_factory=dict)  # `top_k`'s arguments, for files that lack them
    keys: dict[str, str] = field(default_factory=dict)  # `top_k`'s names for a file's own
    lengths_are: Literal["ends", "counts"] | None = None
    dtype: torch.dtype | None = None
    return_values: bool = False
    max_gb: float = 16.0
    ignore: tuple[str, ...] = ()  # patterns of a file's entries that are no arguments

    def require_fit(self, what: str, nbytes: int) -> None:
        """Refuse `what` if it would take more memory than `max_gb` allows."""
        if not nbytes <= self.max_gb * 1e9:
            raise BadInput(f"{what} takes {nbytes / 1e9:.3g} GB, over the limit of {self.max_gb:g}: see --max-gb")
