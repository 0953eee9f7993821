"""The spec format. The JSON Schema for editors is made from these models."""

import itertools
import math
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    create_model,
    model_validator,
)

from ampcheck._errors import KeyProblem, require, unknown
from ampcheck._formats import FORMATS, SPELLINGS
from ampcheck._spec import limits
from ampcheck._spec.scalars import (
    Dtype,
    Element,
    InputDtype,
    Name,
    Place,
    Position,
    Real,
    Size,
    Whole,
    as_list,
    number,
)
from ampcheck._tensors import OUT

FORMAT = 1
SOURCES = ("uniform", "normal", "constant", "values", "integers", "exhaustive", "file", "quantiles")


def _many(item: Any) -> Any:
    """A list, or one item that stands for a list of one."""
    return BeforeValidator(as_list, json_schema_input_type=list[item] | item)


def _key(description: str, default: Any = None, **limits: Any) -> Any:
    """A key that may be left out, with the description that editors show."""
    return Field(default, description=description, **limits)


class Model(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        data = cls._normalise_keys(data)
        for key, value in data.items():
            if key not in cls.model_fields:
                raise KeyProblem(unknown_key(key, list(cls.model_fields)), key)
            require(value is not None, key, f"{key} has no value")
        return data

    @classmethod
    def _normalise_keys(cls, data: dict[str, Any]) -> dict[str, Any]:
        return data


def unknown_key(key: str, known: list[str]) -> str:
    if key.endswith(")"):
        return "a list is written in square brackets: [2, 3], not (2, 3)"
    if ":" in key:
        return f"a space must follow the colon in {key!r}"
    if not isinstance(number(key), str):
        return f"stray number {key}: write decimals with a point, and lists in square brackets"
    return unknown("key", key, known)


class Limit(Model):
    """`noise`, `ulp`, or `atol` and `rtol`: |got - expected| <= atol + rtol * |expected|."""

    noise: Real | None = None
    ulp: Real | None = None
    atol: Real | None = None
    rtol: Real | None = None

    @model_validator(mode="after")
    def _validate(self) -> Self:
        given = self.model_dump(exclude_none=True)
        if not given or (given.keys() & {"ulp", "noise"} and len(given) > 1):
            raise ValueError("give either noise, or ulp, or atol and rtol")
        if self.noise is not None and self.noise < 1:
            raise KeyProblem("noise must be at least 1, which is that of one rounding", "noise")
        for key, value in given.items():
            require(0 <= value < math.inf, key, f"{key} must be finite and not negative")
        return self


Tolerance = Literal["auto", "exact"] | Limit


def _tolerance(value: Any) -> Any:
    if isinstance(value, dict):
        return Limit.model_validate(value)
    if not isinstance(value, str) or not isinstance(number(value), str):
        raise ValueError("a tolerance is auto, exact, {noise: N}, {ulp: N} or {atol: A, rtol: R}")
    if value.lower() not in ("auto", "exact"):
        raise ValueError(unknown("tolerance", value, ["auto", "exact"]))
    return value.lower()


_Tolerance = Annotated[Tolerance, PlainValidator(_tolerance, json_schema_input_type=Tolerance)]


class Directions(Model):
    forward: _Tolerance | None = _key("For the outputs.")
    grad: _Tolerance | None = _key("For the gradients.")


_BY_DTYPE: dict[str, Any] = dict.fromkeys(FORMATS, (Directions | None, None))


class Tolerances(create_model("ByDtype", __base__=Directions, **_BY_DTYPE)):  # type: ignore[misc]
    """`auto` derives the budgets. Anything else replaces them: within it pass, beyond it fail."""

    @classmethod
    def _normalise_keys(cls, data: dict[str, Any]) -> dict[str, Any]:
        normalised: dict[str, Any] = {}
        for key, value in data.items():
            name = SPELLINGS[key.lower()].name if key.lower() in SPELLINGS else key
            if name in normalised:
                raise KeyProblem(f"duplicate key: {key} is {name}, which is given already", key)
            if name in Limit.model_fields:
                raise KeyProblem(f"say what {key} is for: forward: {{{key}: ...}} or grad", key)
            normalised[name] = value
        return normalised

    def lookup(self, dtype: str, direction: str) -> Tolerance | None:
        for_dtype: Tolerance | None = getattr(getattr(self, dtype), direction, None)
        return for_dtype or getattr(self, direction)


def _flat(value: Any) -> Any:
    """The leaves of nested lists, in row-major order."""
    if not isinstance(value, list):
        return [value]
    return [leaf for item in value for leaf in _flat(item)]


def _nesting(value: Any) -> list[int]:
    if not isinstance(value, list):
        return []
    inner = [_nesting(item) for item in value]
    if any(each != inner[0] for each in inner):
        raise KeyProblem("the nested lists of values differ in length", "values")
    return [len(value), *(inner[0] if inner else [])]


_Nested = Annotated[list[Element] | None, BeforeValidator(_flat, json_schema_input_type=list[Any])]
_Words = Annotated[list[str], _many(str)]
_Counts = Annotated[list[Annotated[Whole, Field(ge=0, le=2**40)]], _many(Whole)]
_Length = Annotated[Whole, Field(ge=1, le=2**40)]


class Hide(Model):
    """Positions on the last axis that a mask hides. The axis before it holds the queries."""

    left: _Counts = _key("Padding at the start: one count, or one for each row of axis 0.", [])
    right: _Counts = _key("At the end.", [])
    causal: bool = _key("Later keys. Aligned at the bottom right.", False)
    window: _Length | None = _key("Keys this far away, or further.")
    documents: Annotated[list[_Length], _many(Whole)] = _key(
        "The lengths of packed documents, which do not see each other.", []
    )
    fill: Element | None = _key("Default: -inf, false or 0.")

    @model_validator(mode="after")
    def _validate(self) -> Self:
        if not (self.left or self.right or self.causal or self.window or self.documents):
            raise ValueError("hide needs left, right, causal, window or documents")
        return self


class Scaled(Model):
    """A slice of one axis, multiplied by a factor."""

    by: Real = Field(allow_inf_nan=False)
    axis: Whole = -1
    start: Whole | None = None
    stop: Whole | None = None
    step: _Length = 1

    @property
    def span(self) -> slice:
        return slice(self.start, self.stop, self.step)


class Values(Model):
    """Where a tensor's values come from. With no source named, they are normal: [0, 1]."""

    uniform: tuple[Real, Real] | None = _key("[low, high]")
    normal: tuple[Real, Real] | None = _key("[mean, standard deviation]")
    constant: Element | None = None
    values: _Nested = _key("Repeated to fill the shape.")
    integers: tuple[Size, Size] | None = _key("[low, high], high excluded")
    exhaustive: bool = _key("Every bit pattern of the dtype.", False)
    quiet_nans: bool = _key("With exhaustive: no signalling NaNs.", False)
    shuffle: bool = _key("Put the values in a random order.", False)
    file: str | None = _key("A .npy file, relative to the spec.")
    quantiles: list[Real] | None = _key("Ascending; each stands for an equal share.", min_length=1)
    special: Annotated[list[Real], _many(Real)] = _key("Planted among the others.", [])
    special_at: Annotated[list[Position], _many(Position)] = _key(
        "The flat position of each special value; random if left out.", []
    )
    scaled: Scaled | None = _key("Outlier channels, or rows of zeros.")
    hide: Hide | None = _key("Padding, a window or packed documents.")

    @property
    def source(self) -> str:
        return next(iter(self._sources), "normal")

    @property
    def _sources(self) -> list[str]:
        values = {key: getattr(self, key) for key in SOURCES}
        return [key for key, value in values.items() if value is not None and value is not False]

    @model_validator(mode="after")
    def _validate(self) -> Self:
        if len(sources := self._sources) > 1:
            raise KeyProblem(f"give one source of values, not {' and '.join(sources)}", sources[1])
        if self.uniform and not 0 <= self.uniform[1] - self.uniform[0] < math.inf:
            raise KeyProblem("uniform is [low, high], both finite, with low <= high", "uniform")
        if self.normal and not (math.isfinite(sum(self.normal)) and self.normal[1] >= 0):
            raise KeyProblem("normal is [mean, std], both finite, with std >= 0", "normal")
        if self.quantiles and not all(a <= b for a, b in itertools.pairwise(self.quantiles)):
            raise KeyProblem("quantiles must ascend, and hold no nan", "quantiles")
        if self.special_at and len(self.special_at) != len(self.special):
            raise KeyProblem("special_at needs one position for each special value", "special_at")
        return self


AnyValues = TypeVar("AnyValues", bound=Values)
InputLayout = Literal[
    "contiguous",
    "transposed",
    "strided",
    "channels_last",
    "offset",
    "sliced",
    "permuted",
    "huge_stride",
]


class Cotangent(Values):
    """The gradient that flows into an output. An `expanded` one is one value, with stride 0."""

    layout: Literal[InputLayout, "expanded"] = "contiguous"

    @model_validator(mode="after")
    def _one_value_if_expanded(self) -> Self:
        keys = self.model_fields_set - {"layout", "constant", "uniform", "normal", "integers"}
        if self.values and len(self.values) == 1:
            keys -= {"values"}
        if self.layout == "expanded" and keys:
            raise KeyProblem("an expanded cotangent has one value: give it `constant`", min(keys))
        return self


class Input(Values):
    """An input tensor. `shape` may be left out beside `values`, `exhaustive` and `file`."""

    shape: Annotated[list[Size] | None, _many(Size)] = Field(default=None, max_length=limits.RANK)
    dtype: InputDtype | None = _key("If not the dtype under test.")
    layout: InputLayout = "contiguous"
    strides: Annotated[list[Whole] | None, _many(Whole)] = _key(
        "In elements, for a layout that has no name."
    )

    scalar: Real | None = _key("A Python float in place of a tensor.")

    @property
    def is_unset(self) -> bool:
        """Whether a case set may choose its values."""
        shaped = self.special or self.scaled or self.hide
        return not (self._sources or shaped or self.scalar is not None)

    @classmethod
    def _normalise_keys(cls, data: dict[str, Any]) -> dict[str, Any]:
        require("scalar" not in data or len(data) == 1, "scalar", "a scalar takes no other key")
        require(data.get("layout") != "expanded", "layout", "only a cotangent can be expanded")
        if "strides" in data and "layout" in data:
            raise KeyProblem("give layout or strides, not both", "strides")
        if "shape" not in data and data.get("values") is not None:
            return {**data, "shape": _nesting(data["values"])}
        return data


class Captured(Model):
    """Where `ampcheck capture` found the case."""

    calls: Whole = _key("How many calls the case stands for.", 1, ge=1)
    modules: Annotated[list[Name], _many(Name)] = _key(
        "What made them. The values are from the first.", []
    )
    statistics: _Words = _key(
        "The tensors that are drawn from statistics: not the model's data.", []
    )
    witness: bool = _key("false: the reference is the captured call itself, in float64.", True)
    partial: bool = _key("true: the capture missed a part of the script. No run is green.", False)


class CaseEntry(Model):
    name: Name | None = _key("Optional beside `sets`.")
    sets: _Words = _key("Case sets that fill in `batch`, `length` and the inputs' values.", [])
    inputs: dict[str, Input] = {}
    attrs: dict[str, Any] = {}
    sweep: dict[str, Annotated[list[Any], Field(min_length=1)]] = _key(
        "Attributes with several values each: one case per combination.", {}
    )
    search: bool = _key("Add cases with other sizes, indices and attributes.", False)
    cotangent: Cotangent = _key("The gradient that flows into each float output.", Cotangent())
    cotangents: dict[str, Cotangent | None] = _key(
        "The same by output. null: that output has no gradient.", {}
    )
    gradients: Annotated[list[str] | None, _many(str)] = _key(
        "The inputs whose gradients are audited. Default: all."
    )
    captured: Captured | None = None
    tolerance: Tolerances = Tolerances()
    dtypes: Annotated[list[Dtype] | None, _many(Dtype)] = _key(
        "Run this case in these dtypes only.", min_length=1
    )
    out_dtype: Annotated[
        dict[str, Dtype],
        BeforeValidator(
            lambda value: {OUT: value} if isinstance(value, str) else value,
            json_schema_input_type=dict[str, Dtype] | Dtype,
        ),
    ] = _key("The result's, if not the dtype under test; by name for several.", {})

    @model_validator(mode="after")
    def _named(self) -> Self:
        if self.name is None and not self.sets:
            raise ValueError("name is missing")
        return self


Property = Literal["deterministic", "batch_invariant"]


class SpecFile(Model):
    """An ampcheck spec: one op, and the cases to audit it on."""

    model_config = ConfigDict(
        title="ampcheck spec", json_schema_extra={"patternProperties": {"^(x-|[._])": {}}}
    )

    format: Whole = _key("The version of this format.", FORMAT)
    op: Name
    reference: str | None = _key("FILE.py:FUNC, your own op in plain NumPy.")
    torch_reference: str | None = _key("FILE.py:NAME, your own op in PyTorch.")
    mutates: _Words = _key("The inputs that the op changes in place.", [])
    kernel: str | None = _key("FILE.py:FUNC, audited in place of the op.")
    kernel_grad: str | None = _key("FILE.py:FUNC, the kernel's backward.")
    dtypes: Annotated[list[Dtype], _many(Dtype)] = Field(default=["fp16", "bf16"], min_length=1)
    require: Annotated[list[Property], _many(Property)] = _key(
        "What the kernel must be, besides accurate.", []
    )
    places: Annotated[list[Place], _many(str)] = Field(default=["cpu", "cuda"], min_length=1)
    tolerance: Tolerances = Tolerances()
    cases: list[CaseEntry] = Field(min_length=1)

    @classmethod
    def _normalise_keys(cls, data: dict[str, Any]) -> dict[str, Any]:
        version = number(data.get("format", FORMAT))
        if isinstance(version, int) and version > FORMAT:
            message = f"this spec has format {version}, newer than {FORMAT}. Upgrade ampcheck."
            raise KeyProblem(message, "format")
        if isinstance(version, int | float) and version != FORMAT:
            raise KeyProblem(f"there is no format {version}; write format: {FORMAT}", "format")
        if "reference" in data and "torch_reference" in data:
            raise KeyProblem("give reference or torch_reference, not both", "torch_reference")
        # Keys with these prefixes are ignored, so that users have a place for YAML anchors.
        return {key: value for key, value in data.items() if not key.startswith(("x-", ".", "_"))}


def json_schema() -> dict[str, Any]:
    draft = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return draft | SpecFile.model_json_schema()
