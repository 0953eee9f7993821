"""The file of verdicts. It gains a line for each candidate, and tells a later run what is left."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ampcheck._batch.pairs import Pair, numbered_lines, parsed
from ampcheck._errors import InputError, shortened
from ampcheck._files import is_stream, write_whole, writing
from ampcheck._version import __version__

FORMAT = 1
VERDICTS = PASS, WARN, FAIL, ERROR, UNCHECKED = "pass", "warn", "fail", "error", "unchecked"
# Reasons that say nothing of the candidate, so the next run tries it again.
LOST, FILE_CHANGED = "lost", "file_changed"

_START = b'{"id"'  # of every line that we write


@dataclass(frozen=True)
class Ruling:
    """A candidate's verdict, over all the rows of its comparison."""

    verdict: str
    reason: str | None
    message: str


@dataclass
class Earlier:
    """What the runs before have left in the file."""

    lines: list[bytes] = field(default_factory=list)  # that stay, also those of other ids
    done: dict[str, str] = field(default_factory=dict)  # by id, the verdicts of this batch's pairs
    outdated: int = 0  # lines of pairs that are to be judged again


def read_earlier(path: Path, pairs: Sequence[Pair], options: Mapping[str, Any]) -> Earlier:
    """Refuses a file that holds anything but verdicts, or verdicts under other options."""
    found, by_id, seen = Earlier(), {str(each.id): each for each in pairs}, dict[str, int]()
    for number, line in numbered_lines(path) if path.exists() and not is_stream(path) else ():
        try:
            if not (entry := _entry(line)):
                continue
            if seen.setdefault(key := str(entry["id"]), number) != number:
                raise InputError(f"the id {shortened(key)!r} has a verdict in line {seen[key]} too")
            # A mistake in the options leaves every candidate unchecked, and may be mended.
            if (has_others := entry.get("options", options) != options) and (
                entry["verdict"] != UNCHECKED
            ):
                raise InputError(
                    f"it was judged with {_spelled(entry['options'])}, and this run has "
                    f"{_spelled(options)}"
                )
        except InputError as error:
            advice = "The file is as it was. To start anew, name another --out."
            raise InputError(f"{path}, line {number}: {error}. {advice}") from None
        if key in by_id and (has_others or not _holds(entry, by_id[key])):
            found.outdated += 1
            continue
        found.lines.append(line.removesuffix(b"\n") + b"\n")
        found.done |= {key: entry["verdict"]} if key in by_id else {}
    return found


def _entry(line: bytes) -> dict[str, Any] | None:
    """None for a last line that a kill has torn, or that a power cut has left as zeros."""
    try:
        entry = parsed(line)
    except InputError:
        if not line.endswith(b"\n") and _START.startswith(line.rstrip(b"\0")[: len(_START)]):
            return None
        raise
    if entry.get("format", FORMAT) != FORMAT:
        raise InputError("a later release of ampcheck wrote it")
    if entry.get("verdict") not in VERDICTS or not isinstance(entry.get("options", {}), dict):
        raise InputError("it is no verdict")
    return entry


def _holds(entry: Mapping[str, Any], pair: Pair) -> bool:
    """Whether it is the verdict on these very files. One that was deleted since has not changed."""
    if entry.get("reason") in (LOST, FILE_CHANGED):
        return False
    files = zip(("problem", "solution"), pair.written, pair.digests, strict=True)
    return all(
        entry.get(f"{key}_digest", digest) == digest if digest else entry.get(key, name) == name
        for key, name, digest in files
    )


def _spelled(options: Mapping[str, Any]) -> str:
    pairs = ((x, each) for x, y in options.items() for each in (y if isinstance(y, list) else [y]))
    words = (f"--{name}" + f" {value}" * (value is not True) for name, value in pairs)
    return " ".join(words) or "no options"


@contextlib.contextmanager
def appending(
    path: Path, earlier: Earlier, options: Mapping[str, Any]
) -> Iterator[Callable[[Pair, Ruling], None]]:
    """Leaves only the lines that stay, and yields a function that adds one."""
    kept, is_file = b"".join(earlier.lines), not is_stream(path)
    with writing(path):
        if is_file and path.exists() and path.read_bytes() != kept:
            write_whole(path, kept)
        file = path.open("ab", buffering=0)

    def add(pair: Pair, ruling: Ruling) -> None:
        entry = {"id": pair.id, **asdict(ruling)}
        for key, name, digest in zip(
            ("problem", "solution"), pair.written, pair.digests, strict=True
        ):
            entry |= {key: name, f"{key}_digest": digest}
        entry |= {"options": options, "ampcheck": __version__, "format": FORMAT}
        left = memoryview(f"{json.dumps(entry)}\n".encode())
        with writing(path):
            while left:
                left = left[file.write(left) :]
            if is_file:
                os.fsync(file.fileno())

    with file:
        yield add
