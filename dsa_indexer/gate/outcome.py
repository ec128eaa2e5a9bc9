"""What the gate found, and its JUnit form."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple
from xml.etree import ElementTree

from tqdm import tqdm

from dsa_indexer.harness.errors import printable

_JUNIT_TAGS = {"failed": "failure", "error": "error", "skipped": "skipped"}
_JUNIT_TOTALS = {"failed": "failures", "error": "errors", "skipped": "skipped"}


class GateOutcome(NamedTuple):
    """The result of one case, one run of a sanitizer or one capture."""

    group: str
    name: str
    status: Literal["passed", "failed", "skipped", "error"]  # an error is the tool's own, and no verdict on a kernel
    detail: str = ""
    seconds: float = 0.0

    @staticmethod
    def of(group: str, name: str, problem: str | None, seconds: float = 0.0) -> "GateOutcome":
        """Make an outcome that failed if there is a `problem`, and passed otherwise."""
        return GateOutcome(group, name, "failed" if problem else "passed", problem or "", seconds)

    def __str__(self) -> str:
        return printable(f"{self.status.upper()} {self.group} {self.name}: {self.detail}")


def show(outcome: GateOutcome) -> GateOutcome:
    """Print an outcome above the progress bar unless it passed, and return it."""
    if outcome.status != "passed":
        tqdm.write(str(outcome))
    return outcome


def count(outcomes: Sequence[GateOutcome], status: str) -> int:
    return sum(outcome.status == status for outcome in outcomes)


def write_junit(outcomes: Sequence[GateOutcome], path: Path) -> None:
    """Write the outcomes as one JUnit test suite."""
    totals = {total: str(count(outcomes, status)) for status, total in _JUNIT_TOTALS.items()}
    suite = ElementTree.Element("testsuite", totals, name="dsa-indexer", tests=str(len(outcomes)))
    for outcome in outcomes:
        group, name, detail = map(printable, (outcome.group, outcome.name, outcome.detail))
        test = ElementTree.SubElement(suite, "testcase", classname=group, name=name, time=f"{outcome.seconds:.3f}")
        if tag := _JUNIT_TAGS.get(outcome.status):
            ElementTree.SubElement(test, tag, message=detail.partition("\n")[0]).text = detail
    ElementTree.ElementTree(suite).write(path, encoding="utf-8", xml_declaration=True)
