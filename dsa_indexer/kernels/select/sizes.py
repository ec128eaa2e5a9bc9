"""The selector's sizes, which a planner needs too. No DSL in here. Code that relies on a value asserts it."""

BINS = 1024  # of the histogram
BIN_BYTES = 4
ITEMS_PER_BATCH = 8  # a thread takes its items so many at a time
MAX_ITEMS_PER_THREAD = 32  # it keeps a bit for each, in one register
MAX_FINALISTS = 64
CANDIDATE_BYTES = 8  # a score and its column
SORT_BYTES_PER_THREAD = 64  # of the scratch that sort.py needs


def storage_bytes(threads: int) -> int:
    """Return the size of `context.selector_storage(threads)`."""
    histogram = BINS * BIN_BYTES + 16
    won_finals = 4 * threads
    finalists = (8 + 2) * MAX_FINALISTS  # their keys and their owners
    scalars = 32
    return histogram + won_finals + finalists + scalars


def batches_for(capacity: int, threads: int) -> int:
    """Return the most batches that a thread can have in a pool of `capacity` items, and refuse too large a pool."""
    require(capacity <= MAX_ITEMS_PER_THREAD * threads, f"a pool of {capacity}: each of {threads} threads has 32 bits")
    return -(-capacity // (ITEMS_PER_BATCH * threads))


def check_sizes(threads: int, finalist_capacity: int) -> None:
    require(threads in (128, 256, 512), f"{threads} threads: the bins are dealt out evenly, to 128, 256 or 512")
    require(
        1 <= finalist_capacity <= MAX_FINALISTS,
        f"a finalist_capacity of {finalist_capacity}: the storage holds from 1 to {MAX_FINALISTS} finalists",
    )


def require(condition: bool, problem: str) -> None:
    """Raise unless a precondition on a caller's sizes holds. Unlike `assert`, it works under `python -O`."""
    if not condition:
        raise ValueError(f"the kernel cannot work with {problem}")
