"""The files of a capture. Their names are distinct, so they can share a folder with other specs."""

import re
from collections.abc import Mapping
from pathlib import Path

from ampcheck._errors import InputError, shown_path
from ampcheck._files import require_writable, write_whole

TENSORS = "captured-tensors"
SUFFIX = ".captured.yaml"
SUMMARY = "captured.json"
CALLS = "captured_calls.py"
_TENSOR_NAME = re.compile(r"[0-9a-f]{16}\.npy")


def prepare(folder: Path, overwrite: bool) -> None:
    require_writable(folder / SUMMARY)
    if (folder / TENSORS).exists():
        require_writable(folder / TENSORS / SUMMARY)
    if not overwrite and (earlier := _earlier(folder)):
        raise InputError(
            f"{shown_path(earlier[0])} is from an earlier capture, and may hold your edits. "
            "Choose another --out, or replace that capture with --overwrite."
        )


def require_outside(folder: Path, script: Path) -> None:
    if any(path.exists() and path.samefile(script) for path in _earlier(folder)):
        raise InputError(f"{script} has the name of a capture's file, and would be overwritten")


def _earlier(folder: Path) -> list[Path]:
    return [*sorted(folder.glob(f"*{SUFFIX}")), *folder.glob(CALLS), *folder.glob(SUMMARY)]


def write(
    folder: Path, texts: Mapping[str, str], tensors: Mapping[str, bytes], overwrite: bool
) -> None:
    """Writes a capture, and only then deletes what is left of an old one."""
    prepare(folder, overwrite)  # another capture may have ended meanwhile
    try:
        for name, content in tensors.items():
            (folder / TENSORS).mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
        for name, text in texts.items():
            write_whole(folder / name, text)
        if overwrite:
            _remove_stale(folder, {*texts, *tensors})
    except OSError as error:
        raise InputError(f"cannot write {error.filename or folder}: {error.strerror}") from None


def _remove_stale(folder: Path, current: set[str]) -> None:
    for path in _earlier(folder):
        if path.name not in current:
            path.unlink()
    # A case that the user has copied into a spec of their own keeps its tensors.
    specs = b"".join(path.read_bytes() for path in folder.rglob("*.y*ml") if path.is_file())
    for path in (folder / TENSORS).glob("*.npy"):
        used = f"{TENSORS}/{path.name}" in current or path.name.encode() in specs
        if _TENSOR_NAME.fullmatch(path.name) and not used:
            path.unlink()
