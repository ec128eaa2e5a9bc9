"""Child processes that import what this one imports, and never outlive their use."""

import atexit
import contextlib
import functools
import json
import os
import select
import signal
import subprocess
import sys
from collections.abc import Iterator
from typing import Any, TextIO

from dsa_indexer.capture.recorder import FOLDER_VARIABLE


@contextlib.contextmanager
def spawn(command: list[str], variables: dict[str, str], **streams: Any) -> Iterator[subprocess.Popen[bytes]]:
    """Start `command` with extra environment variables. Leaving the block kills it and all that it started."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))} | variables
    environment.pop(FOLDER_VARIABLE, None)  # a replay must not add to the captures that it reads
    with subprocess.Popen(command, env=environment, process_group=0, bufsize=0, **streams) as process:
        kill = functools.partial(_kill_group, process.pid)
        atexit.register(kill)  # an interrupted program never leaves the blocks that its other threads are in
        try:
            yield process
        finally:
            atexit.unregister(kill)
            kill()


def _kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


def take_stdout() -> TextIO:
    """In a child: a stream for its replies. Whatever else is printed goes to stderr, and cannot pass for one."""
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    return replies


def read_reply(process: subprocess.Popen[bytes], timeout: float) -> Any:
    """A child's next line of JSON. Raises TimeoutError if it hangs, and ChildProcessError if it has died."""
    assert process.stdout is not None
    if not select.select([process.stdout], [], [], timeout)[0]:
        raise TimeoutError(f"no answer in {timeout:g} s")
    if not (line := process.stdout.readline()):
        raise ChildProcessError(f"the process {describe_exit(process.wait())}")
    return json.loads(line)


def describe_exit(code: int) -> str:
    return f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"
