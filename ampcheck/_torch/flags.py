"""Changes PyTorch's global settings for the length of a `with` block."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch

# Each has an `fp32_precision`, which it inherits from those before it unless it was set itself.
_PRODUCTS = (
    ("generic", "all"),
    *itertools.product(("cuda", "mkldnn"), ("all", "matmul", "conv", "rnn")),
)


@contextlib.contextmanager
def full_fp32() -> Iterator[None]:
    """A context in which fp32 products keep their operands whole."""
    # Only what does not inherit is set, since a flag that was once set inherits no more.
    with contextlib.ExitStack() as stack:
        for library, op in _PRODUCTS:
            if (before := torch._C._get_fp32_precision_getter(library, op)) != "ieee":
                stack.callback(torch._C._set_fp32_precision_setter, library, op, before)
                torch._C._set_fp32_precision_setter(library, op, "ieee")
        yield


@contextlib.contextmanager
def changed(owners: Iterable[Any], name: str, value: Any) -> Iterator[None]:
    """A context in which each owner's attribute `name` has this value."""
    with contextlib.ExitStack() as stack:
        for owner in owners:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield
