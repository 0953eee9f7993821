"""Other values for the arguments that are no tensors, and tensors that may be left out or added."""

import enum
import inspect
import re
import typing
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ampcheck._search.subject import Input, Scalar, Subject, Trace, is_same

_MOST_VALUES = 6
# The words that PyTorch's functions take. A reference's last `else` may stand for one.
_FAMILIES = (
    ("mean", "sum", "none", "batchmean"),
    ("none", "tanh"),
    ("sum", "mean", "amax", "amin", "prod", "max"),
    ("nearest", "bilinear", "bicubic", "linear"),
    ("constant", "zeros", "reflect", "replicate", "circular", "border"),
    ("floor", "trunc"),
    ("same", "valid"),
)
_FLOAT = re.compile(r"scale$|cap$|eps|temperature|limit|clip|clamp|threshold")
_COUNT = re.compile(r"(^|_|top)k$")
_INTEGER = re.compile(r"window|top_?k$")


def scalar_of(value: Any, parameter: inspect.Parameter | None) -> Scalar:
    annotation = (
        "" if not parameter or parameter.annotation is parameter.empty else parameter.annotation
    )
    choices = list(type(value)) if isinstance(value, enum.Enum) else list(_literals(annotation))
    return Scalar(value, choices=choices, annotation=str(annotation))


def _literals(annotation: Any) -> Iterator[Any]:
    if isinstance(annotation, str):  # as under `from __future__ import annotations`
        yield from annotation.replace('"', "'").split("'")[1::2]
    for each in typing.get_args(annotation):
        yield from [each] if typing.get_origin(annotation) is typing.Literal else _literals(each)


def telling(
    candidates: Iterable[Any], run: Callable[[Any], Trace | None], usual: Trace
) -> list[Any]:
    """Those that the reference takes, each with another result.

    A value that changes nothing is a hint to the kernel, and may be a false one.
    """
    seen, found = [usual], []
    for value in candidates:
        if (result := run(value)) and not any(is_same(result, each) for each in seen):
            seen.append(result)
            found.append(value)
        if len(found) == _MOST_VALUES:
            break
    return found


def candidates_for(subject: Subject, name: str) -> list[Any]:
    """Other values for an option, the likeliest to show a bug first."""
    scalar = subject.scalars[name]
    found = dict.fromkeys(scalar.choices or _candidates(subject, name, scalar))
    return [value for value in found if value != scalar.value]


def _candidates(subject: Subject, name: str, scalar: Scalar) -> Iterable[Any]:
    value, annotation = scalar.value, scalar.annotation
    if isinstance(value, str):
        return _words(subject, name, value)
    if value is None and "Tensor" in annotation:
        return []
    if isinstance(value, bool) or (value is None and "bool" in annotation):
        return [True, False]
    if value is None and ("float" in annotation or _FLOAT.search(name)):
        return [0.75, 8.0]
    if value is None:
        return _integers_for_none(subject, name, "int" in annotation or bool(_INTEGER.search(name)))
    if not isinstance(value, int | float):
        return []
    tested = _compared_with(subject, name, value)
    if isinstance(value, float) or "float" in annotation:
        return _floats(value, tested)
    if re.fullmatch(r"(.*[._])?(dim|axis)", name) and value < 8:  # a `head_dim` is a size
        return [0, -1, 1, -2]
    found = _integers(value, [x for x in tested if type(x) is int], subject.boundaries, name)
    # As when a top-k takes all there is.
    widths = [x.shape[-1] for x in [*subject.arrays.values()][:1] if x.ndim and _COUNT.search(name)]
    return [*found[:2], *widths, *subject.equalities, *found[2:]]


def _integers_for_none(subject: Subject, name: str, is_known: bool) -> list[int]:
    """Where the reference takes a whole number, but no fraction and no list, it wants no tensor."""
    first = [*subject.arrays.values()][:1]
    halves = [x.shape[-1] // 2 for x in first if x.ndim and x.shape[-1] > 3]

    def takes(value: Any) -> bool:
        return bool(subject.run(Input(subject.arrays, {name: value})))

    if is_known:
        return [5, 1, *halves, 40]
    number = None if re.search("seed|device", name) else next(filter(takes, [*halves, 5]), None)
    return [*halves, 5, 8, 1] if number and not (takes(number + 0.5) or takes([number])) else []


def _floats(value: float, tested: list[float]) -> list[float]:
    if 0 < abs(value) < 1e-3:  # a large eps shows where it is added
        return [0.25, *map(float, tested)]
    other = 0.75 * value if abs(value) <= 1 else value / 8 + 1
    # A kernel may have a short cut for 0 or 1.
    return [other or 0.25, *map(float, tested), 0.0 if value == 1 else 1.0, *[4.0] * (value == 1)]


def _integers(value: int, tested: list[int], boundaries: Sequence[int], name: str) -> list[int]:
    if value <= 0:
        return [5, 1, *tested, *[-3] * bool(re.search("diag|shift", name)), 40]
    if value in boundaries and len(boundaries) > 2:  # the kernel may list the sizes that it has
        return [max(boundaries), min(boundaries), *tested, *boundaries, value + 1]
    if value >= 8 and value.bit_count() == 1:
        return [value // 4, value + 1, 2 * value, 4 * value, *tested, 1, value // 2]
    return [value + 1, 1, *tested, value - 1 or 3, 2 * value, *(x + 1 for x in boundaries[:1]), 33]


def _words(subject: Subject, name: str, value: str) -> Iterator[str]:
    """Those in the reference's code that it tells from any other, and then PyTorch's."""

    def run(word: str) -> Trace | None:
        return subject.run(Input(subject.arrays, {name: word}))

    otherwise = run("no such word")
    yield from (
        x for x in list(subject.words)[:32] if not (otherwise and is_same(run(x), otherwise))
    )
    families = [each for each in _FAMILIES if value in each]
    # An `else` takes any word, so then only the family that the code knows best counts.
    families.sort(key=lambda each: -len(set(each) & set(subject.words)))
    yield from (word for each in families[: 1 if otherwise else None] for word in each)


def _compared_with(subject: Subject, name: str, value: float) -> list[float]:
    """The numbers that the reference's Python code compares this argument with."""
    found: list[float] = []

    def noting(method: str) -> Any:
        def compare(self: Any, *other: Any) -> Any:
            found.extend(x for x in other or (0,) if type(x) in (int, float))
            return getattr(type(value), method)(self, *other)

        return compare

    methods = {f"__{x}__": noting(f"__{x}__") for x in ("eq", "ne", "lt", "le", "gt", "ge", "bool")}
    spy = type("Spy", (type(value),), methods | {"__hash__": type(value).__hash__})
    subject.run(Input(subject.arrays, {name: spy(value)}))
    return found


def can_be_left_out(subject: Subject, trace: Trace, name: str) -> bool:
    rest = {other: x for other, x in subject.arrays.items() if other != name}
    result = subject.run(Input(rest, {name: None})) if rest else None
    if not result or is_same(result, trace):
        return False
    # As an index, None adds an axis.
    pairs = ((x, trace.outputs.get(key, x)) for key, x in result.outputs.items())
    return all(new.shape == old.shape for new, old in pairs)
