"""Sends recordings to a child process, and outlives its crashes and hangs."""

import dataclasses
import sys
import tempfile
from pathlib import Path
from typing import Self

from dsa_indexer.capture import file
from dsa_indexer.capture.recording import Recording
from dsa_indexer.child import Child, ChildDied
from dsa_indexer.harness import sanitizer
from dsa_indexer.harness.errors import BadInput, explain_error, is_out_of_memory
from dsa_indexer.replay import worker
from dsa_indexer.replay.settings import Settings
from dsa_indexer.replay.verdict import Status, Verdict
from dsa_indexer.replay.worker import ReplayJob, Step

_CHECKER_SECONDS = 600.0  # for the imports, the reference and each check, which are not the kernel's time


class Supervisor:
    """One child serves job after job, because starting one takes seconds. A crash or hang gets it replaced."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._child = Child()

    def __enter__(self) -> Self:
        self._child.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._child.__exit__()

    def require_runnable(self, recording: Recording) -> None:
        """Refuse a call that the chosen kernel cannot serve."""
        if self._settings.kernel and recording.name != "top_k":
            raise BadInput(f"--kernel names a top-k kernel, and this is a call of {recording.name}")

    def judge(self, recording: Recording) -> Verdict:
        """Run and check a recording in the child, and then under the sanitizers."""
        settings = self._settings
        with tempfile.TemporaryDirectory(prefix="dsa-indexer-") as folder:
            job = ReplayJob(Path(folder, "job.safetensors"), settings.device, settings.kernel, settings.repeat)
            file.write(job.capture, recording)
            verdict = self._follow(job)
            if verdict.status not in ("exact", "wrong"):
                self._child.stop()
            if verdict.status in ("exact", "wrong", "crashed"):
                self._sanitize(job, verdict)
        return verdict

    def _follow(self, job: ReplayJob) -> Verdict:
        """Follow the child's steps to its verdict, or make one from the step in which it died or hung."""
        self._child.send(worker.judge, job)
        step = Step("set-up", False, Verdict("exact"))
        timeout = self._settings.timeout
        while True:
            try:
                answer = self._child.receive(timeout if step.is_the_kernels else max(_CHECKER_SECONDS, timeout))
            except (TimeoutError, ChildProcessError) as error:
                reason = f"{step.name}: {explain_error(error)}"
                return dataclasses.replace(step.so_far, status=_blame(step, error), reason=reason)
            if isinstance(answer, Verdict):
                return answer
            step = answer

    def _sanitize(self, job: ReplayJob, verdict: Verdict) -> None:
        timeout = _CHECKER_SECONDS + job.repeat * self._settings.timeout
        for tool in self._settings.sanitizers:
            report = sanitizer.run(tool, worker.launch_only, job, timeout=timeout)
            verdict.sanitizers[tool] = report.problem or "clean"
            if report.problem:
                print(report.log, file=sys.stderr)
                if verdict.status == "exact":
                    verdict.status = "unsafe"
                    verdict.reason = f"the answers are right, but {tool} is not clean"


def _blame(step: Step, error: Exception) -> Status:
    """Name a child's failure. A kernel may have damaged the heap, so a death in the check is its crash too."""
    if isinstance(error, TimeoutError):
        return "hung" if step.is_the_kernels else "error"
    crashed = isinstance(error, ChildDied) and step.so_far.ran_on and not is_out_of_memory(error)
    return "crashed" if crashed else "error"
