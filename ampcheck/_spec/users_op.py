"""Makes an op of a user's own NumPy function."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from ampcheck._errors import InputError, unknown
from ampcheck._ops import Op
from ampcheck._oracle.substitutes import traceable


@functools.cache
def users_op(name: str, function: Callable[..., Any], inputs: tuple[str, ...]) -> Op:
    """The parameters that a case gives as `inputs` are tensors; all others are attributes."""
    try:
        signature = inspect.signature(function)
    except ValueError:
        raise InputError("the reference must be a Python function with named parameters") from None
    named = [
        p for p in signature.parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    names = [parameter.name for parameter in named]
    for given in inputs:
        if given not in names:
            raise InputError(f"a case has an {unknown('input', given, names)}")
    tensors = [each for each in names if each in inputs]
    adapted = traceable(function)

    @functools.wraps(function)
    def formula(*arrays: Any, **attrs: Any) -> Any:
        given = dict(zip(tensors, arrays, strict=True)) | attrs
        positional = [given.pop(p.name) for p in named if p.kind is p.POSITIONAL_ONLY]
        return adapted(*positional, **given)

    # The user's annotations are dropped: they may be anything, and a spec's text speaks for itself.
    formula.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [inspect.Parameter(each, inspect.Parameter.POSITIONAL_ONLY) for each in tensors]
        + [
            inspect.Parameter(p.name, p.KEYWORD_ONLY, default=p.default)
            for p in named
            if p.name not in inputs
        ]
    )
    return Op(name, formula, defines_nan=False)
