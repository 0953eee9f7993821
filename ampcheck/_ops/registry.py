"""What an op is, and the table of them."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, TypeVar

import numpy as np

from ampcheck._formats import FP32, Array, Format, Shape
from ampcheck._ops.cuts import Cut, by_element
from ampcheck._ops.shapes import Operand, elementwise
from ampcheck._tensors import OUT

Formula = TypeVar("Formula", bound=Callable[..., Any])
Result = TypeVar("Result")

# Annotations for a formula's parameters. Inputs go by position, attributes by keyword.
# An input whose default is None may be left out of a case, and a kernel then gets None for it.
Tensor = Any
TensorOrScalar = Annotated[Any, "scalar"]
Index = Annotated[Array, "int64"]
Mask = Annotated[Array, "bool"]
MaskOrTensor = Annotated[Any, "any"]
Scale = Annotated[Any, "fp32"]
DtypeName = Annotated[str, "dtype"]  # an attribute that names a float format
Axes = int | tuple[int, ...] | None

Inputs = Mapping[str, Array]
Attrs = Mapping[str, Any]
Shapes = Mapping[str, Shape]
Spans = Mapping[str, tuple[int, int]]  # each integer input's least and greatest value


@dataclass(frozen=True, eq=False)
class UserFormula:
    """A user's function as an op's formula, which takes every argument by keyword."""

    function: Callable[..., Any]
    positional_only: tuple[str, ...]
    # By name: the inputs, which go by position, and the attributes, which go by keyword.
    parameters: Mapping[str, inspect.Parameter]
    pytorch_device: str | None = None  # where it runs, if it takes PyTorch tensors
    spoils_inputs: bool = False  # what it writes to them is none of its results

    def __call__(self, /, **given: Any) -> Any:
        positional = [given.pop(name) for name in self.positional_only]
        return self.function(*positional, **given)


@dataclass(frozen=True)
class Variant:
    """Another customary algorithm. Errors that it explains, by rounding or overflow, only warn."""

    formula: Callable[..., Any] | None = None
    # (cotangent, saved output, *inputs, **attrs) -> the gradients, in place of autodiff
    backward: Callable[..., Any] | None = None
    # Whether good GPU kernels have to work this way. Then matching it is a `pass`, when it is
    # run in fp32 with only the roundings that it declares.
    sound: bool = False


@dataclass(frozen=True)
class Fold:
    """A reduction to one number, in two stages: `op` reduces each block, and `combine` the rest."""

    op: "Op"
    attrs: Attrs
    # (the blocks' results, stacked; each block's share of the elements) -> the result
    combine: Callable[..., Tensor] = lambda parts, shares: np.sum(parts)


@dataclass(frozen=True)
class Op:
    name: str
    # The customary algorithm. It sets the budgets, and is the `builtin` kernel.
    formula: Callable[..., Any]
    # (operands, **attrs) -> the result's shape. Raises KeyProblem.
    shape: Callable[..., Shape] | None = None
    # The same for the formula's largest intermediate, where that can dwarf inputs and result.
    scratch: Callable[..., Shape] | None = None
    # How a large case splits into blocks: see cuts.py. With no cut and no fold it is judged whole.
    cut: Callable[..., Cut] | None = None
    # Asked first if the result is one number. A fold cuts the leading axes that all inputs have.
    fold: Callable[["Op", Inputs, Attrs], Fold | None] | None = None
    # An equivalent case to cut instead, where the formula needs positions, which a block lacks.
    cut_as: Callable[[Inputs, Attrs], tuple["Op", Inputs, Attrs] | None] | None = None
    # Gives the reference values, where the customary algorithm is inaccurate even in float64.
    exact: Callable[..., Any] | None = None
    variants: tuple[Variant, ...] = ()
    differentiable: bool = True
    # Each element of the result depends only on the inputs' elements at the same position.
    pointwise: bool = False
    # Whether a NaN result from inputs without NaN is the one right answer.
    defines_nan: bool = True
    defines_inf: bool = True  # the same for inf, which may be an overflow of float64
    outputs: tuple[str, ...] = (OUT,)
    # Attributes that a kernel gets only when a case sets them, so that older kernels keep working.
    optional: tuple[str, ...] = ()
    # Values that an older attribute gained, which such a kernel may refuse: (name, value).
    later_values: tuple[tuple[str, Any], ...] = ()
    # Where libraries read the attributes otherwise: the other reading, and what to tell its user.
    mistaken_for: Callable[[Attrs], tuple[Attrs, str] | None] | None = None
    # Float inputs that are not trained, so that libraries compute no gradient for them.
    buffers: tuple[str, ...] = ()
    # Inputs that the op changes in place. A PyTorch formula may leave them to be found by running.
    mutates: tuple[str, ...] | None = ()
    # The kernel may ask for the result's `dtype` and `device`, as in an op without inputs.
    told_dtype: bool = False
    # (attrs, the dtype under test) -> the formats of the outputs that have one of their own
    out_formats: Callable[[Attrs, Format], dict[str, Format]] = lambda attrs, tested: {}
    # Whether a result that overflows a format of 8 bits may be stored as its largest value.
    may_saturate: Callable[[Attrs], bool] = lambda attrs: True
    # The outputs that are scales, and (a kernel's outputs) -> the formula that takes its scales.
    scales: tuple[str, ...] = ()
    given_scales: Callable[[Inputs], Callable[..., Any]] | None = None
    # Where the shapes give the blocks: for each such axis, its length and its number of scales.
    blocks: Callable[[Shapes], list[tuple[int, int]]] | None = None
    # The relative L2 error that the result has from the inputs' being quantised at all.
    quantization_error: Callable[[Inputs, Attrs], float | None] | None = None
    # No kernel takes every format and layout of scales, so one may decline any bundled case.
    has_recipes: bool = False
    # For ops such as max: (*inputs, **attrs) -> per float input, a group id for each element.
    # Equal values in one group are tied, and a kernel may split their gradient in any way.
    tie_groups: Callable[..., Sequence[Array] | None] | None = None
    # For index outputs: (indices, *inputs, **attrs) -> (the values they select, which are valid).
    values_at: Callable[..., tuple[Array, Array]] | None = None
    # What the axes before the last two are called in a finding, from the innermost.
    leading_axes: tuple[str, ...] = ()

    @cached_property
    def inputs(self) -> dict[str, inspect.Parameter]:
        return {name: p for name, p in self._parameters.items() if p.kind is not p.KEYWORD_ONLY}

    @cached_property
    def attrs(self) -> dict[str, inspect.Parameter]:
        return {name: p for name, p in self._parameters.items() if p.kind is p.KEYWORD_ONLY}

    def output_names(self, attrs: Attrs) -> list[str]:
        return list(dict.fromkeys([*self.outputs, *self.out_formats(attrs, FP32)]))

    def later_attrs(self, attrs: Attrs) -> Attrs:
        """Those of a case's attributes that an older kernel may not know."""
        return {n: x for n, x in attrs.items() if n in self.optional or (n, x) in self.later_values}

    @property
    def in_pytorch(self) -> bool:
        """Whether the formula is a user's PyTorch function, which is run and not traced."""
        return isinstance(self.formula, UserFormula) and self.formula.pytorch_device is not None

    @property
    def summary(self) -> str:
        function = self.formula.function if isinstance(self.formula, UserFormula) else self.formula
        return (inspect.getdoc(function) or "").partition("\n")[0]

    @property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        if isinstance(self.formula, UserFormula):
            return self.formula.parameters
        return inspect.signature(self.formula).parameters


