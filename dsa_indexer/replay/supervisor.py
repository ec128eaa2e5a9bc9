"""Sends recordings to a worker process, and outlives its crashes and hangs."""

import contextlib
import dataclasses
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple, Self

from dsa_indexer.capture import file
from dsa_indexer.capture.recording import Recording
from dsa_indexer.replay import child, sanitizer
from dsa_indexer.replay.settings import Settings
from dsa_indexer.replay.verdict import Verdict

_WORKER = ("-m", "dsa_indexer.replay.worker")
_SETUP_SECONDS = 600.0  # for the imports and the reference, which are not the kernel's fault


class Job(NamedTuple):
    capture: str
    device: str
    kernel: str | None
    repeat: int


class Supervisor:
    """One worker serves job after job, because starting one takes seconds. A crash or hang gets it replaced."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._worker: subprocess.Popen[bytes] | None = None
        self._lifetime = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_worker()

    def judge(self, recording: Recording) -> Verdict:
        with tempfile.TemporaryDirectory(prefix="dsa-indexer-") as folder:
            path = Path(folder, "job.safetensors")
            file.write(path, recording)
            job = json.dumps(Job(str(path), self._settings.device, self._settings.kernel, self._settings.repeat))
            verdict = self._follow(job)
            if verdict.status not in ("exact", "wrong"):
                self._stop_worker()
            if verdict.status not in ("hung", "refused"):
                self._sanitize(job, verdict)
        return verdict

    def _follow(self, job: str) -> Verdict:
        worker = self._worker = self._worker or self._start_worker()
        assert worker.stdin is not None
        worker.stdin.write(f"{job}\n".encode())
        verdict, patience = Verdict("exact"), max(_SETUP_SECONDS, self._settings.timeout)
        while verdict.status == "exact" and verdict.microseconds is None:
            step = f"run {verdict.runs + 1}" if verdict.ran_on else "set-up"
            try:
                verdict, patience = Verdict(**child.read_reply(worker, patience)), self._settings.timeout
            except TimeoutError as error:
                return dataclasses.replace(verdict, status="hung", reason=f"{step}: {error}")
            except ChildProcessError as error:
                return dataclasses.replace(verdict, status="crashed", reason=f"{step}: {error}")
        return verdict

    def _sanitize(self, job: str, verdict: Verdict) -> None:
        timeout = _SETUP_SECONDS + self._settings.repeat * self._settings.timeout
        for tool in self._settings.sanitizers:
            report = sanitizer.run(tool, [*_WORKER, job], timeout)
            verdict.sanitizers[tool] = report.problem or "clean"
            if report.problem:
                print(report.log, file=sys.stderr)
                if verdict.status == "exact":
                    verdict.status, verdict.reason = "unsafe", f"the answers are right, but {tool} is not clean"

    def _start_worker(self) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-X", "faulthandler", *_WORKER]
        return self._lifetime.enter_context(child.spawn(command, {}, stdin=subprocess.PIPE, stdout=subprocess.PIPE))

    def _stop_worker(self) -> None:
        self._lifetime.close()
        self._worker = None
