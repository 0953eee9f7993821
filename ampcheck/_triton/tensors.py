"""What a tensor on the CPU is to a Triton kernel, and to the function that launches it."""

import ast
import contextlib
import functools
import linecache
import os
import sys
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import torch

from ampcheck._layouts import extent

_REACH = "_ampcheck_reach"
_PYTORCH = torch.__path__[0] + os.sep


def confine(tensor: Any) -> None:
    """Says that the rest of this tensor's storage is only its guards."""
    start, size = tensor.data_ptr(), extent(tuple(tensor.shape), tensor.stride())
    setattr(tensor.untyped_storage(), _REACH, (start, start + size * tensor.element_size()))


def reach_of(tensor: Any) -> tuple[int, int]:
    """The addresses that a kernel may use. With a view, it may use the tensor behind it."""
    storage = tensor.untyped_storage()
    whole = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    return getattr(storage, _REACH, whole)


@contextlib.contextmanager
def passing_for_cuda() -> Iterator[None]:
    """Lets tensors past `assert x.is_cuda` and `with torch.cuda.device(x.device)`.

    Anywhere else `is_cuda` stays false, since what follows it may need a real device.
    """
    is_cuda, device = torch.Tensor.is_cuda, torch.cuda.device.__init__

    def claims_cuda(tensor: Any) -> bool:
        caller = sys._getframe(1)
        demanded = _lines_that_demand_cuda(caller.f_code.co_filename)
        return bool(is_cuda.__get__(tensor) or caller.f_lineno in demanded)

    def on_device(context: Any, given: Any = None, **named: Any) -> None:
        given = named.get("device", given)
        device(context, -1 if str(given) in ("cpu", "None") else given)  # -1 selects none

    with (
        patch.object(torch.Tensor, "is_cuda", property(claims_cuda)),
        patch.object(torch.cuda.device, "__init__", on_device),
    ):
        yield


@functools.cache
def _lines_that_demand_cuda(file: str) -> frozenset[int]:
    """The lines with `assert x.is_cuda` or `if not x.is_cuda: raise`, if the file names Triton."""
    source, lines = "".join(linecache.getlines(file)), set[int]()
    if "triton" not in source.lower() or file.startswith(_PYTORCH):
        return frozenset()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Assert | ast.If):
            is_negated = "not " in ast.unparse(node.test).partition("is_cuda")[0]
            raises = isinstance(node, ast.If) and isinstance(node.body[0], ast.Raise)
            if raises if is_negated else isinstance(node, ast.Assert):
                lines |= {*range(node.test.lineno, (node.test.end_lineno or 0) + 1)}
    return frozenset(lines)
