"""The one way to run code in another process: for compiles, and for kernels that may crash or hang.

It imports nothing from the package, so every layer may use it. multiprocessing would run the caller's script again,
and cannot start a process under compute-sanitizer.
"""

import atexit
import contextlib
import ctypes
import inspect
import os
import pickle
import queue
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from multiprocessing.connection import Connection, Pipe
from multiprocessing.pool import ThreadPool
from typing import Any, Self, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_PR_SET_PDEATHSIG = 1


class ChildDied(ChildProcessError):
    """The process ended before it answered."""

    def __init__(self, code: int) -> None:
        super().__init__(f"the process {describe_exit(code)}")
        self.code = code


class Child:
    """A Python process that runs this very copy of the package, and calls functions for its parent.

        with Child() as child:
            total = child.call(sum, [1, 2], timeout=5)

    Functions, arguments and results are pickled. What the process prints goes to stderr. A function that raises, or a
    process that dies, is a ChildProcessError here, and a late answer a TimeoutError. Any of them may have left a dead
    CUDA context, so the next call gets a new process. None outlives the block, or the thread that started it.

    Args:
        wrapper: A command to put in front of Python's, such as a sanitizer.
        variables: Extra environment variables.
    """

    def __init__(self, wrapper: Sequence[str] = (), variables: Mapping[str, str] | None = None) -> None:
        self._wrapper, self._variables = wrapper, variables or {}
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._closed = False

    def __enter__(self) -> Self:
        atexit.register(self.__exit__)  # an interrupted program never leaves the blocks that its other threads are in
        return self

    def __exit__(self, *_: object) -> None:
        atexit.unregister(self.__exit__)
        self._closed = True
        self.stop()

    def call(self, function: Callable[..., Result], *arguments: Any, timeout: float | None = None) -> Result:
        self.send(function, *arguments)
        return self.receive(timeout)

    def send(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Start a call without waiting. `receive` gives its result or, of a generator, each item in turn."""
        if self._closed:
            raise ChildProcessError("the process was stopped")
        _, channel = self._running = self._running or self._start()
        with contextlib.suppress(ConnectionError):  # `receive` says how it died
            channel.send_bytes(pickle.dumps((function, arguments)))

    def receive(self, timeout: float | None = None) -> Any:
        assert self._running is not None
        process, channel = self._running
        try:
            if not channel.poll(timeout):
                raise TimeoutError(f"no answer in {timeout:g} s")
            try:
                error, result = pickle.loads(channel.recv_bytes())
            except (EOFError, ConnectionError):
                raise ChildDied(process.wait()) from None
            if error:
                raise ChildProcessError(error)
        except BaseException:
            self.stop()
            raise
        return result

    def finish(self, timeout: float | None = None) -> int | None:
        """Let the process do what was sent and exit, as a wrapper needs. The exit code, or None if it took too long."""
        self.send(sys.exit)
        assert self._running is not None
        try:
            return self._running[0].wait(timeout)
        except subprocess.TimeoutExpired:
            return None
        finally:
            self.stop()

    def stop(self) -> None:
        """Kill the process and all that it started. The next call gets a new one."""
        running, self._running = self._running, None
        if running is None:
            return
        process, channel = running
        channel.close()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def _start(self) -> tuple[subprocess.Popen[bytes], Connection]:
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), **self._variables}
        environment.pop("DSA_INDEXER_CAPTURE_DIR", None)  # a replay must not add to the captures that it reads
        # -P keeps this file's folder off the path, and -u what was printed before a crash from being lost.
        command = [*self._wrapper, sys.executable, "-P", "-u", "-X", "faulthandler", __file__]
        ours, theirs = Pipe()
        with theirs:  # a socket, so stdin carries the answers too, through any wrapper
            return subprocess.Popen(command, env=environment, stdin=theirs.fileno(), stdout=2, process_group=0), ours


def share(work: Callable[[Child, Item], Result], items: Iterable[Item], processes: int) -> Iterator[Result]:
    """`work(child, item)` for each item, in order. It runs on a thread, with the first of `processes` to be free."""
    idle: queue.SimpleQueue[Child] = queue.SimpleQueue()

    def with_a_child(item: Item) -> Result:
        child = idle.get()
        try:
            return work(child, item)
        finally:
            idle.put(child)

    with contextlib.ExitStack() as children, ThreadPool(processes) as threads:
        for _ in range(processes):
            idle.put(children.enter_context(Child()))
        yield from threads.imap(with_a_child, items)


def describe_exit(code: int) -> str:
    return f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"


def one_line(error: BaseException) -> str:
    """Only the first line: the rest of a CUDA or unpickling error is generic advice."""
    return str(error).strip().partition("\n")[0]


class _ThisPackage:
    """Finds the package that this file is in, whichever others are on the path."""

    @staticmethod
    def find_spec(name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        root = os.path.dirname(os.path.dirname(__file__))
        return PathFinder.find_spec(name, [root]) if name == "dsa_indexer" else None


def _serve() -> None:
    """The child's side. An answer is an error, or None and a result."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # a hung kernel must not hold the GPU as an orphan
    sys.meta_path.insert(0, _ThisPackage)
    channel = Connection(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # or whatever it starts would keep the socket open after a crash
    while True:
        try:
            request = channel.recv_bytes()
        except (EOFError, ConnectionError):
            return
        try:
            function, arguments = pickle.loads(request)
            returned = function(*arguments)
            for result in returned if inspect.isgenerator(returned) else [returned]:
                channel.send_bytes(pickle.dumps((None, result)))
        except Exception as error:
            traceback.print_exc()
            channel.send_bytes(pickle.dumps((f"{type(error).__name__}: {one_line(error)}", None)))
            sys.exit(1)


if __name__ == "__main__":
    _serve()
