"""Everything that a binary depends on, and the preconditions on which its memory safety rests. No DSL in here."""

from dataclasses import dataclass
from typing import ClassVar

from dsa_indexer.kernels.archs import ARCHS, DRIVER_SHARED_BYTES, Limits
from dsa_indexer.kernels.select import sizes
from dsa_indexer.kernels.select.sizes import CANDIDATE_BYTES, ITEMS_PER_BATCH, MAX_FINALISTS, require

MAX_COLS = 2**30
ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
TILE_BYTES = 2048  # what a warp of the filter takes at a time
MAX_CLUSTER_SIZE = 16
MAX_SKEW = 7  # scores by which a window can start past a 16-byte boundary, an offset that it keeps in shared memory
MAX_EDGES = 63 + MAX_SKEW  # scores of a window before its first whole line and after its last whole vector
LINE_ITEMS = 64  # a whole number of 128-byte lines in any dtype
PATHS = ("first_guess", "further_guess", "overflow", "spill", "shared", "stale_window")  # see `TopKConfig.counts_paths`


@dataclass(frozen=True)
class TopKConfig:
    """A variant of the kernel. Any that can be built is exact on any shape; they differ in speed alone."""

    entry: ClassVar[str] = "dsa_indexer.kernels.top_k.entry"
    sources: ClassVar[tuple[str, ...]] = (
        "kernels/*.py",
        "kernels/primitives/*.py",
        "kernels/select/*.py",
        "kernels/output/*.py",
        "kernels/top_k/*.py",
    )

    dtype: str
    max_k: int
    arch: str
    threads: int
    blocks_per_sm: int
    clustered: bool
    stages: int  # tiles that a warp has in flight
    arena_bytes: int  # shared memory for a whole row, or else for candidates and tiles: see block.py
    resident_capacity: int  # the longest window that is held whole
    candidate_capacity: int  # candidates in shared memory
    spill_capacity: int  # further candidates in the block's spill buffer
    sample_capacity: int
    sample_sparsity: int  # a long row's sample takes one score in so many, where its capacity allows
    finalist_capacity: int = MAX_FINALISTS  # so few undecided scores are ranked by comparing all pairs
    safety_margin: float = 4.0  # standard deviations by which a guessed threshold errs on the low side
    guesses_twice: bool = True  # if not, a guess that was too high is followed by a threshold that all scores pass
    like: str | None = None  # another arch, whose limits and instructions it keeps to, so that `arch` can test them
    counts_paths: bool = False  # for tests: the scratch starts with an int32 count of the rows that took each of PATHS
    sharing_cost: int = (
        110_000  # scores that a block could stream in the time that a cluster needs beside the streaming
    )
    misreads: bool = False  # for tests: an early look at a window sees half of its length and start

    def __post_init__(self) -> None:
        sizes.check_sizes(self.threads, self.finalist_capacity)
        self._check_arena()
        self._check_capacities()
        require(self.max_k % 4 == 0, f"a max_k of {self.max_k}: the winners are read in vectors of four")
        require(self.sample_sparsity >= 1, f"a sample_sparsity of {self.sample_sparsity}: it is a divisor")
        require(self.stages >= 1, f"{self.stages} stages: a warp needs a tile to read")
        require(not self.clustered or self.limits.max_cluster > 1, f"clusters on {self.like or self.arch}")
        require(
            (self.shared_bytes + DRIVER_SHARED_BYTES) * self.blocks_per_sm <= self.limits.shared_per_sm,
            f"{self.blocks_per_sm} blocks of {self.shared_bytes} bytes: an SM has {self.limits.shared_per_sm}",
        )

    def __str__(self) -> str:
        return self.label  # profilers show it in the kernel's name

    @property
    def label(self) -> str:
        arch = f"{self.arch}-like-{self.like}" if self.like else self.arch
        unit = "cluster" if self.clustered else "block"
        return f"{self.dtype}-k{self.max_k}-{arch}-{unit}{self.threads}"

    @property
    def warm_flags(self) -> str:
        return f"--dtype {self.dtype} --k {self.max_k}"

    @property
    def limits(self) -> Limits:
        return ARCHS[self.like or self.arch]

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.dtype]

    @property
    def widths(self) -> tuple[int, ...]:
        """List the widths for which the binary has a kernel. It launches the first that is wide enough.

        The first has one batch for each thread. The second has no code for long rows, and so needs no scratch.
        """
        one_batch = min(ITEMS_PER_BATCH * self.threads, self.resident_capacity) - MAX_SKEW
        return (MAX_COLS,) if self.clustered else (one_batch, self.resident_capacity, MAX_COLS)

    def looks_early(self, max_cols: int) -> bool:
        """Say whether the kernel of that width can read a window while the one before it runs: see prologue.py.

        The code would slow down smaller blocks, which mostly come in many waves.
        """
        pays = self.blocks_per_sm <= 4 and (self.threads == 512 or max_cols == self.widths[0])
        return self.limits.has_sm90_instructions and pays

    @property
    def pipeline_bytes(self) -> int:
        return pipeline_bytes(self.threads, self.stages)

    @property
    def winner_bytes(self) -> int:
        return 4 * self.max_k

    @property
    def counter_bytes(self) -> int:
        return -(-4 * len(PATHS) // 16) * 16 if self.counts_paths else 0

    @property
    def regions(self) -> dict[str, int]:
        """Return the bytes of each part of a block's shared memory."""
        return {"arena": self.arena_bytes, **fixed_regions(self.threads)}

    @property
    def shared_bytes(self) -> int:
        return sum(self.regions.values())

    def _check_arena(self) -> None:
        require(self.arena_bytes % 128 == 0, f"an arena of {self.arena_bytes} bytes: the pipeline must start on a line")
        candidate_bytes = self.candidate_capacity * CANDIDATE_BYTES
        live_together = {
            "a whole row and the winners": self.resident_capacity * self.item_bytes + self.winner_bytes,
            "the sample and the pipeline": self.sample_capacity * self.item_bytes + self.pipeline_bytes,
            "the candidates and the pipeline": candidate_bytes + self.pipeline_bytes,
            "the candidates and the winners": candidate_bytes + self.winner_bytes,
            "the candidates and the best of them": candidate_bytes
            + max(self.pipeline_bytes, self.max_k * CANDIDATE_BYTES),
            "the sort's bitmap and the winners": sizes.SORT_BYTES_PER_THREAD * self.threads + self.winner_bytes,
        }
        for parts, size in live_together.items():
            require(size <= self.arena_bytes, f"an arena of {self.arena_bytes} bytes: {parts} take {size}")

    def _check_capacities(self) -> None:
        resident = self.resident_capacity
        sample = self.sample_capacity
        shared = self.candidate_capacity
        candidates = shared + self.spill_capacity
        least = least_candidates(self.dtype, self.max_k)
        sizes.batches_for(max(resident, sample, candidates), self.threads)  # which refuses too large a pool
        require(
            resident % LINE_ITEMS == sample % LINE_ITEMS == 0,
            f"a resident_capacity of {resident} and a sample_capacity of {sample}: the swizzle permutes whole lines",
        )
        require(sample >= 256, f"a sample_capacity of {sample}: rounded down to chunks, a sample could be empty")
        require(
            resident - MAX_SKEW - MAX_EDGES >= self.max_k,
            f"a resident_capacity of {resident}: the body of any longer window must hold max_k scores",
        )
        require(
            shared % self.threads == 0 and shared >= MAX_EDGES,
            f"a candidate_capacity of {shared}: each thread must own as many, and the edges must fit",
        )
        require(self.spill_capacity % 2 == 0, "an odd spill_capacity: a peer's candidates are read two at a time")
        require(candidates >= least, f"{candidates} candidates: a list that has kept its best needs {least} to go on")


def least_candidates(dtype: str, max_k: int) -> int:
    """Return the least capacity with which a list can go on after an overflow.

    A whole tile must fit past the best k. And a list that has no room for one must hold k beside the edges.
    """
    return max_k + TILE_BYTES // ITEM_BYTES[dtype] + MAX_EDGES


def pipeline_bytes(threads: int, stages: int) -> int:
    return threads // 32 * stages * TILE_BYTES


def fixed_regions(threads: int) -> dict[str, int]:
    """Return the bytes of shared memory beside the arena. block.py checks their sum against its struct."""
    return {
        "probe": 16 * 32,
        "group": 384,
        "selector": sizes.storage_bytes(threads),
        "peer_counts": 4 * MAX_CLUSTER_SIZE,
        "scalars": 16,
    }
