"""Says who made a call: a module, a line of the script, or an optimizer."""

from pathlib import Path

import torch

from ampcheck._errors import printable
from ampcheck._script.modes import ModuleNames
from ampcheck._torch.autograd import MODULE_CALL, OPTIMIZER_STEP, frames

_NOT_THE_USERS = (str(Path(torch.__file__).parent), str(Path(__file__).parent))
_LONGEST = 180  # leaves room for a number within the 200 characters of a name


def in_optimizer() -> bool:
    """Whether an optimizer's step is running. Its closure turns gradients on, and is left out."""
    return not torch.is_grad_enabled() and any(f.f_code is OPTIMIZER_STEP for f in frames())


class Callers:
    def __init__(self) -> None:
        self._names = ModuleNames()

    def current(self) -> str:
        """The innermost module's path, or `file:line` outside of any module."""
        modules = [f.f_locals["self"] for f in frames() if f.f_code is MODULE_CALL]
        if modules:
            name = self._names.name(modules)
        else:
            frame = next(f for f in frames() if not f.f_code.co_filename.startswith(_NOT_THE_USERS))
            name = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
        return printable(name).replace("\n", "\\n")[-_LONGEST:].strip() or "unnamed"
