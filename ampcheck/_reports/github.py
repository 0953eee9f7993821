"""Annotations on the spec's line, under GitHub Actions."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console

from ampcheck._errors import printable
from ampcheck._reports.faults import Fault, faults_of
from ampcheck._results import grouped
from ampcheck._results.review import Review

_MOST = 10  # errors, and as many warnings. GitHub drops a step's others in silence


@contextlib.contextmanager
def annotating(console: Console, review: Review) -> Iterator[None]:
    """Inside, no printed line is taken for a workflow command. Afterwards come the annotations."""
    if os.environ.get("GITHUB_ACTIONS") != "true":
        yield
        return
    token = secrets.token_hex(8)
    console.out(f"::stop-commands::{token}")
    yield
    console.out(f"::{token}::")
    by_level = grouped(faults_of(review), lambda fault: "error" if fault.red else "warning")
    for level, faults in by_level.items():
        shown = faults if len(faults) <= _MOST else faults[: _MOST - 1]
        for fault in shown:
            console.out(_annotation(level, fault))
        if more := len(faults) - len(shown):
            console.out(f"::{level} title=ampcheck::{more} more faults are in this step's log.")


def _annotation(level: str, fault: Fault) -> str:
    result = fault.worst
    properties = {"title": f"{result.verdict.status} {result.id}"}
    if result.spec_file:
        root = os.environ.get("GITHUB_WORKSPACE", ".")
        file = Path(os.path.relpath(result.spec_file, root)).as_posix()
        properties = {"file": file, "line": result.source.rpartition(":")[2]} | properties
    written = ",".join(
        f"{key}={_escaped(value).replace(':', '%3A').replace(',', '%2C')}"
        for key, value in properties.items()
    )
    message = _escaped("\n".join([*fault.lines, *fault.worst.commands]))
    return f"::{level} {written}::{message}"


def _escaped(text: str) -> str:
    return printable(text).replace("%", "%25").replace("\n", "%0A")
