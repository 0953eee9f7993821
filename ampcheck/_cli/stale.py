"""Marks an earlier run's outputs as unfinished, since this run may be killed at any moment.

It imports no numerics, so that it comes before all that is slow.
"""

import contextlib
import re
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from ampcheck._errors import BrokenSpec, InputError
from ampcheck._files import is_stream, write_whole, writing
from ampcheck._results.review import Exit

_UNFINISHED = b"The run that writes this file has not finished."
_OUTDATED = _UNFINISHED + b" The rest is from an earlier run."


@dataclass(frozen=True)
class _Kind:
    start: bytes  # a pattern, by which we know our own output
    placeholder: bytes
    # Patterns and their replacements. They keep all of an output, but it is no longer green.
    outdating: dict[bytes, bytes]

    def outdated(self, content: bytes) -> bytes:
        for pattern, new in self.outdating.items() if _UNFINISHED not in content else ():
            content = re.sub(pattern, new, content, count=1)
        return content


def _suite(message: bytes) -> bytes:
    return (
        b'\n<testsuite name="ampcheck" tests="1" failures="0" errors="1" skipped="0">\n'
        b'<testcase classname="ampcheck" name="run" time="0"><error message="%s" />'
        b"</testcase>\n</testsuite>" % message
    )


def _page(title: bytes) -> _Kind:
    return _Kind(
        rb"<!doctype html>.*<title>%s</title>" % title,
        b'<!doctype html>\n<meta charset="utf-8">\n<title>%s</title>\n<p>%s\n'
        % (title, _UNFINISHED),
        {b"<body>": b"<body>\n<h1>%s</h1>" % _OUTDATED},
    )


_INCOMPLETE = {rb'("complete":\s*)true': rb"\1false"}
_KINDS = (
    _Kind(
        rb'\s*\{(?=.*"complete")(?=.*"all_cases")',
        b'{"format": 1,\n"complete": false,\n"all_cases": false,\n"environment": {},\n'
        b'"results": []}\n',
        _INCOMPLETE,
    ),
    _Kind(
        rb'\s*\{(?=.*"complete")(?=.*"measured_in")',
        b'{"format": 1, "measured_in": [], "complete": false, "ops": 0, "first_overflow": null, '
        b'"overflows": [], "notes": ["%s"], "modules": []}\n' % _UNFINISHED,
        _INCOMPLETE,
    ),
    _Kind(
        rb'<\?xml[^>]*>\s*<testsuites name="ampcheck"',
        b'<?xml version="1.0" encoding="UTF-8"?>\n'
        b'<testsuites name="ampcheck" tests="1" failures="0" errors="1" skipped="0">'
        b"%s\n</testsuites>\n" % _suite(_UNFINISHED),
        # Without its totals, a reader adds up the suites.
        {rb"<testsuites [^>]*(?<!/)>": b'<testsuites name="ampcheck">' + _suite(_OUTDATED)},
    ),
    _Kind(
        rb"# ampcheck: (green|red)\s",
        b"# ampcheck: red\n\n%s\n" % _UNFINISHED,
        {rb"# ampcheck: \w+": b"# ampcheck: red\n\n" + _OUTDATED},
    ),
    _page(b"ampcheck report"),
    _page(b"ampcheck ranges"),
    _page(b"ampcheck layers"),
)


@dataclass(frozen=True)
class _Earlier:
    path: Path
    kind: _Kind
    content: bytes
    room: IO[bytes]  # a nameless file that holds the disk space to put it back

    def restore(self, is_outdated: bool) -> None:
        """Puts it back, unless this run has written its own."""
        self.room.close()
        with contextlib.suppress(OSError, InputError):
            if self.path.read_bytes() == self.kind.placeholder:
                kept = self.kind.outdated(self.content) if is_outdated else self.content
                write_whole(self.path, kept)


@contextlib.contextmanager
def superseding(paths: Iterable[Path | None]) -> Iterator[None]:
    """Replaces ampcheck's own earlier outputs by placeholders. They come back on exit 2."""
    with contextlib.ExitStack() as stack:
        files = (path for path in paths if path and path != Path("-"))
        earlier = [each for path in files if (each := _earlier(path, stack))]
        try:
            for each in earlier:
                write_whole(each.path, each.kind.placeholder)
            yield
        except (InputError, SystemExit) as stop:
            # A mistake on the command line outdates nothing. Broken code or a failed write does.
            is_typo = isinstance(stop, InputError) and not isinstance(stop, BrokenSpec)
            if isinstance(stop, InputError) or stop.code == Exit.BAD_USAGE:
                for each in earlier:
                    each.restore(is_outdated=not is_typo)
            raise


def _earlier(path: Path, stack: contextlib.ExitStack) -> _Earlier | None:
    """Our own output at this path. Refuses the run if there would be no room to put it back."""
    try:
        content = b"" if is_stream(path) else path.read_bytes()
    except OSError:
        return None
    if not (kind := next((x for x in _KINDS if re.match(x.start, content[:1000], re.S)), None)):
        return None
    with writing(path):
        room = tempfile.TemporaryFile(buffering=0, dir=path.resolve().parent)  # noqa: SIM115
        stack.enter_context(room)
        left = memoryview(kind.outdated(content))
        while left:  # unbuffered, or closing it would raise the error again
            left = left[room.write(left) :]
    return _Earlier(path.absolute(), kind, content, room)  # a script may change the folder
