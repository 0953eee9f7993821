"""Runs a script under the watch, and judges what that saw."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ampcheck._formats import Format
from ampcheck._ranges.record import Record
from ampcheck._ranges.report import Report, report_of
from ampcheck._script.watched import run_watched


def watch_script(script: Path, arguments: Sequence[str], target: Format | None) -> Report:
    record = Record()

    def watching() -> Any:
        from ampcheck._ranges import watch

        return watch.watching(record, target)

    return report_of(record, target, run_watched(script, arguments, watching))
