"""Barriers across a cluster. Every thread of every block must call them."""

from dsa_indexer.kernels import ptx


def sync() -> None:
    """Wait for all blocks, and see all that they wrote."""
    ptx.do("barrier.cluster.arrive; barrier.cluster.wait;")


def sync_shared() -> None:
    """Wait for all blocks, and see what they wrote to their own shared memory. It spares `sync`'s global fence."""
    ptx.do("fence.release.sync_restrict::shared::cta.cluster;")
    arrive()
    wait()
    ptx.do("fence.acquire.sync_restrict::shared::cluster.cluster;")


def arrive() -> None:
    """The first half of a barrier that orders no memory."""
    ptx.do("barrier.cluster.arrive.relaxed;")


def wait() -> None:
    ptx.do("barrier.cluster.wait;")
