"""JUnit XML, which CI systems show as test results."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from xml.etree import ElementTree

from migload.common.files import write_atomically

Outcome = Literal["passed", "failure", "error", "skipped"]

OUTCOME_OF_VERDICT: dict[str, Outcome] = {
    "met": "passed",
    "missed": "failure",
    "invalid": "error",
    "none": "skipped",
}


@dataclass(frozen=True)
class Case:
    group: str
    name: str
    outcome: Outcome
    message: str = ""


def write_junit(path: Path, suite: str, cases: Sequence[Case], seconds: float = 0.0) -> None:
    outcomes = [case.outcome for case in cases]
    totals = {
        "tests": str(len(cases)),
        "failures": str(outcomes.count("failure")),
        "errors": str(outcomes.count("error")),
        "time": f"{seconds:.3f}",
    }
    root = ElementTree.Element("testsuites", totals)
    skipped = str(outcomes.count("skipped"))
    parent = ElementTree.SubElement(root, "testsuite", totals, name=_xml(suite), skipped=skipped)
    for case in cases:
        element = ElementTree.SubElement(parent, "testcase", classname=_xml(case.group), name=_xml(case.name))
        if case.outcome == "passed":
            ElementTree.SubElement(element, "system-out").text = _xml(case.message)
        else:
            ElementTree.SubElement(element, case.outcome, message=_xml(case.message))
    ElementTree.indent(root)
    write_atomically(path, ElementTree.tostring(root, "utf-8", xml_declaration=True) + b"\n")


def _xml(text: str) -> str:
    """XML 1.0 has no way to write most control characters."""
    return re.sub("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]", "?", text)
