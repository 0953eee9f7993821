"""The numbers, flags and words of a call, and where each lies."""

import contextlib
import dis
import enum
import inspect
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch

from ampcheck._compare.holders import Holder
from ampcheck._compare.reach import Place, Reach
from ampcheck._search.options import scalar_of
from ampcheck._search.subject import Scalar

# The number of a holder, a key in it, and the positions in the tuples that lie there.
Address = tuple[int, tuple[Any, ...]]


@dataclass(frozen=True)
class Numbers:
    """Those of one side, in a form that can be sent to another process."""

    attributes: dict[str, tuple[Address, Any]]  # of its modules, that its code may read
    unread: dict[str, tuple[Address, float]]  # the floats among them that it does not
    fields: set[str]  # the names of all that its modules hold
    keywords: list[str]  # the parameters that it takes by name
    variables: list[float]  # in its closures and globals, and in the code of a lambda
    literals: list[float]  # in the rest of its code, the nearest first
    equalities: list[int]  # that its code tests for with == or `in`
    flattens: bool  # whether it merges leading axes

    @classmethod
    def of(cls, reach: Reach) -> "Numbers":
        numbers, attributes, unread = _numbered(reach), {}, {}
        variables: list[Any] = []
        modules = (x.owner for x in reach.holders if isinstance(x.owner, torch.nn.Module))
        fields = {name for each in modules for name in dir(each) if not hasattr(type(each), name)}
        for place, value in reach.scalars:
            _, keys = address = _address(place, numbers)
            owner = place.through[-len(keys)].owner
            if isinstance(owner, torch.nn.Module):
                home = getattr(inspect.getattr_static(owner, "forward"), "__module__", "")
                is_read = keys[0] in reach.names or home.startswith("torch.")
                if is_read and keys[0] != "training" and not keys[0].startswith("_"):
                    attributes[reach.label(place)] = address, value
                elif type(value) is float:
                    unread[reach.label(place)] = address, value
            elif type(value) in (int, float) and not place.in_arguments:
                variables.append(value)
        keywords = [name for name, x in _parameters(reach.function).items() if _is_named(x)]
        literals: list[Any] = []
        for code in reach.code:
            (variables if code.co_name == "<lambda>" else literals).extend(literals_in(code))
        own = [[x for x in each if type(x) in (int, float)] for each in (variables, literals)]
        equalities = list(dict.fromkeys(x for code in reach.code for x in _equalities(code)))
        flattens = any(map(_flattens, reach.code))
        return cls(attributes, unread, fields, keywords, own[0], own[1], equalities, flattens)

    def attributes_beside(self, reference: "Numbers") -> dict[str, tuple[Address, Any]]:
        """With those that a kernel has forgotten to read, unless it may have derived something."""
        own = reference.attributes
        if not (self.fields <= reference.fields and self.attributes.keys() <= own.keys()):
            return self.attributes
        equal = {name: x for name, x in self.unread.items() if name in own and own[name][1] == x[1]}
        return self.attributes | {n: x for n, x in equal.items() if x[1] not in self.variables}


def literals_in(value: Any) -> Iterator[Any]:
    """The constants in a function's code."""
    if isinstance(value, CodeType):
        yield from literals_in(value.co_consts)
    elif isinstance(value, tuple | frozenset):
        parts = value if isinstance(value, tuple) else sorted(value, key=str)
        yield from (x for part in parts for x in literals_in(part))
    else:
        yield value


def _equalities(code: CodeType) -> Iterator[int]:
    """Those below 5 are left out, since they are mostly ranks."""
    if not any(type(x) is int and x > 4 for x in literals_in(code)):
        return
    for load, test in itertools.pairwise(dis.get_instructions(code)):
        is_test = test.argval in ("==", "!=") or test.opname == "CONTAINS_OP"
        if is_test and load.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            yield from (x for x in literals_in(load.argval) if type(x) is int and 4 < x <= 2**17)


def _flattens(code: CodeType) -> bool:
    """Whether it has a call such as `x.view(-1, n)`."""
    if not {"view", "reshape"} & {*code.co_names}:
        return False
    pairs = itertools.pairwise(each.argval for each in dis.get_instructions(code))
    return any(name in ("view", "reshape") and first == -1 for name, first in pairs)


@dataclass(frozen=True)
class Settable:
    """What the search may set, and where that lies for the reference and for the kernel."""

    scalars: dict[str, Scalar]
    addresses: dict[str, tuple[Address | None, Address | None]]  # also of tensors that may be None

    @classmethod
    def of(cls, reference: Reach, kernel: Numbers) -> "Settable":
        found, numbers, whole = cls({}, {}), _numbered(reference), Numbers.of(reference)
        own, attributes = whole.attributes, kernel.attributes_beside(whole)
        parameters = _parameters(reference.function)
        for place, value in reference.scalars:
            if place.is_argument:
                name, address = reference.label(place), _address(place, numbers)
                found.scalars[name] = scalar_of(value, parameters.get(name))
                found.addresses[name] = address, address
        repeated = {id(x) for _, x in reference.repeats}
        for name, each in reference.tensors.items():
            if (
                each.place.is_argument
                and len(each.place.labels) == 1
                and id(each.tensor) not in repeated
            ):
                found.addresses[name] = (_address(each.place, numbers),) * 2
        keywords = next(
            n for holder, n in numbers.items() if holder.owner is reference.call["kwargs"]
        )
        given = {*list(parameters)[: len(reference.call["args"])], *reference.call["kwargs"]}
        for name, parameter in parameters.items():
            is_left = _is_named(parameter) and name not in given and name in kernel.keywords
            if is_left and _is_scalar(parameter.default):
                found.scalars[name] = scalar_of(parameter.default, parameter)
                found.addresses[name] = ((keywords, (name,)),) * 2
        for label in own | attributes:
            ours, theirs = own.get(label), attributes.get(label)
            is_both = bool(ours and theirs and ours[1] == theirs[1])
            is_top = label.partition(".")[2].isdecimal() or "." not in label
            name = f"self.{label}" if label in found.scalars else label
            if ours:
                found.scalars[name] = Scalar(ours[1], is_both and is_top, False, is_both)
                found.addresses[name] = ours[0], theirs[0] if theirs and is_both else None
            if theirs and not is_both:
                found.scalars[f"kernel.{label}"] = Scalar(theirs[1], False, False, True)
                found.addresses[f"kernel.{label}"] = None, theirs[0]
        return found


def _numbered(reach: Reach) -> dict[Holder, int]:
    return {holder: number for number, holder in enumerate(reach.holders)}


def _address(place: Place, numbers: Mapping[Holder, int]) -> Address:
    depth = next(n for n, x in enumerate(place.through[::-1], 1) if not isinstance(x.owner, tuple))
    return numbers[place.through[-depth]], place.keys[-depth:]


def _parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    with contextlib.suppress(ValueError, TypeError):  # PyTorch's own functions have no signature
        return inspect.signature(getattr(function, "forward", function)).parameters
    return {}


def _is_named(parameter: inspect.Parameter) -> bool:
    return parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, bool | int | float | str | enum.Enum | None)
