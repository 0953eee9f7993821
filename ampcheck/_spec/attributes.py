"""A case's attributes: typed by the op's signature, and multiplied out by its sweep."""

import functools
import inspect
import itertools
import json
from collections.abc import Iterator
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ampcheck._errors import InputError, KeyProblem, require, require_known, within
from ampcheck._ops import Op
from ampcheck._ops.registry import DtypeName
from ampcheck._spec.document import KeyPath, cause_of
from ampcheck._spec.scalars import Dtype, guess_type
from ampcheck._spec.schema import CaseEntry, unknown_key

# Other libraries' names for our attributes, for the did-you-mean.
_SYNONYMS = {"dim": "axis", "ddof": "correction", "unbiased": "correction", "steps": "num"}
_SYNONYMS |= {"end": "stop", "epsilon": "eps", "is_causal": "causal"}
_adapter = functools.cache(TypeAdapter[Any])


def expand_sweep(
    entry: CaseEntry, op: Op
) -> Iterator[tuple[str, dict[str, Any], dict[str, KeyPath]]]:
    """Per combination of the sweep: the case's name, its attributes, and where each is written."""
    choices = {key: [_value(op, text, "attrs", key)] for key, text in entry.attrs.items()}
    for key, texts in entry.sweep.items():
        if key in choices:
            raise KeyProblem(f"{key} is in both attrs and sweep", "sweep", key)
        choices[key] = [_value(op, text, "sweep", key, index) for index, text in enumerate(texts)]
    defaults = {key: each.default for key, each in op.attrs.items() if key not in op.optional}
    for key, default in defaults.items():
        is_given = default is not inspect.Parameter.empty or key in choices
        require(is_given, "attrs", f"{op.name} needs the attribute {key!r}")
    for combination in itertools.product(*choices.values()):
        chosen = dict(zip(choices, combination, strict=True))
        attrs = defaults | {key: value for key, (value, _) in chosen.items()}
        label = ",".join(f"{key}={_label(attrs[key])}" for key in entry.sweep)
        name = f"{entry.name}:{label}" if label else str(entry.name)
        yield name, attrs, {key: where for key, (_, where) in chosen.items()}


def _value(op: Op, text: Any, section: str, key: str, *index: int) -> tuple[Any, KeyPath]:
    """An attribute's value, and where it is written."""
    where: KeyPath = (section, key, *index)
    with within(*where):
        if key not in op.attrs and (":" in key or key.endswith(")")):
            raise InputError(unknown_key(key, []))
        if key not in op.attrs and (ours := _SYNONYMS.get(key)) in op.attrs:
            raise InputError(f"unknown {op.name} attribute {key!r}. Did you mean {ours!r}?")
        require_known(f"{op.name} attribute", key, op.attrs)
        annotation, value = op.attrs[key].annotation, guess_type(text)
        is_typed = annotation is not inspect.Parameter.empty
        return converted(annotation, value, key, text) if is_typed else value, where


def converted(annotation: Any, value: Any, key: str, text: Any = None) -> Any:
    """An attribute's value in its annotated type. `text` is the value as a spec has it."""
    if annotation in (DtypeName, DtypeName | None) and value is not None:
        annotation, value = Dtype, getattr(value, "__name__", str(value))
    # Lax mode reads `yes` as true and 1e3 as 1000, but must not read `true` as an axis.
    items = value if isinstance(value, tuple) else (value,)
    strict = annotation is not bool and bool in map(type, items)
    try:
        return _adapter(annotation).validate_python(value, strict=strict)
    except ValidationError as error:
        # Of a flag that also takes words, the error about the words says more.
        first = max(error.errors(), key=lambda each: each["type"] == "literal_error")
        written = value if text is None else text
        raise InputError(cause_of(dict(first) | {"input": written}, key)) from None


def _label(value: Any) -> str:
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return json.dumps(value, separators=(",", ":")).strip('"')
