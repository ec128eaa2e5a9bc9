"""What a planner settles on for a shape."""

import functools
from dataclasses import dataclass
from typing import Generic, TypeVar

from dsa_indexer.jit import cache
from dsa_indexer.jit.config import Config

AnyConfig = TypeVar("AnyConfig", bound=Config)
AnyGrid = TypeVar("AnyGrid")


@dataclass
class Planned(Generic[AnyConfig, AnyGrid]):
    config: AnyConfig
    grid: AnyGrid

    @functools.cached_property
    def kernel(self) -> cache.Kernel:
        """Loaded, or compiled, only once it is wanted."""
        return cache.load(self.config)
