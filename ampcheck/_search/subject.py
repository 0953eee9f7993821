"""What the search knows of a call. Of the reference it knows only what running it shows."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ampcheck._formats import Array, Shape, format_of, widen
from ampcheck._search.domains import Domain

Site = tuple[str, int | None]  # an axis of a tensor, or with None an integer


@dataclass(frozen=True)
class Input:
    arrays: Mapping[str, Array]
    scalars: Mapping[str, Any] = field(default_factory=dict)  # those that are not the example's
    layouts: Mapping[str, str] = field(default_factory=dict)  # likewise

    @property
    def size(self) -> int:
        return sum(x.size for x in self.arrays.values())

    def but(self, name: str, values: Array) -> "Input":
        return replace(self, arrays={**self.arrays, name: values})


@dataclass(frozen=True)
class Trace:
    """One run of the reference."""

    outputs: Mapping[str, Array]  # with the inputs that it changes
    written: Collection[str] = ()
    # By the name of each function that it calls, the elements of its largest result.
    sizes: Mapping[str, int] = field(default_factory=dict)
    # The numbers that it compares floats with, and the shapes of those that it tests with ==.
    thresholds: Mapping[float, Collection[Shape]] = field(default_factory=dict)
    tests_sign: bool = False  # whether it compares integers with 0 or -1
    calls: int = 0
    hides_a_row: bool = False  # whether all scores in a row of a softmax are as low as a mask's
    has_finite_mask: bool = False  # whether the scores in such a row are that far apart
    run: object = field(default=None, compare=False)  # the oracle's own record of it

    @property
    def ops(self) -> Collection[str]:
        return self.sizes.keys()

    @property
    def shapes(self) -> dict[str, Shape]:
        return {name: x.shape for name, x in self.outputs.items()}

    @property
    def has_products(self) -> bool:
        return any(re.search("matmul|mm$|einsum|linear|attention", op) for op in self.ops)

    @property
    def has_nans(self) -> bool:
        return any(np.isnan(x).any() for x in self.outputs.values())

    @property
    def has_row_of_zeros(self) -> bool:
        return any(x.ndim and not x.any(-1).all() for x in self.outputs.values())

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(x).all() for x in self.outputs.values())


@dataclass(frozen=True)
class Scalar:
    """An argument that is no tensor, also one at its default, or a module's attribute."""

    value: Any
    is_option: bool = True  # whether both sides take it. If not, it may only follow a size
    is_argument: bool = True
    is_kernels: bool = False  # whether the kernel's code reads this attribute
    choices: Sequence[Any] = ()  # by its annotation
    annotation: str = ""


@dataclass(frozen=True)
class Subject:
    arrays: Mapping[str, Array]
    scalars: Mapping[str, Scalar]
    domains: Mapping[str, Domain]
    run: Callable[[Input], Trace | None]  # None if the reference raises
    arguments: Collection[str]  # the tensors that are no weights
    fixed: Mapping[str, str] = field(default_factory=dict)  # why these stay as they are
    unread: Collection[str] = ()  # the arguments that only the kernel uses
    optional: Collection[str] = ()  # those whose place could hold None
    words: Collection[str] = ()  # the strings in the reference's code
    boundaries: Sequence[int] = ()  # the integers in the kernel's code, the likeliest first
    equalities: Sequence[int] = ()  # those of them that it tests for with ==
    has_layouts: bool = False  # whether an input may have other layouts than the example
    flattens: bool = False  # whether the kernel's code merges leading axes, as `view(-1, n)` does
    # The reference's by tensor, under cotangents that are all one number. Empty if there are none.
    gradients: Callable[[Input, float], Mapping[str, Array]] = lambda *_: {}

    @property
    def example(self) -> Input:
        return Input(self.arrays)

    def uses_last(self, given: Input, trace: Trace, site: Site) -> bool:
        """Whether the result depends on the last slice along this axis. Of integers, it may."""
        x = given.arrays[site[0]]
        if not (fmt := format_of(x)):
            return True
        last = np.moveaxis(changed := x.copy(), site[1] or 0, 0)[-1:]
        last[...] = fmt.as_input(np.where(widen(last) > 1, 0.5, 3))
        return not is_same(self.run(given.but(site[0], changed)), trace)


def is_same(one: Trace | None, other: Trace | None) -> bool:
    """Whether both runs gave results, and those are equal."""
    if not (one and other and one.outputs.keys() == other.outputs.keys()):
        return False
    return all(np.array_equal(x, other.outputs[name], True) for name, x in one.outputs.items())


def is_integer(x: Array) -> bool:
    return x.dtype.kind in "iu" and not format_of(x)
