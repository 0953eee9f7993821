"""Keeps the caller's random state and flags, whatever the code under test does to them."""

import contextlib
import random
import sys
from collections.abc import Iterator

import numpy as np


@contextlib.contextmanager
def as_they_were() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002  (the user's)
        if "torch" in sys.modules:
            from ampcheck._torch.settings import kept_settings

            stack.enter_context(kept_settings())
        yield
