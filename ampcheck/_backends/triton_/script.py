"""What the scripts of `explain` import for Triton. Users keep them, so its name must stay."""

import atexit
import contextlib
from collections.abc import Iterable
from typing import Any

from ampcheck._backends.triton_ import Triton
from ampcheck._triton import Launches, confine


def launch_as_audited(place: str, tuning: int, tensors: Iterable[Any]) -> Launches:
    """Launches kernels as the audit did, from now until the process ends."""
    for tensor in tensors:
        confine(tensor)
    stack, launches = contextlib.ExitStack(), Launches(tuning)
    stack.enter_context(Triton(place).launching(launches))
    atexit.register(stack.close)
    return launches
