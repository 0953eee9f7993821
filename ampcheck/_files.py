"""Writes output files whole or not at all, and never over an input."""

import contextlib
import os
import tempfile
import uuid
from collections.abc import Iterable
from pathlib import Path

from ampcheck._errors import InputError

SCRIPT_MARK = "# Reduced by ampcheck from"  # the second line of a reproducer
_CODE = {".py", ".pyc", ".pyd", ".so", ".c", ".cc", ".cpp", ".h", ".cu", ".cuh"}


def require_apart(written: Iterable[Path | None], read: Iterable[Path | None] = ()) -> None:
    """Refuses an output that would replace an input, or another output."""
    inputs = {_identity(path) for path in read if path}
    taken: dict[object, Path] = {}
    for path in filter(None, written):
        real = Path(os.path.realpath(path))
        if _identity(path) in inputs:
            raise InputError(f"{path} is named twice: it is an input, and would be overwritten")
        is_nested = any(real in each.parents or each in real.parents for each in taken.values())
        if _identity(path) in taken or is_nested:
            raise InputError(f"{path} is named twice: one output would overwrite another")
        # What a kernel imports shows only as it runs, so no code is safe to replace.
        if _CODE & {path.suffix, real.suffix} and real.is_file() and not _is_reproducer(real):
            raise InputError(f"{path} is code that the run may use, and would be overwritten")
        taken[_identity(path)] = real


def _identity(path: Path) -> object:
    """A key that is the same for every spelling of a file, and for its links."""
    try:
        status = path.stat()
    except OSError:
        return os.path.normcase(os.path.realpath(path))
    # Standard output and standard error may be one terminal, and nothing is replaced there.
    return path.absolute() if is_stream(path) else (status.st_dev, status.st_ino)


def _is_reproducer(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        start = file.read(200)
        return SCRIPT_MARK.encode() in start or not (start or path.name == "__init__.py")
    return False


def require_writable(path: Path) -> None:
    """Refuses a path that cannot be written, before a long run and not after it."""
    if is_stream(path):
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    except RuntimeError:
        raise InputError(f"cannot write {path}: it is a loop of links") from None


def write_whole(path: Path, text: str | bytes) -> None:
    content = text.encode() if isinstance(text, str) else text
    target = path.resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}.tmp")
    try:
        if is_stream(path):
            path.write_bytes(content)
            return
        try:
            draft.write_bytes(content)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def is_stream(path: Path) -> bool:
    """Whether it is a device or a pipe, which must be written to and not replaced."""
    return path.exists() and not path.is_file()


def rescue_copy(text: str, suffix: str) -> Path | None:
    """Writes a copy to the temporary folder, which may be on a disk that is not full."""
    with contextlib.suppress(OSError, InputError):
        path = Path(tempfile.gettempdir(), f"ampcheck-{uuid.uuid4().hex[:12]}{suffix}")
        write_whole(path, text)
        return path
    return None
