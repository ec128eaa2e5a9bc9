"""What the gate found, and its JUnit form."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple
from xml.etree import ElementTree


class Outcome(NamedTuple):
    group: str
    name: str
    status: Literal["passed", "failed", "skipped"]
    detail: str = ""
    seconds: float = 0.0

    @staticmethod
    def of(group: str, name: str, problem: str | None, seconds: float = 0.0) -> "Outcome":
        return Outcome(group, name, "failed" if problem else "passed", problem or "", seconds)

    def __str__(self) -> str:
        return f"{self.status.upper()} {self.group} {self.name}: {self.detail}"


def count(outcomes: Sequence[Outcome], status: str) -> int:
    return sum(outcome.status == status for outcome in outcomes)


def write_junit(outcomes: Sequence[Outcome], path: Path) -> None:
    totals = {"tests": len(outcomes), "failures": count(outcomes, "failed"), "skipped": count(outcomes, "skipped")}
    suite = ElementTree.Element("testsuite", {key: str(total) for key, total in totals.items()}, name="dsa-indexer")
    for group, name, status, detail, seconds in outcomes:
        test = ElementTree.SubElement(suite, "testcase", classname=group, name=name, time=f"{seconds:.3f}")
        if status != "passed":
            tag = "failure" if status == "failed" else "skipped"
            ElementTree.SubElement(test, tag, message=detail.partition("\n")[0]).text = detail
    ElementTree.ElementTree(suite).write(path, encoding="utf-8", xml_declaration=True)
