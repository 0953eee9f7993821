"""All that can be varied in a call, and the input that a set of changes stands for."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ampcheck._errors import InputError
from ampcheck._search.dimensions import Dimension, Finder
from ampcheck._search.drafts import Draft, Factor, Sort
from ampcheck._search.factors import Factors
from ampcheck._search.settings import Settings
from ampcheck._search.sizing import Sizer
from ampcheck._search.subject import Input, Subject, Trace, is_integer
from ampcheck._search.values import LOWEST, LOWEST_ULP, with_unused_nans

# By a dimension's name its units, and by a factor's name one of its values.
Changes = Mapping[str, Any]

UNUSED = "unused"
_RESHAPING = (Sort.OPTION, Sort.LEFT_OUT, Sort.RANK)  # these may give the outputs other shapes


@dataclass(frozen=True)
class Made:
    given: Input
    trace: Trace
    has_gradients: bool
    has_odd_values: bool
    has_a_length_of_1: bool  # that was longer in the example
    shift: float = 0  # what fp32 may lose of its scores, and so of their exponentials


class Space:
    def __init__(self, subject: Subject, trace: Trace, seed: int) -> None:
        """`trace` is that of the example."""
        self.subject, self.trace, self.sizer = subject, trace, Sizer(subject, trace, seed)
        # The reference cannot tell what is valid for a tensor that it does not read.
        unread = {name: subject.arrays[name] for name in subject.unread}
        self.pinned = {
            length: f"only the kernel reads {name}, which has that length"
            for name, x in unread.items()
            for length in x.shape
        }
        self.why_kept = None  # all sizes and integers
        for name in (name for name, x in unread.items() if is_integer(x) and x.itemsize > 1):
            self.why_kept = f"only the kernel reads {name}, which may be derived from it"
        found = [] if self.why_kept else Finder(self.sizer, self.pinned).dimensions()
        self.dimensions, of = {each.name: each for each in found}, Factors(self.sizer, found)
        structure = (
            [] if self.why_kept else [*of.integers(), *of.broadcasts(), *of.narrower_tables()]
        )
        words = {"nan": "the elements that the reference does not use are NaN"}
        unused = UNUSED, Factor(Sort.VALUES, (), words, lambda *_: None)
        options = Settings(self.sizer, found).factors()
        self.factors = dict([*options, *structure, *of.values(), unused, *of.ranks()])
        self.factors |= of.layouts()

    def sized(self, changes: Changes) -> Input | None:
        """The input, whether or not the reference takes it."""
        return draft.made(self.sizer) if (draft := self._draft(changes)) else None

    def _draft(self, changes: Changes) -> Draft | None:
        draft = Draft()
        for name, dimension in self.dimensions.items():  # the parts come last
            if name in changes:
                if changes[name] < dimension.least:
                    return None
                draft.lengths |= dimension.lengths(changes[name])
        for name, factor in self.factors.items():
            if name in changes:
                factor.apply(draft, changes[name])
        return draft

    def made(self, changes: Changes) -> Made | None:
        """None unless the reference has a result with a meaning for that input."""
        given = (draft := self._draft(changes)) and draft.made(self.sizer)
        if not (draft and given and (trace := self.subject.run(given))):
            return None
        has_new_nans = trace.has_nans and not ("nan" in draft.values or self.trace.has_nans)
        is_empty = not any(x.size for x in trace.outputs.values())
        if has_new_nans or is_empty or self._rests_on_a_mask(trace, draft):
            return None
        if not self._has_its_shapes(trace, changes):
            return None
        shift = LOWEST_ULP * (LOWEST in draft.values)
        has_1 = any(length == 1 < self.sizer.lengths[x] for x, length in draft.lengths.items())
        made = Made(given, trace, draft.has_gradients, bool(draft.values), has_1, shift)
        if UNUSED not in changes:
            return made
        if not (nans := with_unused_nans(self.subject, given, trace)):
            return None
        # Which tensors those are shows only here.
        names = tuple(dict.fromkeys([*self.factors[UNUSED].arguments, *nans]))
        self.factors[UNUSED] = replace(self.factors[UNUSED], arguments=names)
        given = replace(given, arrays={**given.arrays, **nans})
        return replace(made, given=given, has_gradients=False, has_odd_values=True)

    def _rests_on_a_mask(self, trace: Trace, draft: Draft) -> bool:
        """Whether a finite mask's own value decides the result, which then has no meaning."""
        if LOWEST in draft.values:
            return trace.has_finite_mask
        return trace.hides_a_row > self.trace.hides_a_row and not trace.has_row_of_zeros

    def _has_its_shapes(self, trace: Trace | None, changes: Changes) -> bool:
        """A length of 1 may be broadcast or squeezed away, which no kernel is asked to follow."""
        sizes = {name: units for name, units in changes.items() if name in self.dimensions}
        lengths = {
            axis: self.dimensions[name].length_at(units)
            for name in self.dimensions
            if (units := sizes.get(name)) is not None
            for axis in self.dimensions[name].follows
        }
        if 1 not in sizes.values():
            return True
        if any(self.factors[name].sort in _RESHAPING for name in changes.keys() - sizes):
            trace = self.subject.run(given) if (given := self.sized(sizes)) else None
        shapes = self.trace.shapes | (trace.shapes if trace else {})
        if any(len(shapes[name]) != len(shape) for name, shape in self.trace.shapes.items()):
            return False
        return not trace or all(
            shapes[name][at] == 1 for (name, at), n in lengths.items() if n == 1
        )

    def whole_of(self, dimension: Dimension) -> Dimension:
        """The dimension that it is a part of, or itself."""
        return next(x for x in self.dimensions.values() if dimension.shown[0] in x.sites)

    def is_guess(self, changes: Changes) -> bool:
        """Whether nothing says that the kernel takes these, so that a refusal is no news."""
        is_empty = any(changes.get(name) == 0 for name in self.dimensions)
        return is_empty or any(x.is_guess for name, x in self.factors.items() if name in changes)

    def name_of(self, changes: Changes) -> str:
        """As in `x.shape[1]=33,causal=True`."""
        found = [
            f"{n}={x.length_at(changes[n])}" for n, x in self.dimensions.items() if n in changes
        ]
        return ",".join(found + [f"{n}={changes[n]}" for n in self.factors if n in changes])

    def parsed(self, case: str) -> Changes:
        found = {}
        for name, _, text in (each.strip().rpartition("=") for each in case.split(",")):
            values = {str(x): x for x in self.factors[name].values} if name in self.factors else {}
            if (dimension := self.dimensions.get(name)) and text.isdecimal():
                units = dimension.units_at(int(text))
                values = {str(dimension.length_at(units)): units}
            elif name in self.factors and text.removeprefix("-").isdecimal():
                # Which numbers an option gets depends on the kernel's code, which may be mended.
                is_number = self.factors[name].sort is Sort.OPTION and int in map(
                    type, values.values()
                )
                values |= {text: int(text)} if is_number else {}
            if text not in values:
                known = ", ".join([*self.dimensions, *self.factors])
                raise InputError(f"this example has no case {name}={text}. It can vary {known}")
            found[name] = values[text]
        return found

    def words(self, name: str, value: Any) -> str:
        if not (dimension := self.dimensions.get(name)):
            return self.factors[name].values[value]
        verb = "are" if dimension.shown[1:] else "is"
        return f"{dimension.words} {verb} {dimension.length_at(value)}"
