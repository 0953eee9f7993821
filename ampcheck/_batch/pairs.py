"""Reads the list of candidates: on each line an id, a problem's file and a solution's."""

import codecs
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ampcheck._errors import InputError, shortened
from ampcheck._usercode import file_digest

_FILES = "problem", "solution"
_EXAMPLE = '{"id": "7", "problem": "p.py", "solution": "s7.py"}'
_MOST_MISTAKES = 20

Digests = tuple[str | None, ...]  # None for a file that cannot be read


@dataclass(frozen=True)
class Pair:
    id: str | int
    where: str  # its `file:line`
    written: tuple[str, str]  # the problem and the solution, as that line has them
    problem: Path
    solution: Path
    digests: Digests  # of both, when the batch began


def digests_of(*files: Path) -> Digests:
    def digest(path: Path) -> str | None:
        try:
            return file_digest(path) if os.path.isfile(path) else None  # noqa: PTH113  (no raise)
        except InputError:
            return None

    return tuple(map(digest, files))


def read_pairs(path: Path) -> list[Pair]:
    """Refuses the whole file if a line is bad. One that names a missing file is not."""
    entries: dict[str, tuple[int, Any]] = {}
    mistakes = []
    for number, line in numbered_lines(path):
        try:
            entry = _checked(parsed(line))
            if (key := str(entry["id"])) in entries:
                raise InputError(f"the id {shortened(key)!r} is that of line {entries[key][0]} too")
            entries[key] = number, entry
        except InputError as error:
            mistakes.append(f"{path}, line {number}: {error}")
    if mistakes:
        more = [f"and {len(mistakes) - _MOST_MISTAKES} more"] * (len(mistakes) > _MOST_MISTAKES)
        raise InputError("\n".join([*mistakes[:_MOST_MISTAKES], *more, f"Write {_EXAMPLE}"]))
    if not entries:
        raise InputError(f"{path} has no line such as {_EXAMPLE}")
    # One folder holds for all, so that a missing file is never replaced by another of its name.
    names = (entry[key] for _, entry in entries.values() for key in _FILES)
    relative = [name for name in names if not Path(name).is_absolute()]
    is_beside = any(os.path.exists(path.parent / name) for name in relative)  # noqa: PTH110
    folder, pairs = path.parent if is_beside else Path(), []
    for number, entry in entries.values():
        written, where = (entry["problem"], entry["solution"]), f"{path}, line {number}"
        problem, solution = (Path(os.path.realpath(folder / name)) for name in written)
        digests = digests_of(problem, solution)
        pairs.append(Pair(entry["id"], where, written, problem, solution, digests))
    return pairs


def numbered_lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """Those that are not blank, each with its end."""
    try:
        with path.open("rb") as file:
            lines = [line.removeprefix(codecs.BOM_UTF8) for line in file]
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if lines and lines[0].startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise InputError(f"{path} is in UTF-16. Save it in UTF-8.")
    return ((number, line) for number, line in enumerate(lines, 1) if line.strip())


def parsed(line: bytes) -> dict[str, Any]:
    """A line's object, which has an id."""
    try:
        entry = json.loads(line.decode())
    except UnicodeDecodeError:
        raise InputError("it is not in UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"it is not JSON: {getattr(error, 'msg', error)}") from None
    if not isinstance(entry, dict):
        raise InputError("it is not a JSON object")
    if type(entry.get("id")) not in (str, int) or entry["id"] == "":
        raise InputError('it needs an "id", which is a string or a whole number')
    return entry


def _checked(entry: dict[str, Any]) -> dict[str, Any]:
    for key in _FILES:
        if not (isinstance(name := entry.get(key), str) and _is_path(name)):
            raise InputError(f'it needs a "{key}", which is the path of a file')
    return entry


def _is_path(name: str) -> bool:
    try:
        return bool(name) and b"\0" not in os.fsencode(name) and "\n" not in name
    except UnicodeEncodeError:
        return False
