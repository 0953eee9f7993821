"""What an op is, and the table of them."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, TypeVar

from ampcheck._formats import Array, Shape

Formula = TypeVar("Formula", bound=Callable[..., Any])

# Annotations for a formula's parameters. Inputs go by position, attributes by keyword.
Tensor = Any
Index = Annotated[Array, "int64"]
Axes = int | tuple[int, ...] | None


@dataclass(frozen=True)
class Op:
    name: str
    # The customary algorithm. It sets the budgets, and is the `builtin` kernel.
    formula: Callable[..., Any]
    # (operands, **attrs) -> the result's shape. Raises Misfit.
    shape: Callable[..., Shape] | None = None
    # A form that is right where the customary one is wrong even in float64. It gives values only.
    exact: Callable[..., Any] | None = None
    differentiable: bool = True
    # Whether a NaN from inputs that hold none is the op's value, not an accident of the formula.
    defines_nan: bool = True

    @cached_property
    def inputs(self) -> dict[str, inspect.Parameter]:
        return {name: p for name, p in self._parameters.items() if p.kind is not p.KEYWORD_ONLY}

    @cached_property
    def attrs(self) -> dict[str, inspect.Parameter]:
        return {name: p for name, p in self._parameters.items() if p.kind is p.KEYWORD_ONLY}

    @property
    def summary(self) -> str:
        return (inspect.getdoc(self.formula) or "").partition("\n")[0]

    @cached_property
    def _parameters(self) -> dict[str, inspect.Parameter]:
        return dict(inspect.signature(self.formula).parameters)


OPS: dict[str, Op] = {}


def op(shape: Callable[..., Shape], **traits: Any) -> Callable[[Formula], Formula]:
    """Registers a formula under its name, less the underscore that keeps `sum_` off `sum`."""

    def register(formula: Formula) -> Formula:
        name = formula.__name__.rstrip("_")
        OPS[name] = Op(name, formula, shape, **traits)
        return formula

    return register
