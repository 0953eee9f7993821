"""Evidence: all that an oracle tells the judge about one tensor.

A formula in NumPy and a reference in PyTorch each produce it, and the judge cannot tell which did.
The costly parts are worked out only when the judge asks for them.
"""

import abc
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ampcheck import _thresholds as thresholds
from ampcheck._formats import Array, Format, widen
from ampcheck._oracle.distances import DerivedBudget
from ampcheck._oracle.lazy import lazy
from ampcheck._oracle.near_ties import TieBreaks
from ampcheck._oracle.reference import Reference
from ampcheck._oracle.special_values import Special, special_values
from ampcheck._oracle.values import Estimate, Provenance
from ampcheck._results.reasons import Reason
from ampcheck._tensors import is_gradient


@dataclass(frozen=True)
class TwinRuns:
    """How many runs with other random roundings each tier of twins gets. Most kernels need none."""

    sound: int = 0
    eager: int = 0

    def __bool__(self) -> bool:
        return bool(self.sound or self.eager)


@dataclass(frozen=True)
class Alternative:
    """Another right answer, for the elements `where`: anything within `room` of `value`."""

    value: Array
    room: Array | float
    where: Array | bool = True
    most: float = math.inf  # elements that may take it


@dataclass(frozen=True)
class Excuse:
    """The elements of a kernel's answer that are no right answer, but are common practice."""

    reason: Reason
    covers: Array
    twin: object = None  # one that makes the very same errors, for `Evidence.twins`


Excuses = Mapping[Reason, Callable[[], Array]]
Runs = Sequence[Array]  # the errors of one kind of twin, in each of its runs


@dataclass(frozen=True)
class Twins:
    """The errors of implementations that earn `pass`, and of those that earn `warn`."""

    signal: Array  # the true values, as far as an error can be in proportion to them
    scale: Array  # the size of each element's terms, by which its error is divided in a pool
    sound: Sequence[Runs] = ()
    eager: Sequence[Runs] = ()
    reason: Reason = Reason.STEPWISE  # of that `warn`
    inner: Runs = ()  # the sound twins' errors before their last rounding
    usual: Sequence[Runs] = ()  # the sound twins that set the usual error. None: one rounding
    gains: Sequence[float] = ()  # systematic errors that the first sound twin may have besides
    jumps: Array | None = None  # the error if every near kink were crossed
    most: Sequence[float] = ()  # by run, the eager twins' squared error over the whole, if less
    in_tf32: Callable[[], Runs] = tuple  # the errors of kernels that use TF32 in place of fp32

    def but(self, **changes: Any) -> "Twins":
        return dataclasses.replace(self, **changes)


@dataclass(frozen=True)
class Observed:
    """What the judge has seen of a kernel, which decides how many twins are worth running."""

    counted: Array | None  # the elements that are pooled. None: all
    is_ideal: bool  # it is about as accurate as the true values, rounded once
    excuse: Excuse | None  # for its elements that are over budget
    is_over_budget: bool


