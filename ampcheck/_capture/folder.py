"""The files of a capture. Their names are distinct, so they can share a folder with other specs."""

import contextlib
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from ampcheck._errors import InputError, shown_path
from ampcheck._files import locked, require_writable, write_whole, writing
from ampcheck._spec.captures import (
    ALL_ASIDE,
    ASIDE,
    DRAFT,
    SUMMARY,
    UNFINISHED,
    files_in,
    roll_back,
)

TENSORS = "captured-tensors"
_TENSOR_NAME = re.compile(r"[0-9a-f]{16}\.npy")


def prepare(folder: Path, overwrite: bool) -> None:
    require_writable(folder / SUMMARY)
    if (folder / TENSORS).exists():
        require_writable(folder / TENSORS / SUMMARY)
    with locked(folder / SUMMARY):
        _make_ready(folder, overwrite)


def _make_ready(folder: Path, overwrite: bool) -> None:
    roll_back(folder)
    earlier = files_in(folder)
    if odd := next(filter(Path.is_dir, earlier), None):
        raise InputError(f"cannot write {shown_path(odd)}: it is a folder")
    if earlier and not overwrite:
        raise InputError(
            f"{shown_path(earlier[0])} is from an earlier capture, and may hold your edits. "
            "Choose another --out, or replace that capture with --overwrite."
        )


def require_outside(folder: Path, script: Path) -> None:
    if any(path.exists() and path.samefile(script) for path in files_in(folder)):
        raise InputError(f"{script} has the name of a capture's file, and would be overwritten")


def mark_unfinished(folder: Path) -> bool:
    """Keeps an earlier capture from passing for the one that starts. Returns whether it had to."""
    mark = folder / UNFINISHED
    if mark.exists() or not files_in(folder):
        return False
    with writing(mark):
        mark.touch()
    return True


def unmark(folder: Path) -> None:
    with contextlib.suppress(OSError):
        (folder / UNFINISHED).unlink()


def write(
    folder: Path, texts: Mapping[str, str], tensors: Mapping[str, bytes], overwrite: bool
) -> None:
    """Puts a capture in the place of an earlier one, whole or not at all."""
    require_writable(folder / SUMMARY)
    with locked(folder / SUMMARY):
        _make_ready(folder, overwrite)  # another capture may have ended meanwhile
        with _adding(folder, tensors):
            try:
                _swap(folder, texts)
            finally:
                roll_back(folder)
        unmark(folder)
        if overwrite:
            with contextlib.suppress(OSError):  # the new capture is whole without this
                _remove_unused(folder, set(tensors))


@contextlib.contextmanager
def _adding(folder: Path, tensors: Mapping[str, bytes]) -> Iterator[None]:
    """Writes tensors, for good if the block ends well. Named by content, they spoil no others."""
    added = [folder / name for name in tensors if not (folder / name).exists()]
    try:
        for name, content in tensors.items():
            (folder / TENSORS).mkdir(exist_ok=True)
            write_whole(folder / name, content)
        yield
    except (InputError, OSError):
        for path in added:
            path.unlink(missing_ok=True)
        raise


def _swap(folder: Path, texts: Mapping[str, str]) -> None:
    """Replaces the files, in steps that `roll_back` can undo."""
    draft, aside = folder / DRAFT, folder / ASIDE
    draft.mkdir()
    for name, text in texts.items():
        write_whole(draft / name, text)
        if (folder / name).exists():
            shutil.copymode(folder / name, draft / name)
    aside.mkdir()
    for path in files_in(folder):
        path.replace(aside / path.name)
    (aside / ALL_ASIDE).touch()
    for name in texts:
        (draft / name).replace(folder / name)
    aside.replace(draft / ASIDE)  # from here on, the new capture stands


def _remove_unused(folder: Path, current: set[str]) -> None:
    # A case that the user has copied into a spec of their own keeps its tensors.
    specs = b"".join(path.read_bytes() for path in folder.rglob("*.y*ml") if path.is_file())
    for path in (folder / TENSORS).glob("*.npy"):
        used = f"{TENSORS}/{path.name}" in current or path.name.encode() in specs
        if _TENSOR_NAME.fullmatch(path.name) and not used:
            path.unlink()
