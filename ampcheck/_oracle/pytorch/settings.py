"""PyTorch's global settings, for the length of one run."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ampcheck._rounded import ROUNDING
from ampcheck._torch.compiler import stance
from ampcheck._torch.flags import changed, full_fp32


@contextlib.contextmanager
def settings(rounded: Callable[[Any], Any], default_dtype: Any) -> Iterator[None]:
    """Eager, and with products in full fp32 whatever the user has set for the kernel."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(full_fp32())
        stack.enter_context(stance("force_eager"))
        stack.callback(torch.set_default_dtype, own := torch.get_default_dtype())
        torch.set_default_dtype(default_dtype)
        # What the code reads of the default stays as it was, like any other dtype.
        stack.enter_context(changed([torch], "get_default_dtype", lambda: own))
        stack.enter_context(changed([torch], "finfo", lambda type=own, of=torch.finfo: of(type)))
        stack.callback(ROUNDING.reset, ROUNDING.set(rounded))
        yield
