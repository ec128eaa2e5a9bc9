"""Child processes. Most of these call the standard library alone, so they start at once."""

import importlib.util
import operator
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from textwrap import dedent

import pytest

from dsa_indexer import child
from dsa_indexer.child import Child, ChildDied, share

pytestmark = pytest.mark.filterwarnings("error")


def test_one_process_serves_call_after_call_and_printing_is_no_answer(capfd):
    with Child(variables={"COLOR": "blue"}) as worker:
        first = worker.call(os.getpid)
        assert worker.call(print, "chatter") is None
        assert worker.call(os.getenv, "COLOR") == "blue"
        worker.send(eval, "(letter for letter in 'ab')")
        assert [worker.receive(), worker.receive(), worker.call(os.getpid)] == ["a", "b", first]
    assert tuple(capfd.readouterr()) == ("", "chatter\n")
    assert not Path(f"/proc/{first}").exists()


@pytest.mark.parametrize(
    ("call", "timeout", "error", "message"),
    [
        ((operator.truediv, 1, 0), None, ChildProcessError, "ZeroDivisionError: division by zero"),
        ((os._exit, 3), None, ChildDied, "exited with code 3"),
        ((signal.raise_signal, signal.SIGKILL), None, ChildDied, "killed by signal 9"),
        ((time.sleep, 300), 0.1, TimeoutError, "no answer in 0.1 s"),
    ],
)
def test_a_failure_is_named_and_the_process_replaced(call, timeout, error, message):
    with Child() as worker:
        first = worker.call(os.getpid)
        with pytest.raises(error, match=message):
            worker.call(*call, timeout=timeout)
        assert not Path(f"/proc/{first}").exists() and worker.call(os.getpid) != first


@pytest.mark.parametrize(("seconds", "timeout", "code"), [(0, None, 0), ("raises", None, 1), (300, 0.1, None)])
def test_a_wrapper_has_the_last_word(capfd, seconds, timeout, code):
    with Child(["sh", "-c", '"$@"; code=$?; echo summary; exit $code', "sh"]) as worker:
        worker.send(time.sleep, seconds)
        assert worker.finish(timeout) == code
    assert capfd.readouterr().err.endswith("summary\n") == (code is not None)


def test_shared_work_comes_back_in_order():
    results = list(share(lambda worker, n: (worker.call(abs, -n), worker.call(os.getpid)), range(6), 2))
    assert [n for n, _ in results] == list(range(6)) and len({pid for _, pid in results}) == 2


@pytest.mark.parametrize("on_the_path", [False, True])
def test_a_child_runs_this_package_and_not_the_current_folders(tmp_path, monkeypatch, on_the_path):
    (tmp_path / "dsa_indexer").mkdir()
    (tmp_path / "dsa_indexer/__init__.py").touch()
    (tmp_path / "bystander.py").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [""] * on_the_path + [folder for folder in sys.path if os.path.isabs(folder)])
    with Child() as worker:
        assert Path(worker.call(importlib.util.find_spec, "dsa_indexer").origin).parent == Path(child.__file__).parent
        assert bool(worker.call(importlib.util.find_spec, "bystander")) == on_the_path


def test_a_wrapped_child_started_by_a_thread_dies_with_the_program():
    program = f"""
        import runpy, threading, time
        Child = runpy.run_path({child.__file__!r})["Child"]
        started = threading.Event()
        def hold():
            with Child(["sh", "-c", "sleep 300"]) as worker:
                worker.send(print)
                started.set()
                time.sleep(300)
        threading.Thread(target=hold, daemon=True).start()
        started.wait()
    """
    # The child inherits the pipe, so the output ends only once it is gone.
    assert subprocess.run([sys.executable, "-c", dedent(program)], stderr=subprocess.PIPE, timeout=60).returncode == 0
