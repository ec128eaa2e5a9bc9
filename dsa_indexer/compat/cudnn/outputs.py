"""The kind of result that cuDNN's wrappers return."""

from collections.abc import Iterator
from typing import Any


class Outputs(dict[str, Any]):
    """A dict that also unpacks, and takes positions, as the tuple of its values would."""

    def __iter__(self) -> Iterator[Any]:
        return iter(self.values())

    def __getitem__(self, key: str | int) -> Any:
        return tuple(self.values())[key] if isinstance(key, int) else super().__getitem__(key)
