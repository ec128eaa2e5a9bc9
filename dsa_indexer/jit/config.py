"""What the JIT needs to know of a kernel variant. It knows no operator."""

from typing import ClassVar, Protocol

SYMBOL = "launch"  # the function that every binary exports


class Config(Protocol):
    """A frozen dataclass. Its repr is part of the cache key, so it must show all that the binary depends on."""

    # The module with `launch(config, stream, tensor, *scalars)`, which is compiled, and with `first_tensor(config)`.
    entry: ClassVar[str]
    # Globs, within the package, of the files whose code ends up in the binary. They may hold `*` and `**/`.
    sources: ClassVar[tuple[str, ...]]

    @property
    def arch(self) -> str:
        """The compiler's target."""

    @property
    def label(self) -> str:
        """The readable start of the binary's file name."""

    @property
    def warm_flags(self) -> str:
        """The flags, besides `--arch`, with which `dsa-indexer warm` builds the binary."""