@dataclass(frozen=True)
class Evidence(abc.ABC):
    """Arrays hold the judged elements, flat and in float64, unless they are said not to."""

    reference: Reference
    tensor: str
    needs_bound: bool = True  # False under a stated tolerance, which can do without one
    # Whether no sound kernel exceeds the budgets. If not, they only rank the elements.
    is_bound: ClassVar[bool] = True

    @property
    @abc.abstractmethod
    def is_rounded(self) -> bool:
        """Whether anything is rounded before the result is."""

    @property
    @abc.abstractmethod
    def is_pointwise(self) -> bool:
        """Whether there is no sum on the way to it."""

    @property
    def has_wider_budget(self) -> bool:
        """Whether `budgets` has more than one."""
        return False

    @abc.abstractmethod
    def budgets(self, runs: TwinRuns) -> Iterator[DerivedBudget]:
        """A limit for each element, and then any wider ones that still earn `pass`."""

    @abc.abstractmethod
    def twins(self, runs: TwinRuns, observed: Observed) -> list[Twins]:
        """The first has the sound twins. There are none where the budgets are the sharper check."""

    @abc.abstractmethod
    def own_excuses(self, got: Array) -> Excuses:
        """Those that only this oracle can work out. `conventions.py` has the rest."""

    @abc.abstractmethod
    def defined(self) -> Array:
        """In the tensor's shape: where it has a true value."""

    @property
    @abc.abstractmethod
    def tie_breaks(self) -> TieBreaks | None:
        """None if the reference has no near tie."""

    def alternatives(
        self, got: Array, outside: Array, others: Mapping[str, Array]
    ) -> Iterator[Alternative]:
        """The other right answers. `others` are the kernel's tensors, in their shapes."""
        if special := self._special:
            for value in special.answers:
                yield self.around(self.pick(value), self.pick(special.where) > 0)
        if ties := self.tie_breaks:
            given = self.spread(got), self.spread(outside), self._room
            value, room, where = map(self.pick, ties.nearest(self.tensor, *given))
            yield Alternative(value, room, where > 0)

    def shortcut(self, got: Array, outside: Array) -> Excuse | None:
        """An excuse for all that is outside, if one is known without trying each in turn."""
        return None

    def near_a_jump(self, reason: Reason | None = None) -> Array | None:
        """Where the budgets span a jump, so that errors within them mean nothing in a pool."""
        return None

    def misses(self, got: Array, estimate: Estimate) -> tuple[Array, Array, Array]:
        """For integers: what the kernel has, what it should have, and where it is wrong."""
        seen, expected = self.pick(got), self.pick(estimate.value)
        # A comparison of two values that rounding can swap has no wrong answer.
        return seen, expected, np.abs(seen - expected) > self.pick(estimate.error)

    @property
    def format(self) -> Format:
        return self.reference.format_of(self.tensor)

    @property
    def estimate(self) -> Estimate:
        """In the tensor's shape."""
        return self.reference.tight[self.tensor]

    @property
    def is_float(self) -> bool:
        return self.estimate.value.dtype.kind == "f"

    @property
    def has_rounded_operands(self) -> bool:
        """Whether it sums products of values that tensor cores would round to 16 bits."""
        return Provenance.OPERAND in self.estimate.provenance

    @lazy
    def judged(self) -> Array:
        """In the tensor's shape: the elements that have a right answer."""
        value, judged = self.estimate.value, self.defined()
        if not self.is_float:
            return judged
        if self.format.is_quantized:
            judged = judged & self.format.has_rounding_for(value, self.estimate.error)
        if self.needs_bound:
            judged = judged & np.isfinite(self.estimate.error)  # an infinite budget passes all
        return np.asarray(judged & ~self._special.unknown if self._special else judged)

    @property
    def shares_a_gradient(self) -> Array | None:
        """The tied elements for which only the first budget tells right shares from wrong ones."""
        return None

    @property
    def undecided(self) -> Array | None:
        """The elements at whose near ties twins choose otherwise. They are judged one by one."""
        mask = self.tie_breaks.changed.get(self.tensor) if self.tie_breaks else None
        return None if mask is None else self.pick(mask) > 0

    @lazy
    def tight(self) -> DerivedBudget:
        """The true values, with the error of a kernel that rounds only at the end."""
        return self.budget_of(self.estimate)

    @lazy
    def ideal(self) -> Array:
        """The errors of the true values, rounded once. They are 0 for NaN and inf."""
        errors = self.tight.rounding
        return errors if np.isfinite(errors.sum()) else np.where(np.isfinite(errors), errors, 0)

    def usable(self, errors: Array) -> Array:
        """A twin's errors, less its NaN and inf. A twin that overflows excuses nothing."""
        is_finite = np.isfinite(errors.sum())
        return errors if is_finite else np.where(np.isfinite(errors), errors, self.ideal)

    def budget_of(self, estimate: Estimate) -> DerivedBudget:
        return DerivedBudget(self.pick(estimate.value), self.pick(estimate.error), self.format)

    def around(self, value: Array, where: Array | bool = True) -> Alternative:
        """That answer, with the room that rounding needs."""
        return Alternative(value, self.pick(self._room(self.spread(value))), where)

    def pick(self, values: Array) -> Array:
        """The judged elements of an array in the tensor's shape."""
        return widen(np.ravel(values) if self.is_whole else values[self.judged])

    def spread(self, picked: Array) -> Array:
        """The inverse of `pick`, with zeros for the rest."""
        if self.is_whole:
            return picked.reshape(self.judged.shape)
        values = np.zeros(self.judged.shape, picked.dtype)
        values[self.judged] = picked
        return values

    @lazy
    def is_whole(self) -> bool:
        return bool(self.judged.all())

    def _room(self, values: Array) -> Array:
        """How far rounding may move another answer, for which there is no bound and no twin."""
        if not self.is_float:
            return np.zeros(values.shape)
        size = np.abs(np.nan_to_num(values, posinf=0, neginf=0))
        room = self.format.ulp(size) / 2
        if not self.is_rounded:
            return room
        rows = np.sqrt(np.mean(np.square(size), axis=-1 if size.ndim else None, keepdims=True))
        rounding = max(self.reference.precision.working.unit_roundoff, thresholds.LEAST_ROUNDING)
        return np.asarray(room + thresholds.ALTERNATIVE_ROUNDINGS * rounding * np.fmax(size, rows))

    @lazy
    def _special(self) -> Special | None:
        value = self.estimate.value
        if not self.is_float or is_gradient(self.tensor) or np.isfinite(value).all():
            return None
        return special_values(self.reference, self.tensor)
