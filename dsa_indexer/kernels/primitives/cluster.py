"""Barriers across a cluster. Every thread of every block must call them."""

import cutlass.cute as cute

from dsa_indexer.kernels.primitives import ptx


def sync() -> None:
    """Wait for all blocks, and see all that they wrote."""
    cute.arch.cluster_arrive()
    cute.arch.cluster_wait()


def sync_shared() -> None:
    """Wait for all blocks, and see what they wrote to their own shared memory. It spares `sync`'s global fence."""
    ptx.do("fence.release.sync_restrict::shared::cta.cluster;")
    cute.arch.cluster_arrive_relaxed()
    cute.arch.cluster_wait()
    ptx.do("fence.acquire.sync_restrict::shared::cluster.cluster;")
