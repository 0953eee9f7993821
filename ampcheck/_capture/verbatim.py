"""Writes a call that has no bundled formula as a Python expression of its tensors.

Nothing in the expression is the script's own text: functions are named from PyTorch's
namespaces, and every other argument is a literal that is made from its value.
"""

import functools
import keyword
import math
from typing import Any

import numpy as np
import torch

from ampcheck._capture.calls import Call
from ampcheck._capture.record import NotCovered
from ampcheck._capture.translate import Draft
from ampcheck._torch import ops

# A function gets its name from the first of these that has it.
_NAMESPACES = """
    torch torch.Tensor torch.linalg torch.special torch.fft torch.sparse torch.nn.functional
"""
_LONGEST = 10_000  # characters


def verbatim(call: Call) -> Draft:
    """The call as an expression. One in place keeps its first argument, for the gradient."""
    name, args, kwargs = call.name, call.args, call.kwargs
    if _defined_by_dtype(name, args, kwargs):
        raise NotCovered("its result is defined by the dtype, so float64 is no reference")
    path, inputs = _path(call.function), dict[str, Any]()
    words = [_literal(each, inputs) for each in args]
    is_on_tensor = args and torch.is_tensor(args[0])
    is_trained = torch.is_grad_enabled() and any(x.requires_grad for x in call.tensors)
    if is_trained and call.in_place and is_on_tensor:
        words[0] += ".clone()"
    for key, value in kwargs.items():
        if not (key.isascii() and key.isidentifier()) or keyword.iskeyword(key):
            raise NotCovered("a keyword that Python cannot spell")
        if key != "out":
            words.append(f"{str.__str__(key)}={_literal(value, inputs)}")
    if path.startswith("torch.Tensor.") and is_on_tensor:
        path = words.pop(0) + path.removeprefix("torch.Tensor")
    expression = f"{path}({', '.join(words)})"
    if len(expression) > _LONGEST:
        raise NotCovered(f"its arguments take over {_LONGEST:,} characters to write")
    return Draft(f"torch.{name}", inputs, {}, expression=expression)


def _defined_by_dtype(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    if name != "nan_to_num":
        return name == "nextafter"
    # Unless it is told otherwise, it turns an infinity into the dtype's largest number.
    given = dict(zip(("input", "nan", "posinf", "neginf"), args, strict=False)) | kwargs
    ends = {"posinf": math.inf, "neginf": -math.inf}
    return any(given.get(key) is None and (given["input"] == x).any() for key, x in ends.items())


def _path(function: Any) -> str:
    if isinstance(function, ops.Overload | ops.OverloadPacket):
        if not str(function).startswith("aten."):
            raise NotCovered("a custom op, which cannot be run in float64")
        return f"torch.ops.{function}"
    if id(function) not in _paths():
        raise NotCovered("a function that is not in PyTorch's namespaces")
    return _paths()[id(function)][0]


@functools.cache
def _paths() -> dict[int, tuple[str, Any]]:
    """PyTorch's functions and their names, by id. Each is kept, so that no other gets its id."""
    found: dict[int, tuple[str, Any]] = {}
    for path in (*_NAMESPACES.split(), *ops.NAMESPACES):
        owner = functools.reduce(getattr, path.split(".")[1:], torch)
        # Reading all of a module's attributes would import the lazy ones.
        members = vars(owner) if isinstance(owner, type(torch)) else None
        members = members or {name: getattr(owner, name, None) for name in dir(owner)}
        for name, member in sorted(members.items(), key=lambda item: (item[0][0] == "_", item[0])):
            if callable(member):
                found.setdefault(id(member), (f"{path}.{name}", member))
    return found


def _literal(value: Any, inputs: dict[str, Any]) -> str:
    """The value as source text, never from a subclass's `repr`. A tensor is added to `inputs`."""
    if torch.is_tensor(value):
        name = next((name for name, x in inputs.items() if x is value), f"x{len(inputs)}")
        inputs[name] = value
        return name
    if isinstance(value, np.number | np.bool_):
        value = np.generic.item(value)
    if value is None or value is ... or type(value) is bool:
        return repr(value)
    if isinstance(value, int):
        return int.__repr__(value)
    if isinstance(value, float):
        text = float.__repr__(value)
        return text if math.isfinite(value) else f"float({text!r})"
    if isinstance(value, str):
        return ascii(str.__str__(value))
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return str(value)
    if isinstance(value, torch.device) and inputs:
        return "x0.device"
    if isinstance(value, slice):
        return f"slice{_literal((value.start, value.stop, value.step), inputs)}"
    if isinstance(value, list | tuple):
        items = ", ".join(_literal(each, inputs) for each in value)
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    if isinstance(value, torch.Generator):
        raise NotCovered("it draws random numbers")
    raise NotCovered(f"a {type(value).__name__} among its arguments")
