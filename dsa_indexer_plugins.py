"""The entry points that vLLM and SGLang call in each of their processes, wherever the package is installed.

They lie outside the package, since importing that imports torch and registers its custom ops.
"""

import importlib
import os


def vllm() -> None:
    _install_if_wanted("vllm")


def sglang() -> None:
    _install_if_wanted("sglang")


def _install_if_wanted(server: str) -> None:
    if os.environ.get("DSA_INDEXER_PLUGIN", "") not in ("", "0"):
        importlib.import_module(f"dsa_indexer.integrations.servers.{server}").PLUGIN.install()
