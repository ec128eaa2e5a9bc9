"""What a replay found."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Status = Literal["exact", "wrong", "crashed", "hung", "unsafe", "refused"]


class Finding(NamedTuple):
    """Something about an input that has broken kernels."""

    kind: str
    rows: int  # how many rows have it
    row: int  # the one to look at
    text: str


@dataclass
class Verdict:
    """`unsafe` is a right answer with sanitizer errors. `refused` is bad input: no kernel ran."""

    status: Status
    reason: str | None = None
    row: int | None = None  # the first wrong one
    runs: int = 0  # that were checked and found exact
    microseconds: float | None = None
    ran_on: str | None = None
    path: str | None = None
    input: str | None = None
    findings: list[Finding] = field(default_factory=list)
    sanitizers: dict[str, str] = field(default_factory=dict)  # each tool's problem, or "clean"

    @property
    def failed(self) -> bool:
        return self.status not in ("exact", "refused")

    def __str__(self) -> str:
        if self.status == "refused":
            return f"{self.path}: REFUSED: {self.reason}"
        headline = self.reason or f"{self.runs} run(s) match the reference"
        time = None if self.microseconds is None else f"{self.microseconds:,.0f} us a call, launch and wait included"
        details = [("ran on", self.ran_on), ("time", time), *self.sanitizers.items(), ("input", self.input)]
        details += [("note", finding.text) for finding in self.findings]
        lines = (f"  {label:<10}{text}" for label, text in details if text)
        return "\n".join([f"{self.path}: {self.status.upper()}: {headline}", *lines])


def one_line(error: BaseException) -> str:
    """Only the first line: the rest of a CUDA or unpickling error is generic advice."""
    return str(error).strip().partition("\n")[0]
