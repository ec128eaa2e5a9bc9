"""What the caller lends the selector: a group of threads, and shared memory."""

# mypy: disable-error-code="valid-type"

from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Int16, Int32, Int64

from dsa_indexer.kernels.primitives.group import Group
from dsa_indexer.kernels.primitives.memory import Array, checked_size, vector_aligned
from dsa_indexer.kernels.select import sizes
from dsa_indexer.kernels.select.sizes import BINS, MAX_FINALISTS


def selector_storage(threads: int) -> Any:
    """Build the `cute.struct` that a caller places in its own, once for each group. `Context` explains the fields."""

    @cute.struct
    class SelectorStorage:
        histogram: vector_aligned(Int32, BINS + 1)
        won_finals: vector_aligned(Int32, threads)
        finalists: vector_aligned(Int64, MAX_FINALISTS)
        finalist_owners: vector_aligned(Int16, MAX_FINALISTS)
        found_bin: vector_aligned(Int32, 4)
        cutoff: vector_aligned(Int32, 2)
        finalist_count: cute.struct.MemRange[Int32, 1]

    return checked_size(SelectorStorage, sizes.storage_bytes(threads))


@dataclass(frozen=True)
class Context:
    """A group of threads with the shared memory in which it selects.

    Before its first use, call `radix.clear_histogram` and sync. Each selection then leaves it ready for the next.
    """

    group: Group
    finalist_capacity: int  # so few undecided items are ranked by comparing all pairs
    has_sm90_instructions: bool
    histogram: Array  # and one more word, which takes the counts that are to be ignored
    won_finals: Array  # for each thread, the mask of its items that won as finalists
    finalists: Array  # the tie key and full key of each
    finalist_owners: Array  # the thread and item of each
    found_bin: Array  # a `radix.Bin`, from the thread that found it to the others
    cutoff: Array  # the tie key and full key of the last winner
    finalist_count: Array

    @staticmethod
    def of(
        group: Group, storage: Any, *, finalist_capacity: int = MAX_FINALISTS, has_sm90_instructions: bool = True
    ) -> "Context":
        sizes.check_sizes(group.threads, finalist_capacity)
        return Context(
            group,
            finalist_capacity,
            has_sm90_instructions,
            histogram=Array.of(storage.histogram),
            won_finals=Array.of(storage.won_finals),
            finalists=Array.of(storage.finalists),
            finalist_owners=Array.of(storage.finalist_owners),
            found_bin=Array.of(storage.found_bin),
            cutoff=Array.of(storage.cutoff),
            finalist_count=Array.of(storage.finalist_count),
        )
