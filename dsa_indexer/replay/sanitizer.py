"""Runs a Python command line under compute-sanitizer, since a wrong store often leaves the output right."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dsa_indexer.replay import child

TOOLS = ("memcheck", "racecheck", "synccheck", "initcheck")

# Libraries probe the driver with calls that are meant to fail, which would count as errors.
_OPTIONS = ("--report-api-errors", "no", "--show-backtrace", "device", "--print-limit", "10")
_SUMMARY = re.compile(r"(?:ERROR|RACECHECK) SUMMARY: (\d+) ")
_PREFIX = re.compile(r"^=+ ?", re.MULTILINE)


@dataclass(frozen=True)
class Report:
    tool: str
    problem: str | None  # one line, or None if the command succeeded and the tool found nothing
    log: str


def executable() -> str:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    if found := shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit):
        return found
    raise FileNotFoundError(f"compute-sanitizer is neither on PATH nor in {toolkit}: install the CUDA toolkit")


def run(tool: str, python_arguments: Sequence[str], timeout: float | None = None, kernels: str = "") -> Report:
    """Run `python *python_arguments` under `tool`, which watches the kernels whose name contains `kernels`.

    What the command prints goes to stderr.

    Under memcheck every tensor is an allocation of its own, or an overrun would land unseen in torch's cache.
    CUDA graphs cannot allocate in that mode.
    """
    exact = tool == "memcheck"
    with tempfile.NamedTemporaryFile() as log:
        command = [executable(), "--tool", tool, "--log-file", log.name, *_OPTIONS]
        command += ["--padding", "1024"] if exact else []
        command += ["--kernel-name", f"kns={kernels}"] if kernels else []
        variables = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if exact else {}
        command += [sys.executable, *python_arguments]
        with child.spawn(command, variables, stdin=subprocess.DEVNULL, stdout=2) as process:
            try:
                code = process.wait(timeout)
            except subprocess.TimeoutExpired:
                code = None
        text = _PREFIX.sub("", Path(log.name).read_text(errors="replace"))
    return Report(tool, _problem(text, code), text)


def _problem(log: str, code: int | None) -> str | None:
    counts = [int(count) for count in _SUMMARY.findall(log)]
    if any(counts):
        return f"{max(counts)} error(s), the first: {_first_message(log)}"
    if code is None:
        return "timed out"
    if not counts:  # silence is not a clean run
        return f"did not finish: {_first_message(log) or child.describe_exit(code)}"
    return f"the command {child.describe_exit(code)}" if code else None


def _first_message(log: str) -> str:
    """Messages are paragraphs. The first lines of one say what happened and where."""
    paragraph = log.replace("COMPUTE-SANITIZER", "").strip().partition("\n\n")[0]
    return " ".join(" ".join(paragraph.splitlines()[:5]).split())
