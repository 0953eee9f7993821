"""Marks an earlier run's outputs as unfinished, since this run may be killed at any moment.

It imports no numerics, so that it comes before all that is slow.
"""

import contextlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from ampcheck._errors import BrokenSpec, InputError
from ampcheck._files import write_whole
from ampcheck._results.review import Exit

_UNFINISHED = "The run that writes this file has not finished."
# How each kind of output starts, and what stands in for it.
_PLACEHOLDERS = {
    rb'\A\s*\{(?=.*"complete")(?=.*"all_cases")': (
        '{"format": 1,\n"complete": false,\n"all_cases": false,\n"environment": {},\n'
        '"results": []}\n'
    ),
    rb'\A<\?xml[^>]*>\s*<testsuites name="ampcheck"': (
        '<?xml version="1.0" encoding="UTF-8"?>\n'
        '<testsuites name="ampcheck" tests="1" failures="0" errors="1" skipped="0">\n'
        '<testsuite name="ampcheck" tests="1" failures="0" errors="1" skipped="0">\n'
        f'<testcase classname="ampcheck" name="run" time="0"><error message="{_UNFINISHED}" />'
        "</testcase>\n</testsuite>\n</testsuites>\n"
    ),
    rb"\A# ampcheck: (green|red)\s": f"# ampcheck: red\n\n{_UNFINISHED}\n",
    rb"\A<!doctype html>.*<title>ampcheck report</title>": (
        f'<!doctype html>\n<meta charset="utf-8">\n<title>ampcheck report</title>\n'
        f"<p>{_UNFINISHED}\n"
    ),
}


@contextlib.contextmanager
def superseding(paths: Iterable[Path | None]) -> Iterator[None]:
    """Replaces ampcheck's own earlier outputs by placeholders, and restores them on bad usage."""
    earlier: dict[Path, tuple[str, bytes]] = {}
    for path in (path for path in paths if path and path != Path("-")):
        with contextlib.suppress(OSError, InputError):  # `require_writable` will say so
            content = path.read_bytes() if path.is_file() else b""
            for start, placeholder in _PLACEHOLDERS.items():
                if re.match(start, content[:1000], re.S):
                    write_whole(path, placeholder)
                    earlier[path] = placeholder, content
    try:
        yield
    except (InputError, SystemExit) as stop:
        # A mistake on the command line outdates nothing. A spec or kernel that is broken does.
        is_typo = isinstance(stop, InputError) and not isinstance(stop, BrokenSpec)
        is_refusal = isinstance(stop, InputError) or stop.code == Exit.BAD_USAGE
        for path, (placeholder, content) in earlier.items() if is_refusal else ():
            kept = content if is_typo else _as_incomplete(content)
            with contextlib.suppress(OSError, InputError):
                if kept and path.read_bytes() == placeholder.encode():
                    write_whole(path, kept)
        raise


def _as_incomplete(content: bytes) -> bytes | None:
    """Saved results that say they are incomplete. None for a page, which has no such form."""
    is_results = content.lstrip().startswith(b"{")
    return re.sub(rb'("complete":\s*)true', rb"\1false", content, count=1) if is_results else None
