"""Learns whether the script's child processes compute, since no watch reaches into them.

Each Python process that the script starts gets a lookout, which leaves a file in a shared folder
if it sees work. A forked child has it from a fork hook, and any other from `sitecustomize`.
"""

import contextlib
import importlib
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ampcheck._hooks import after_import, with_path, wrapping

_PYTHON = re.compile(r"python[\d.]*(\.exe)?")
_IGNORES_PATH = re.compile(r"-[bBdOPqsuv]*[EIS]\w*")
_ISOLATED = "A child process ran Python with -I, -E or -S, so ampcheck could not look into it."
_held: dict[str, Any] = {}  # by folder. A lookout stays for the life of its process


@contextlib.contextmanager
def noticing_children(gaps: set[str]) -> Iterator[None]:
    """A context that adds to `gaps` what the processes that start in it have done."""
    folder, process, path = tempfile.mkdtemp(prefix="ampcheck-"), os.getpid(), list(sys.path)
    shutil.copy(Path(__file__).with_name("child_start.py"), Path(folder, "sitecustomize.py"))
    Path(folder, "gaps").mkdir()

    def in_forked_child() -> None:
        if folder not in _held and Path(folder).exists():  # a fork hook cannot be taken back
            look_out(folder, path)

    def starting(start: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        os.environ.update(_leading(folder, os.environ))  # the script may have set its own path
        return start(*args, **kwargs)

    def opening(start: Callable[..., Any], popen: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (given := kwargs.get("env")) is not None:
            kwargs["env"] = {**given, **_leading(folder, given)}
        starting(start, popen, *args, **kwargs)
        if _ignores_path(popen.args):
            gaps.add(_ISOLATED)

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=in_forked_child)
    before = os.environ.get("PYTHONPATH")
    os.environ.update(_leading(folder, os.environ))
    try:
        with (
            wrapping("subprocess:Popen.__init__", opening),
            wrapping("multiprocessing.process:BaseProcess.start", starting),
            wrapping("os:system", starting),
        ):
            yield
    finally:
        if os.getpid() == process:
            os.environ.pop("PYTHONPATH", None)
            os.environ.update({} if before is None else {"PYTHONPATH": before})
            gaps.update(map(_gap, Path(folder, "gaps").iterdir()))
            shutil.rmtree(folder, ignore_errors=True)


def _leading(folder: str, environment: Mapping[str, Any]) -> dict[str, str]:
    """The variable that has Python find this folder first."""
    theirs = os.fsdecode(environment.get("PYTHONPATH", ""))
    rest = [each for each in theirs.split(os.pathsep) if each != folder] if theirs else []
    return {"PYTHONPATH": os.pathsep.join([folder, *rest])}


def _ignores_path(command: Any) -> bool:
    """Whether it starts a Python that loads no `sitecustomize` from PYTHONPATH."""
    program, *words = map(os.fsdecode, command) if isinstance(command, list | tuple) else [""]
    if not _PYTHON.fullmatch(Path(program).name):
        return False
    for word in words:
        if _IGNORES_PATH.fullmatch(word):
            return True
        if not word.startswith("-"):
            break
    return False


def _gap(file: Path) -> str:
    return (
        f"A child process {file.name}, and was not watched. Do that work in the script's own "
        "process, or run ampcheck on the child's script."
    )


def look_out(folder: str, path: list[str]) -> None:
    """Has this process say in `folder` what it does with PyTorch, once it has imported that."""

    def tell(deed: str) -> None:
        # The name says it all, since a full disk has no room for content.
        with contextlib.suppress(OSError):  # the script may have ended
            Path(folder, "gaps", deed).touch()

    def looking() -> Any:
        try:
            with with_path(path):
                return importlib.import_module("ampcheck._script.lookout").looking(tell)
        except Exception:  # another environment, whose libraries do not suit us
            tell("imported PyTorch")
            return contextlib.nullcontext()

    _held[folder] = after_import("torch", looking)
    _held[folder].__enter__()
