"""A run's figures: how they are saved and loaded, and compared with those of another run."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from .score.suites import ScoreCase
from .servers.suites import LayerCase
from .tasks import OWN_KERNELS
from .top_k.suites import TopKCase

Figure = float | str  # microseconds or an error, or else NO_KERNEL, "WRONG", "ERROR", "CRASH" or "SKIPPED"
NO_KERNEL = "-"

_NOISE_US = 0.3  # by which the shortest launches vary from run to run


class Measurement(NamedTuple):
    """The figures of all the kernels on one case, which make one row of a table."""

    suite: str
    case: TopKCase | ScoreCase | LayerCase
    times: dict[str, Figure]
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
    """A whole run. Its fields, and those of its rows and their cases, are the keys of the saved JSON."""

    gpu: str
    software: str
    peers: str
    bytes_per_us: float
    rows: list[Measurement]
    flops_per_us: dict[str, float] | None = None  # by dtype

    @property
    def bandwidth(self) -> str:
        return f"{self.bytes_per_us / 1e6:.2f} TB/s"

    @property
    def rates(self) -> str:
        return ", ".join(f"{rate / 1e6:.0f} TFLOP/s in {dtype}" for dtype, rate in (self.flops_per_us or {}).items())

    def by_suite(self) -> dict[str, list[Measurement]]:
        suites: dict[str, list[Measurement]] = {}
        for row in self.rows:
            suites.setdefault(row.suite, []).append(row)
        return suites

    def floor(self, row: Measurement) -> float:
        """Return the time of a case's traffic or of its arithmetic, whichever is longer, at this run's rates."""
        rate = (self.flops_per_us or {}).get(row.case.dtype, math.inf)
        return max(row.moved_bytes / self.bytes_per_us, row.flops / rate)

    def faults(self) -> list[str]:
        """List the cases on which one of our kernels has failed."""
        return [
            f"{name} is {time} on {row.case.name}"
            for row in self.rows
            for name, time in row.times.items()
            if name in OWN_KERNELS and isinstance(time, str) and time != NO_KERNEL
        ]

    def slowdowns(self, baseline: "Results", tolerance: float) -> list[str]:
        """List our times that have grown since the baseline by more than that share, and more than noise."""
        if baseline.gpu != self.gpu:
            raise ValueError(f"the baseline is from {baseline.gpu}, and these times are from {self.gpu}")
        saved = {(row.suite, row.case): row for row in baseline.rows}
        pairs = [
            (f"{name} on {row.case.name}", before, now)
            for row in self.rows
            if (old := saved.get((row.suite, row.case)))
            for name in OWN_KERNELS
            if (before := old.time(name)) and (now := row.time(name))
        ]
        if not pairs:
            raise ValueError("the baseline has no time in common with this run")
        return [
            f"{what} slowed from {before:.1f} to {now:.1f} us"
            for what, before, now in pairs
            if now > before * (1 + tolerance) + _NOISE_US
        ]

    def save(self, path: Path) -> None:
        rows = [row._asdict() | {"case": row.case._asdict()} for row in self.rows]
        path.write_text(json.dumps(self._asdict() | {"rows": rows}, indent=1) + "\n")

    @staticmethod
    def load(path: Path) -> "Results":
        try:
            saved = json.loads(path.read_text())
            saved["rows"] = [_load_row(row) for row in saved["rows"]]
            return Results(**saved)
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} was not written by --json ({error!r})") from error


def _load_row(saved: dict[str, Any]) -> Measurement:
    case = saved["case"]
    saved["case"] = (LayerCase if "context" in case else ScoreCase if "heads" in case else TopKCase)(**case)
    return Measurement(**saved)
