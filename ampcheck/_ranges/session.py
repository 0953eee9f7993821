"""Runs a script under the watch, and judges what that saw."""

from collections.abc import Callable, Sequence
from pathlib import Path

from ampcheck._formats import Format
from ampcheck._ranges.record import Record
from ampcheck._ranges.report import Report, report_of
from ampcheck._script.watched import run_watched


def watch_script(script: Path, arguments: Sequence[str], target: Format | None) -> Report:
    record = Record()

    def start() -> Callable[[], None]:
        from ampcheck._ranges.watch import Watch

        watch = Watch(record, target)
        watch.start()
        return watch.stop

    return report_of(record, target, run_watched(script, arguments, start))
