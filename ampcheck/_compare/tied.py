"""Tells when the code around a kernel may have been made for one length of a dimension.

A test that closes over its width is wrong at every other width, and the kernel is not to blame.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from ampcheck._compare.cases import Example
from ampcheck._compare.scalars import Numbers
from ampcheck._search.dimensions import Dimension


@dataclass(frozen=True)
class Tie:
    why: str
    # Whether it is real, given for half and for twice the length whether the kernel is wrong there.
    shows: Callable[[Iterable[bool]], bool]


def tie_of(dimension: Dimension, example: Example) -> Tie | None:
    match, scalars = example.match, example.match.settable.scalars
    lengths = set(dimension.lengths(dimension.units).values()) - {1}
    derived = {x for n in lengths for x in (n / 2, n**0.5, n**-0.5, 1 / n)} - {0.5, 1, 2}

    def holds(numbers: Iterable[Any]) -> bool:
        own = (x for x in numbers if type(x) in (int, float))
        return any(math.isclose(x, y) for x in own for y in lengths | derived)

    attributes = {
        n: x for n, x in scalars.items() if not (x.is_argument or (n, None) in dimension.sites)
    }
    has_own = any(
        n.startswith("kernel.") and type(x.value) in (int, float) for n, x in attributes.items()
    )
    has_weights = any(
        axis is not None and n not in example.arguments for n, axis in dimension.sites
    )
    if lengths & match.own_lengths or (has_weights and has_own):
        return Tie("the kernel has tensors or numbers of its own that were made for it", any)
    if holds([*match.numbers.variables, *(x.value for x in attributes.values() if x.is_kernels)]):
        return Tie("the code that calls the kernel has it in a variable", all)
    ours = Numbers.of(example.reference.reach)
    if holds([*ours.variables, *ours.literals, *(x.value for x in attributes.values())]):
        return Tie("the reference has a number that was made for it", all)
    return None
