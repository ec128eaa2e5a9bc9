"""Barriers in shared memory that threads arrive at without waiting, and that TMA can complete.

They are inline PTX, since `cute.arch` (DSL 4.8, 4.9) refuses its own before SM90, and SM80 has them.
"""

from cutlass import Boolean, Int32

from dsa_indexer.kernels.primitives import ptx
from dsa_indexer.kernels.primitives.memory import Array


def init(barrier: Array, arrivals: Int32 | int) -> None:
    """Set a barrier up so that each phase ends after so many `arrivals`."""
    ptx.do("mbarrier.init.shared.b64 [$0], $1;", barrier.address, arrivals)


def arrive(barrier: Array, when: Boolean = True) -> None:
    ptx.do("@$1 mbarrier.arrive.shared.b64 _, [$0];", barrier.address, Boolean(when))


def arrive_expecting(barrier: Array, tma_bytes: Int32 | int, when: Boolean) -> None:
    """Arrive, and keep the phase open until TMA has delivered so many bytes."""
    ptx.do("@$2 mbarrier.arrive.expect_tx.shared.b64 _, [$0], $1;", barrier.address, tma_bytes, when)


def wait(barrier: Array, parity: Int32, has_sm90_instructions: bool) -> None:
    """Wait until the latest phase of this parity has ended. On a new barrier, phase 1 counts as ended."""
    if has_sm90_instructions:
        poll = "mbarrier.try_wait.parity.shared.b64 done, [$0], $1;"
    else:  # this test returns at once, and a spinning warp would take issue slots from those that work
        poll = "mbarrier.test_wait.parity.shared.b64 done, [$0], $1; @!done nanosleep.u32 32;"
    ptx.do(f"{{ .reg .pred done; RETRY: {poll} @!done bra RETRY; }}", barrier.address, parity)
