"""Writes one output of a command. One that fails must not cost the others."""

import io
import sys
from pathlib import Path

from ampcheck._audit.outcome import BAD_USAGE, Outcome
from ampcheck._errors import InputError
from ampcheck._files import rescued, write_whole

STDOUT = Path("-")


def saving(path: Path, text: str, rescue: bool = False) -> Outcome | None:
    try:
        _to_stdout(text) if path == STDOUT else write_whole(path, text)
    except InputError as error:
        copy = rescued(text, ".json") if rescue else None
        return Outcome(BAD_USAGE, f"{error}. The results are in {copy}." if copy else str(error))
    return None


def _to_stdout(text: str) -> None:
    try:
        sys.stdout.write(text)
        sys.stdout.flush()
    except BrokenPipeError:
        raise  # the reader has all that it wants
    except OSError as error:
        sys.stdout = io.StringIO()  # or Python would try again as it exits
        raise InputError(f"cannot write the output: {error.strerror}") from None
