"""Turns pydantic's errors into `file:line: cause`."""

import re
from typing import Any

from pydantic import ValidationError

from ampcheck._errors import InputError, shortened, unknown
from ampcheck._spec.document import Document
from ampcheck._spec.schema import KeyProblem

_MOST_SHOWN = 10
_WANTED = {
    "int": "a whole number",
    "float": "a number",
    "finite": "a finite number",
    "bool": "true or false",
    "string": "text",
    "list": "a list in square brackets",
    "tuple": "a list in square brackets",
    "dict": "a mapping of keys to values",
    "model": "a mapping of keys to values",
}


def as_input_error(error: ValidationError, document: Document) -> InputError:
    problems = []
    for each in error.errors():
        cause = each.get("ctx", {}).get("error")
        where = (*each["loc"], cause.key) if isinstance(cause, KeyProblem) else each["loc"]
        key = next((str(part) for part in reversed(where) if isinstance(part, str)), "a spec")
        problems.append(str(document.error(where, cause_of(dict(each), key))))
    lines = list(dict.fromkeys(problems))
    more = [f"... and {len(lines) - _MOST_SHOWN} more"] if len(lines) > _MOST_SHOWN else []
    return InputError("\n".join(lines[:_MOST_SHOWN] + more))


def cause_of(error: dict[str, Any], key: str) -> str:
    kind, given, context = error["type"], error["input"], error.get("ctx", {})
    if kind == "value_error":
        return str(context["error"])
    if kind == "missing":
        return f"{key} needs two numbers" if isinstance(given, list) else f"{key} is missing"
    if kind == "too_short":
        return f"{key} must not be empty"
    if kind == "too_long":
        return f"{key} has {context['actual_length']} entries; the limit is {context['max_length']}"
    if kind == "literal_error":
        return unknown(key, str(given), re.findall(r"'([^']*)'", context["expected"]))
    if wanted := _WANTED.get(kind.partition("_")[0]):
        return f"{key} must be {wanted}, not {shown(given)}"
    return f"{key}: {error['msg'].removeprefix('Input ')}, not {shown(given)}"


def shown(value: Any) -> str:
    if isinstance(value, dict | list):
        return "a mapping" if isinstance(value, dict) else "a list"
    return "null" if value is None else repr(shortened(str(value)))
