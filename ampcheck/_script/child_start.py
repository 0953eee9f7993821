"""The `sitecustomize` of a watched script's children. Any Python may run it, with any packages."""

import atexit
import contextlib
import importlib
import sys
from pathlib import Path


def _tell_of_pytorch(folder: Path) -> None:
    """Without ampcheck, the import is all that can be known."""
    if "torch" in sys.modules:
        with contextlib.suppress(OSError):
            (folder / "gaps" / "imported PyTorch").touch()


def _start() -> None:
    folder = Path(__file__).parent
    sys.path[:] = [each for each in sys.path if each != str(folder)]
    try:
        children = importlib.import_module("ampcheck._script.children")
    except Exception:
        atexit.register(_tell_of_pytorch, folder)
    else:
        children.look_out(str(folder), list(sys.path))
    # This file has hidden any other of its name.
    this = sys.modules.pop(__name__)
    with contextlib.suppress(ModuleNotFoundError):
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    _start()
