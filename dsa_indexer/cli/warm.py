"""Compile every binary that a deployment can need, so that no call ever has to.

With --arch it needs no GPU, as in a container build. The binaries go to DSA_INDEXER_CACHE_DIR or the user's cache.
"""

import argparse

from dsa_indexer.harness.errors import refusing
from dsa_indexer.jit import key, store
from dsa_indexer.ops.top_k import plan
from dsa_indexer.warming import warm


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--k", type=int, nargs="+", action="extend", required=True, help="the values of k that will be used")
    add("--dtype", nargs="+", action="extend", choices=plan.ITEM_BYTES, help="the scores' dtypes (float32)")
    add("--arch", nargs="+", action="extend", help=f"any of {', '.join(plan.ARCHS)} (the current GPU's)")
    add("--jobs", type=int, metavar="N", help="compiles at once (one per core, up to 16)")


def run(args: argparse.Namespace) -> int:
    with refusing():  # the compiles run in child processes, so a ValueError here is about a flag
        entries = warm(args.k, args.dtype or "float32", args.arch, jobs=args.jobs)
    print(f"{len(entries)} binaries are ready in {store.folder()}, for {key.toolchain()}")
    return 0
