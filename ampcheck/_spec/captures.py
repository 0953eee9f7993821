"""A capture's files among other specs, and what a reader does after a `capture` that was killed."""

import shutil
from pathlib import Path

from ampcheck._files import locked

SUFFIX = ".captured.yaml"
SUMMARY = "captured.json"
CALLS = "captured_calls.py"
UNFINISHED = "captured.unfinished"  # the capture beside it is from before the last one started
# Several files cannot be replaced in one step. These make each step one that can be undone.
DRAFT = ".captured-draft"  # a folder with the new capture
ASIDE = ".captured-aside"  # a folder with the earlier one, until the new one is all in place
ALL_ASIDE = "all"  # a file in that: any capture's file that is in place is a new one


def files_in(folder: Path) -> list[Path]:
    """A capture's files, but for its tensors."""
    return [*sorted(folder.glob(f"*{SUFFIX}")), *folder.glob(CALLS), *folder.glob(SUMMARY)]


def is_outdated(spec: Path) -> bool:
    """Whether a capture that was to replace this spec has not finished."""
    return spec.name.endswith(SUFFIX) and spec.with_name(UNFINISHED).exists()


def settle(folder: Path) -> None:
    """Waits for a capture that is moving its files here, or undoes one that was killed at that."""
    if (folder / ASIDE).exists():
        with locked(folder / SUMMARY):
            roll_back(folder)


def roll_back(folder: Path) -> None:
    """Puts back what is aside. Hold the lock. It may be killed too, and needs no disk space."""
    aside = folder / ASIDE
    if (aside / ALL_ASIDE).exists():
        for path in files_in(folder):
            path.unlink()
        (aside / ALL_ASIDE).unlink()
    if aside.exists():
        for path in list(aside.iterdir()):
            path.replace(folder / path.name)
        aside.rmdir()
    shutil.rmtree(folder / DRAFT, ignore_errors=True)