OPS: dict[str, Op] = {}


def role_of(parameter: inspect.Parameter) -> str:
    """`float`, `scalar` (a float or a Python scalar), the input's default dtype, or `any`."""
    if parameter.annotation is parameter.empty:
        return "any"
    return str(getattr(parameter.annotation, "__metadata__", ["float"])[0])


def result_shape(op: Op, shapes: Shapes, attrs: Attrs, spans: Spans | None = None) -> Shape:
    assert op.shape
    return apply_rule(op.shape, op, shapes, attrs, spans)


def apply_rule(
    rule: Callable[..., Result], op: Op, shapes: Shapes, attrs: Attrs, spans: Spans | None = None
) -> Result:
    """Calls a shape rule or a cut rule. An input without a shape is among the attributes."""
    given = [name for name in op.inputs if attrs.get(name, 0) is not None]
    found = {name: Operand(name, shapes.get(name, ()), (spans or {}).get(name)) for name in given}
    return rule(*map(found.get, op.inputs), **{k: attrs[k] for k in attrs if k not in op.inputs})


def spans_of(arrays: Inputs) -> Spans:
    integers = {name: x for name, x in arrays.items() if x.dtype.kind in "iu" and x.size}
    return {name: (int(x.min()), int(x.max())) for name, x in integers.items()}


def pointwise(
    shape: Callable[..., Shape] = elementwise, **traits: Any
) -> Callable[[Formula], Formula]:
    return op(shape, pointwise=True, cut=by_element, **traits)


def op(
    shape: Callable[..., Shape], name: str = "", doc: str = "", **traits: Any
) -> Callable[[Formula], Formula]:
    """Registers a formula, by default under its own name and docstring."""

    def register(formula: Formula) -> Formula:
        key, formula.__doc__ = name or formula.__name__, doc or formula.__doc__
        OPS[key] = Op(key, formula, shape, **traits)
        return formula

    return register
