"""Makes an op of a user's own function."""

import inspect
from collections.abc import Callable
from typing import Any

from ampcheck._errors import InputError, unknown
from ampcheck._ops import Op
from ampcheck._ops.registry import UserFormula


def named_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        # A PyTorch module takes what its `forward` takes.
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    except ValueError:
        raise InputError("the reference must be a Python function with named parameters") from None
    return [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def users_op(
    name: str, function: Callable[..., Any], inputs: tuple[str, ...], in_pytorch: bool = False
) -> Op:
    """An op whose tensors are the parameters in `inputs`, and whose attributes are the others."""
    named = named_parameters(function)
    names = [parameter.name for parameter in named]
    for given in inputs:
        if given not in names:
            raise InputError(f"a case has an {unknown('input', given, names)}")
    # The user's annotations are dropped: they may be anything, so types come from the spec's text.
    parameters = {
        p.name: inspect.Parameter(p.name, p.POSITIONAL_OR_KEYWORD)
        if p.name in inputs
        else inspect.Parameter(p.name, p.KEYWORD_ONLY, default=p.default)
        for p in named
    }
    positional_only = tuple(p.name for p in named if p.kind is p.POSITIONAL_ONLY)
    formula = UserFormula(function, positional_only, parameters, "cpu" if in_pytorch else None)
    return Op(name, formula, defines_nan=False, defines_inf=False)
