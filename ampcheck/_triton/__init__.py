"""All that leans on Triton's private names, its IR and its version. This file does not import it.

Kernels are interpreted on the CPU, from the IR that Triton's own compiler makes of them.
"""

import os
import sys
import traceback
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]

_TESTED = "3.7"  # its IR is read from text, which may mean something else in another version


def untested_triton(version: str) -> str | None:
    """Why this version's kernels are not interpreted, or None if they are."""
    if version.startswith(f"{_TESTED}."):
        return None
    return (
        f"Triton {version} is untested: ampcheck interprets the kernels of Triton {_TESTED} only. "
        f'Run pip install "triton=={_TESTED}.*", or use --place cuda.'
    )


def raised_in_launch(error: BaseException) -> bool:
    """Whether the error passed through Triton's launcher."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(f.f_globals.get("__name__", "").startswith("triton.runtime") for f, _ in frames)


def uses_tritons_interpreter() -> bool:
    """Whether TRITON_INTERPRET is set, and Triton's own interpreter has run a kernel."""
    is_on = os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "y", "yes")
    module = sys.modules.get("triton.runtime.interpreter")
    return bool(is_on and module and module.InterpretedFunction.rewritten_fn)
