"""Scalar types that read YAML text as people type it."""

import contextlib
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, PlainValidator, WithJsonSchema

from ampcheck._errors import printable, shortened, unknown
from ampcheck._formats import FORMATS, SPELLINGS
from ampcheck._places import place_name

_NON_FLOAT_DTYPES = ("bool", "int8", "int16", "int32", "int64", "uint8")
_DOTTED_SPECIAL = re.compile(r"([-+]?)\.(inf|nan)", re.IGNORECASE)


def number(value: Any) -> Any:
    """An int or a float if the text spells one; anything else as it is."""
    if not isinstance(value, str) or len(value) > 400:
        return value
    text = _DOTTED_SPECIAL.sub(r"\1\2", value)
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return value


def guess_type(value: Any) -> Any:
    """What an attribute's text most likely means, where no annotation says."""
    if isinstance(value, list):
        return tuple(map(guess_type, value))
    if isinstance(value, str) and value.lower() in ("true", "false"):
        return value.lower() == "true"
    return number(value)


def as_list(value: Any) -> Any:
    """Takes `dtypes: bf16` for `dtypes: [bf16]`."""
    return [value] if isinstance(value, str) and not value.startswith("(") else value


def dtype_name(text: str, others: tuple[str, ...] = ()) -> str:
    """Our name for a float format, or one of `others`."""
    spelling = text.strip().lower().rpartition(".")[2]  # torch.float16, np.float16
    if spelling not in (*SPELLINGS, *others):
        raise ValueError(unknown("dtype", text, [*FORMATS, *others]))
    return spelling if spelling in others else SPELLINGS[spelling].name


def _name(text: str) -> str:
    if not text.strip() or "\n" in text or printable(text) != text or len(text) > 200:
        raise ValueError(f"{shortened(text)!r} is no name: use 1 to 200 printable characters")
    return text


def _real(value: Any) -> Any:
    truth = guess_type(value) if isinstance(value, str) else None
    return float(truth) if isinstance(truth, bool) else number(value)


def _word_or_whole(*words: str) -> PlainValidator:
    def validate(value: Any) -> Any:
        whole = number(value)
        if isinstance(whole, int) or (isinstance(whole, float) and whole.is_integer()):
            return int(whole)
        if value in words:
            return value
        choices = f"{', '.join(words[:-1])} or {words[-1]}"
        raise ValueError(f"{shortened(str(value))!r} must be a whole number, or {choices}")

    return PlainValidator(validate, json_schema_input_type=int | Literal[words])


# Editors read YAML 1.2 or 1.1, to which nan, inf and perhaps 1e-3 are strings.
_NUMBER_TEXT = r"^[-+]?(\.?([iI]nf|INF|[nN]a[nN]|NAN)|[0-9_.]+([eE][-+]?[0-9]+)?)$"
_NUMBER_SCHEMA = {"anyOf": [{"type": "number"}, {"type": "string", "pattern": _NUMBER_TEXT}]}

Real = Annotated[float, BeforeValidator(number), WithJsonSchema(_NUMBER_SCHEMA)]
# A tensor's element: a number, or true or false for a mask.
Element = Annotated[
    float,
    BeforeValidator(_real),
    WithJsonSchema({"anyOf": [*_NUMBER_SCHEMA["anyOf"], {"type": "boolean"}]}),
]
Whole = Annotated[int, BeforeValidator(number)]
Size = Annotated[int | Literal["batch", "length"], _word_or_whole("batch", "length")]
Position = Annotated[
    int | Literal["first", "middle", "last"], _word_or_whole("first", "middle", "last")
]
Name = Annotated[str, AfterValidator(_name), WithJsonSchema({"type": ["string", "number"]})]
Place = Annotated[str, AfterValidator(place_name)]
Dtype = Annotated[
    str,
    AfterValidator(dtype_name),
    WithJsonSchema({"type": "string", "examples": list(FORMATS)}),
]
InputDtype = Annotated[
    str,
    AfterValidator(lambda text: dtype_name(text, _NON_FLOAT_DTYPES)),
    WithJsonSchema({"type": "string", "examples": [*FORMATS, *_NON_FLOAT_DTYPES]}),
]
