"""Changes PyTorch's global settings for the length of a `with` block."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

# Each has an `fp32_precision`, which it inherits from those before it unless it was set itself.
PRODUCTS = (
    ("generic", "all"),
    *itertools.product(("cuda", "mkldnn"), ("all", "matmul", "conv", "rnn")),
)
# Reading one of the older flags raises unless it agrees with those, and setting it would end their
# inheriting for good. So their readers are replaced, and so are all the setters.
_CUDNN_TF32 = vars(type(torch.backends.cudnn))["allow_tf32"]
_STAND_INS: tuple[tuple[Any, str, Callable[..., Any]], ...] = (
    (_CUDNN_TF32, "getter", lambda: False),
    (torch._C, "_get_cudnn_allow_tf32", lambda: False),
    (torch._C, "_get_cublas_allow_tf32", lambda: False),
    (torch._C, "_get_float32_matmul_precision", lambda: "highest"),
    (_CUDNN_TF32, "setter", lambda _: None),
    (torch._C, "_set_cudnn_allow_tf32", lambda _: None),
    (torch._C, "_set_cublas_allow_tf32", lambda _: None),
    (torch._C, "_set_float32_matmul_precision", lambda _: None),
    (torch._C, "_set_fp32_precision_setter", lambda *_: None),
)


@contextlib.contextmanager
def full_fp32() -> Iterator[None]:
    """A context in which fp32 products keep their operands whole, whatever is set inside it."""
    # Only what does not inherit is set, since a flag that was once set inherits no more.
    with contextlib.ExitStack() as stack:
        for library, op in PRODUCTS:
            if (before := torch._C._get_fp32_precision_getter(library, op)) != "ieee":
                stack.callback(torch._C._set_fp32_precision_setter, library, op, before)
                torch._C._set_fp32_precision_setter(library, op, "ieee")
        with all_changed(_STAND_INS):
            yield


def changed(owners: Iterable[Any], name: str, value: Any) -> AbstractContextManager[None]:
    """A context in which each owner's attribute `name` has this value."""
    return all_changed([(owner, name, value) for owner in owners])


@contextlib.contextmanager
def all_changed(changes: Sequence[tuple[Any, str, Any]]) -> Iterator[None]:
    """A context with these values. Each has its owner and the attribute's name before it."""
    before = [(owner, name, getattr(owner, name)) for owner, name, _ in changes]
    try:
        for change in changes:
            setattr(*change)
        yield
    finally:
        for change in reversed(before):
            setattr(*change)
