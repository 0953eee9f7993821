"""Writes output files whole or not at all, and never over an input."""

import contextlib
import os
import stat
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

from ampcheck._errors import InputError

SCRIPT_MARK = "# Reduced by ampcheck from"  # the second line of a reproducer
_STANDARD = {Path("/dev/stdout"): 1, Path("/dev/stderr"): 2}  # either may lead to a log file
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


def require_reproducer(path: Path, read: Iterable[Path] = ()) -> None:
    """Refuses a path for a comparison's reproducer, before the comparison and not after it."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file, such as {path / 'bug.py'}")
    require_apart([path], read)
    if saved_beside(path).exists() and not path.exists():
        raise InputError(f"{saved_beside(path)} belongs to no script, and would be overwritten")
    require_writable(path)


def saved_beside(script: Path) -> Path:
    """The file for a reproducer's larger tensors."""
    return script.with_name(f"{script.stem}.tensors.pt")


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


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Words what the system refuses as an InputError."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def require_writable(path: Path) -> None:
    """Refuses a path that cannot be written, before a long run and not after it."""
    try:
        with writing(path):
            if not is_stream(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except RuntimeError:
        raise InputError(f"cannot write {path}: it is a loop of links") from None


def write_whole(path: Path, text: str | bytes) -> None:
    """Replaces the file, or the one that it links to, in one step. Its mode and owner stay."""
    content = text.encode() if isinstance(text, str) else text
    with writing(path):
        if is_stream(path):
            with open(_STANDARD.get(path, path), "wb", closefd=path not in _STANDARD) as stream:
                stream.write(content)
            return
        target = path.resolve()
        draft = target.with_name(f".ampcheck-{uuid.uuid4().hex[:12]}.tmp")
        try:
            with draft.open("xb") as file:
                _copy_access(target, draft)  # first, since the content may be private
                file.write(content)
                file.flush()
                os.fsync(file.fileno())  # or a power cut could leave an empty file
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def _copy_access(old: Path, new: Path) -> None:
    """As far as it is allowed: only root may give a file away, and some disks have no modes."""
    if not old.exists():
        return
    status = old.stat()
    for owner in ((-1, status.st_gid), (status.st_uid, -1)) if os.name == "posix" else ():
        with contextlib.suppress(OSError):
            os.chown(new, *owner)
    with contextlib.suppress(OSError):
        new.chmod(stat.S_IMODE(status.st_mode))


@contextlib.contextmanager
def locked(path: Path, waits: bool = True) -> Iterator[None]:
    """Makes other commands wait, so that each reads, merges and writes the file in its turn."""
    from filelock import FileLock, Timeout

    if is_stream(path):
        yield
        return
    target = path.resolve()
    # Beside the file, since commands that share it need not share a temporary folder.
    lock = target.with_name(f".{target.name[:50]}.lock")
    with writing(path), contextlib.ExitStack() as stack:
        try:
            stack.enter_context(FileLock(lock, blocking=waits))
        except Timeout:
            raise InputError(f"another run is writing {path}") from None
        try:
            yield
        finally:
            # While it is held. A command that opened it meanwhile sees that, and makes a new one.
            with contextlib.suppress(OSError):
                lock.unlink()


def is_stream(path: Path) -> bool:
    """Whether it is a device or a pipe, which must be written to and not replaced."""
    return path in _STANDARD or (path.exists() and not path.is_file())


def rescue_copy(text: str, suffix: str) -> Path | None:
    """Writes a copy to the temporary folder, which may be on a disk that is not full."""
    with contextlib.suppress(OSError, InputError):
        path = Path(tempfile.gettempdir(), f"ampcheck-{uuid.uuid4().hex[:12]}{suffix}")
        write_whole(path, text)
        return path
    return None
