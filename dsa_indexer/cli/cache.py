"""List or clear the compiled binaries in DSA_INDEXER_CACHE_DIR or the user's cache."""

import argparse

from dsa_indexer.gate.top_k.runner import families
from dsa_indexer.jit import key, store
from dsa_indexer.ops.top_k import plan


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("list", "clear"), default="list", help="(%(default)s)")


def run(args: argparse.Namespace) -> int:
    names = store.names()
    if args.action == "clear":
        store.clear()
        print(f"removed {len(names)} binaries from {store.folder()}")
        return 0
    known = {
        key.entry_name(config): "for the gate" if config == plan.shrunken(config) else "current"
        for arch in plan.ARCHS
        for family in families()
        for config in family.configs(arch)
    }
    for name in names:
        binary = store.read(name)
        state = known.get(name, "from another version or toolchain") if binary else "damaged"
        print(f"{name:52}{len(binary or b'') // 1024:6} KiB  {state}")
    print(f"{len(names)} binaries in {store.folder()}; this is {key.toolchain()}")
    return 0
