"""A run's figures, as they are saved and loaded."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from .scoring import suites as scoring
from .suites import RENAMED_GROUPS, Case

Time = float | str  # microseconds, or else NO_KERNEL, "WRONG", "ERROR", "CRASH" or "SKIPPED"
NO_KERNEL = "-"
OWN_KERNELS = ("ours", "ordered", "paged", "allocating", "two_calls", *scoring.LIKES)


class Row(NamedTuple):
    suite: str
    case: Case | scoring.Case
    times: dict[str, Time]
    moved_bytes: int  # one read of the live inputs and one write of the outputs
    scratch_bytes: int
    flops: int = 0

    def time(self, kernel: str) -> float | None:
        time = self.times.get(kernel)
        return time if isinstance(time, float) else None

    @property
    def lead(self) -> float | None:
        """The time of the best other kernel over ours."""
        rivals = [time for name in self.times if name not in OWN_KERNELS and (time := self.time(name))]
        ours = self.time("ours")
        return min(rivals) / ours if rivals and ours else None


class Results(NamedTuple):
    gpu: str
    software: str
    peers: str
    bytes_per_us: float
    rows: list[Row]
    flops_per_us: dict[str, float] | None = None  # by dtype

    def by_suite(self) -> dict[str, list[Row]]:
        return {row.suite: [each for each in self.rows if each.suite == row.suite] for row in self.rows}

    def floor(self, row: Row) -> float:
        rate = (self.flops_per_us or {}).get(row.case.dtype, math.inf)
        return max(row.moved_bytes / self.bytes_per_us, row.flops / rate)

    def faults(self) -> list[str]:
        """Where one of our kernels has no time."""
        return [
            f"{name} is {time} on {row.case.name}"
            for row in self.rows
            for name, time in row.times.items()
            if name in OWN_KERNELS and isinstance(time, str)
        ]

    def save(self, path: Path) -> None:
        rows = [row._asdict() | {"case": row.case._asdict()} for row in self.rows]
        path.write_text(json.dumps(self._asdict() | {"rows": rows}, indent=1) + "\n")

    @staticmethod
    def load(path: Path) -> "Results":
        try:
            saved = json.loads(path.read_text())
            rows = [Row(**row | {"case": _load_case(row["case"])}) for row in saved["rows"]]
            return Results(**saved | {"rows": rows})
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} was not written by --json ({error!r})") from error


def _load_case(saved: dict[str, Any]) -> Case | scoring.Case:
    if "heads" in saved:
        return scoring.Case(**saved)
    case = Case(**saved)
    return case._replace(group=RENAMED_GROUPS.get(case.group, case.group))
