"""A call that is being recorded, and who made it."""

from pathlib import Path
from typing import Any

import torch

from ampcheck._capture.translate import Draft
from ampcheck._capture.values import Scales
from ampcheck._errors import printable
from ampcheck._script import calls
from ampcheck._script.modes import ModuleNames
from ampcheck._torch.autograd import MODULE_CALL, OPTIMIZER_STEP, frames

_NOT_THE_USERS = (str(Path(torch.__file__).parent), str(Path(__file__).parent))
_LONGEST = 180  # leaves room for a number within the 200 characters of a name


class Call(calls.Call):
    """A call, with what the recorder has learnt of it before it runs."""

    def __init__(self, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
        super().__init__(function, args, kwargs)
        self.key = self.caller = self.refusal = ""
        self.scales: Scales = ()
        self.is_repeat = False  # of the very call whose values its case has
        self.nodes: dict[str, Any] = {}  # autograd's, for the inputs that may get a gradient
        # For the first call of its kind: the model's own inputs, and the call on copies of them.
        self.inputs: list[Any] = []
        self.copy: Draft | None = None


def in_optimizer() -> bool:
    """Whether an optimizer's step is running. Its closure turns gradients on, and is left out."""
    return not torch.is_grad_enabled() and any(f.f_code is OPTIMIZER_STEP for f in frames())


def caller(names: ModuleNames) -> str:
    """The innermost module's path, or `file:line` outside of any module."""
    if modules := [f.f_locals["self"] for f in frames() if f.f_code is MODULE_CALL]:
        name = names.name(modules)
    else:
        frame = next(f for f in frames() if not f.f_code.co_filename.startswith(_NOT_THE_USERS))
        name = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
    return printable(name).replace("\n", "\\n")[-_LONGEST:].strip() or "unnamed"
