"""Everything that the binaries for candidate blocks depend on. No DSL in here."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

from dsa_indexer.kernels.score.config import ScoreConfig

BLOCK_SIZES = (8, 16, 32, 64, 128)
RUN_SHIFT = 3
RUN = 2**RUN_SHIFT  # keys of which the scorer keeps a maximum: see maxima.py
MAX_BLOCKS = 4096  # in a row's list


@dataclass(frozen=True)
class BlocksConfig:
    """A binary that serves every model, every k and every size of a block."""

    entry: ClassVar[str]
    sources: ClassVar[tuple[str, ...]] = (
        "kernels/*.py",
        "kernels/primitives/*.py",
        "kernels/select/*.py",
        "kernels/output/*.py",
        "kernels/score/config.py",
        "kernels/index/candidate_blocks/*.py",
    )

    arch: str

    def __str__(self) -> str:
        return self.label

    @property
    def label(self) -> str:
        return f"blocks-{self.entry.rpartition('.')[2]}-{self.arch}"

    @property
    def warm_flags(self) -> str:
        return "--k 1 --heads 1 --dim 64 --key-dtype float8_e4m3fn"


class ListingConfig(BlocksConfig):
    entry = "dsa_indexer.kernels.index.candidate_blocks.listing"


class PlacingConfig(BlocksConfig):
    entry = "dsa_indexer.kernels.index.candidate_blocks.placing"


@dataclass(frozen=True)
class MaximaConfig:
    """A scorer that finds the blocks' maxima."""

    entry: ClassVar[str] = "dsa_indexer.kernels.index.candidate_blocks.maxima"
    sources: ClassVar[tuple[str, ...]] = (*ScoreConfig.sources, "kernels/index/candidate_blocks/*.py")

    scorer: ScoreConfig

    def __str__(self) -> str:
        return self.label

    @property
    def arch(self) -> str:
        return self.scorer.arch

    @property
    def label(self) -> str:
        return f"maxima{self.scorer.label.removeprefix('score')}"

    @property
    def warm_flags(self) -> str:
        return f"--k 1 {self.scorer.warm_flags}"


def blocks_configs(arch: str, scorers: Iterable[ScoreConfig] = ()) -> list[BlocksConfig | MaximaConfig]:
    """List the binaries for blocks that a model needs beside its scorers and those of `top_k`."""
    return [ListingConfig(arch), PlacingConfig(arch), *(MaximaConfig(each) for each in scorers if not each.gathers)]
