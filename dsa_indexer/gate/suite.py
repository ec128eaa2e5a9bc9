"""What the gate needs to know of an operator's cases. Each operator has a folder here that fills in a `Suite`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol


class Family(Protocol):
    """Binaries that can all run the same calls. One process takes a family, and `str` names it in the report."""

    @property
    def dtype(self) -> str: ...

    def serves(self, k: int) -> bool:
        """For `--k`. Always true of an operator that has no k."""

    def configs(self, arch: str, like: str | None = None) -> Sequence[Any]:
        """The JIT's configs, built for `arch`, with the code path of `like` if that is given."""


class Case(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def aliases(self) -> Sequence[str]:
        """Other names that select it."""


class Suite(NamedTuple):
    kernel_name: str  # part of every kernel's name: a sanitizer would spend most of its time on torch's
    families: Sequence[Family]
    sample: Sequence[Family]  # those of `--quick` and of the sanitizers
    cases: Callable[[Any], Sequence[Case]]  # (family) -> those that it takes
    run_case: Callable[[Any, Any, str], list[str]]  # (case, configs, device) -> the faults
    launch_case: Callable[[Any, Any, str, bool], None]  # (case, configs, device, sparingly), for a sanitizer to watch
    other_families: Sequence[Family] = ()  # that a user's calls may compile, for `dsa-indexer cache` to name
