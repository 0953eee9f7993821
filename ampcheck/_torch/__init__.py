"""All that leans on PyTorch's private names, and on its version. This file does not import it."""

import contextlib
import importlib.metadata
import importlib.util
import re

_OLDEST = (2, 13)  # for `overrides.redispatch_function`
# PyTorch imports these at its first backward pass or meta tensor, and they bring in SymPy.
LATE_IMPORTS = ("torch.fx.experimental.symbolic_shapes",)
COMPILER = "torch._dynamo"  # most ops import it when they first get a meta tensor


def lack_of_pytorch(command: str) -> str | None:
    """Why `command` cannot use the installed PyTorch, or None if it can."""
    if importlib.util.find_spec("torch") is None:
        return "torch is not installed"
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # a checkout on the path
        found = importlib.metadata.version("torch")
        if tuple(map(int, re.findall(r"\d+", found)[:2])) < _OLDEST:
            return f"{command} needs torch {_OLDEST[0]}.{_OLDEST[1]} or later, and this is {found}"
    return None
