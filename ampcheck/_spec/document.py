"""Reads YAML into dicts, lists and text, and remembers the line of everything.

Scalars other than null stay text. The schema knows where it wants a number, so `1e-3` is one there,
while a case named `no`, `007` or `1e3` keeps its name.
"""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from ampcheck._errors import InputError, KeyProblem, shortened, shown_path, unknown
from ampcheck._spec import limits

KeyPath = Sequence[str | int]

_NULLS = {"", "~", "null", "Null", "NULL", "None"}
_TOO_DEEP = f"nested deeper than the limit of {limits.NESTING} levels"
_PARSER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
AnyModel = TypeVar("AnyModel", bound=BaseModel)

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


@dataclass
class _Node:
    value: "str | list[_Node] | dict[str, _Node] | None"
    line: int
    size: int = 1  # values in it, with aliases expanded
    depth: int = 0

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: node.plain() for key, node in self.value.items()}
        return [node.plain() for node in self.value] if isinstance(self.value, list) else self.value


class Document:
    def __init__(self, path: Path, room: int = 1) -> None:
        """Reads the file. `room` multiplies the limits on size, for one about many specs."""
        self.path = path
        self._most_values, most_bytes = room * limits.VALUES, room * limits.FILE_BYTES
        self._anchors: dict[str, _Node] = {}
        self._values_read = 0
        try:
            with path.open("rb") as file:
                content = file.read(most_bytes + 1)
        except OSError as error:
            raise InputError(f"{shown_path(path)}: {error.strerror}") from None
        if len(content) > most_bytes:
            raise self._error_at(1, f"the file is over the limit of {most_bytes >> 20} MiB")
        self._root = self._parse(content)
        self.data = self._root.plain()

    def validated(self, model: type[AnyModel]) -> AnyModel:
        """The document as this model. Its mistakes are reported together."""
        try:
            return model.model_validate(self.data)
        except ValidationError as error:
            errors, problems = error.errors(), []
        for each in errors:
            where = (*each["loc"], *getattr(each.get("ctx", {}).get("error"), "where", ()))
            key = next((str(part) for part in reversed(where) if isinstance(part, str)), "a spec")
            problems.append(str(self.error(where, cause_of(dict(each), key))))
        lines = list(dict.fromkeys(problems))
        more = [f"... and {len(lines) - _MOST_SHOWN} more"] if len(lines) > _MOST_SHOWN else []
        raise InputError("\n".join(lines[:_MOST_SHOWN] + more))

    def line(self, where: KeyPath) -> int:
        """The line of the value at `where`, or of as much of that path as exists."""
        node: Any = self._root
        for key in where:
            with contextlib.suppress(LookupError, TypeError):
                node = node.value[key] if not isinstance(node.value, str) else node
        return int(node.line)

    @contextlib.contextmanager
    def with_lines(self) -> Iterator[None]:
        """A context whose mistakes are given the file and line of their keys."""
        try:
            yield
        except KeyProblem as problem:
            raise self.error(problem.where, str(problem)) from None

    def error(self, where: KeyPath, message: str) -> InputError:
        return self._error_at(self.line(where), message)

    def _error_at(self, line: int, message: str) -> InputError:
        return InputError(f"{shown_path(self.path)}:{line}: {message}")

    def _parse(self, content: bytes) -> _Node:
        roots = []
        try:
            events = yaml.parse(content, _PARSER)
            for event in events:
                if isinstance(event, yaml.DocumentStartEvent):
                    roots.append(self._node(next(events), events, 0))
        except yaml.reader.ReaderError as error:
            line = content.count(b"\n", 0, error.position) + 1
            message = f"unreadable text ({error.reason}). Save the file as UTF-8."
            raise self._error_at(line, message) from None
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error, content) from None
        roots = [root for root in roots if root.value is not None]
        if len(roots) > 1:
            raise self._error_at(roots[1].line, "a second YAML document. Keep one spec per file.")
        if not roots:
            raise self._error_at(1, "the file is empty")
        return roots[0]

    def _syntax_error(self, error: yaml.MarkedYAMLError, content: bytes) -> InputError:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        if "nesting depth" in str(error.problem):  # the parser reads ahead of our own count
            return self._error_at(line, _TOO_DEEP)
        message = f"not valid YAML: {error.problem}"
        if error.context and error.context_mark:
            message += f" ({error.context}, from line {error.context_mark.line + 1})"
        nearby = b"".join(content.splitlines()[max(line - 2, 0) : line])
        if b"\t" in nearby:
            message += ". Indent with spaces, not tabs."
        if "\N{NO-BREAK SPACE}".encode() in nearby:
            message += ". There is a no-break space here or on the line above: retype it."
        return self._error_at(line, message)

    def _node(self, event: Any, events: Iterator[Any], level: int) -> _Node:
        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error_at(line, f"*{event.anchor} refers to no finished anchor above it")
            node = self._anchors[event.anchor]
            self._count(node.size, level + node.depth, line)
            return node
        self._count(1, level, line)
        if event.tag and not event.tag.removeprefix("tag:yaml.org,2002:").isalpha():
            raise self._error_at(line, f"the tag {shortened(event.tag)!r} has no meaning in a spec")
        if isinstance(event, yaml.ScalarEvent):
            is_null = not event.style and event.value in _NULLS
            node = _Node(None if is_null else event.value, line)
        else:
            children = []
            while not isinstance(child := next(events), yaml.CollectionEndEvent):
                children.append(self._node(child, events, level + 1))
            is_mapping = isinstance(event, yaml.MappingStartEvent)
            node = _Node(self._mapping(children) if is_mapping else children, line)
            node.size += sum(each.size for each in children)
            node.depth = 1 + max((each.depth for each in children), default=0)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _count(self, values: int, depth: int, line: int) -> None:
        self._values_read += values
        if depth > limits.NESTING:
            raise self._error_at(line, _TOO_DEEP)
        if self._values_read > self._most_values:
            message = f"over the limit of {self._most_values:,} values, with aliases expanded"
            raise self._error_at(line, message)

    def _mapping(self, children: list[_Node]) -> dict[str, _Node]:
        own: dict[str, _Node] = {}
        merged: dict[str, _Node] = {}
        for key, node in zip(children[::2], children[1::2], strict=True):
            if not isinstance(key.value, str):
                raise self._error_at(key.line, "a key must be a word")
            if key.value in own:
                first = own[key.value].line
                message = f"duplicate key {shortened(key.value)!r}, first used on line {first}"
                raise self._error_at(key.line, message)
            if key.value != "<<":
                own[key.value] = _Node(node.value, key.line, node.size, node.depth)
                continue
            for source in node.value if isinstance(node.value, list) else [node]:
                if not isinstance(source.value, dict):
                    raise self._error_at(key.line, "<< merges mappings only")
                merged = source.value | merged
        return merged | own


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
        return f"{key} must be {wanted}, not {_shown(given)}"
    return f"{key}: {error['msg'].removeprefix('Input ')}, not {_shown(given)}"


def _shown(value: Any) -> str:
    if isinstance(value, dict | list):
        return "a mapping" if isinstance(value, dict) else "a list"
    return "null" if value is None else repr(shortened(str(value)))
