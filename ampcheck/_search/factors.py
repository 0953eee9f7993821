"""What can be varied beside the dimensions: options, optional tensors, broadcasts and values."""

import enum
import functools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

import numpy as np

from ampcheck._formats import Shape, format_of
from ampcheck._search.dimensions import Dimension
from ampcheck._search.options import can_be_left_out, candidates_for, telling
from ampcheck._search.sizing import Sizer
from ampcheck._search.subject import Input, Site, Trace, is_same
from ampcheck._search.values import WITH_OPTIONS, Pattern, patterns_of

LAYOUT = "layout"
_LAYOUTS = {
    "sliced": "the tensors are slices of wider ones",
    "strided": "the tensors have every second element of a buffer",
    "transposed": "the tensors have their axes reversed in memory",
    "channels_last": "the tensors have their channels last in memory",
}
_MOST_OPTIONS = 24
_PER_CHANNEL = re.compile("bias|weight|gamma|beta")
_PER_ELEMENT = re.compile(r"resid|state|^(z|gate|h0|skip)$")


class Sort(enum.Enum):
    OPTION = enum.auto()
    LEFT_OUT = enum.auto()
    ADDED = enum.auto()
    FULL = enum.auto()
    INTEGERS = enum.auto()
    VALUES = enum.auto()
    RANK = enum.auto()
    LAYOUT = enum.auto()


@dataclass
class Draft:
    """An input that is being put together."""

    lengths: dict[Site, int] = field(default_factory=dict)
    patterns: dict[str, str] = field(default_factory=dict)  # of integers
    options: dict[str, Any] = field(default_factory=dict)
    steps: list[Callable[[Input], Input | None]] = field(default_factory=list)  # once it is sized
    has_gradients: bool = True
    values: set[str] = field(default_factory=set)  # the names of the patterns of floats

    def made(self, sizer: Sizer) -> Input | None:
        if given := sizer.sized(self.lengths, self.patterns, self.options):
            arrays = {name: x for name, x in given.arrays.items() if name not in self.options}
            given = replace(given, arrays=arrays)
        for step in self.steps:
            given = given and step(given)
        return given


@dataclass(frozen=True)
class Factor:
    sort: Sort
    arguments: tuple[str, ...]
    values: Mapping[Any, str]  # each with what is then true, in words
    apply: Callable[[Draft, Any], object]

    @property
    def alone(self) -> list[Any]:
        """The values that are worth trying with no other change."""
        known = WITH_OPTIONS if self.sort is Sort.VALUES else ()
        return [x for x in self.values if x not in known and self.sort is not Sort.LAYOUT]

    @property
    def is_guess(self) -> bool:
        """Whether nothing says that the kernel takes it, so that a refusal is no news."""
        return self.sort in (Sort.LEFT_OUT, Sort.ADDED, Sort.RANK, Sort.LAYOUT)


Setter = Callable[[Draft, Any], None]
Named = Iterator[tuple[str, Factor]]


class Factors:
    def __init__(self, sizer: Sizer, dimensions: Sequence[Dimension]) -> None:
        self._sizer, self._subject, self._trace = sizer, sizer.subject, sizer.trace
        self._wholes = [each for each in dimensions if not (each.is_part or each.only)]
        self._sized = {site for each in dimensions for site in each.sites}

    def _run(self, draft: Draft) -> Trace | None:
        return self._subject.run(given) if (given := draft.made(self._sizer)) else None

    def options(self) -> Named:
        subject, bound = self._subject, {name for name, _ in self._sized} | {*self._sizer.derived}
        free = [n for n, x in subject.scalars.items() if x.is_option]
        free = [name for name in free if name not in {*bound, *subject.fixed}][:_MOST_OPTIONS]
        found = {name: self._option(name, Draft()) for name in free}
        # A flag may matter only at a ragged size or beside another option, as `ceil_mode` does.
        flags = [name for name in free if isinstance(subject.scalars[name].value, bool | str)]
        ragged = {s: n for x in self._wholes for s, n in x.lengths(x.units + 1).items()}
        others = {n: next(iter(x.values)) for n, x in found.items() if x and x.sort is Sort.OPTION}
        for context in (Draft(ragged), Draft(ragged, options=others), Draft(options=others)):
            found |= {name: self._option(name, context) for name in flags if not found[name]}
        yield from ((name, each) for name, each in found.items() if each)
        for name in [x for x in subject.optional if x not in subject.fixed][:_MOST_OPTIONS]:
            if can_be_left_out(subject, self._trace, name):
                words = {None: f"{name} is None"}
                yield name, Factor(Sort.LEFT_OUT, (name,), words, self._setter(name))

    def _option(self, name: str, context: Draft) -> Factor | None:
        old, candidates = self._subject.scalars[name].value, candidates_for(self._subject, name)
        if not (usual := self._trace if context == Draft() else self._run(context)):
            return None

        @functools.cache
        def run(apply: Setter, value: Any) -> Trace | None:
            apply(draft := Draft(dict(context.lengths), options=dict(context.options)), value)
            return self._run(draft)

        apply = self._setter(name)
        # A group's size that cannot change alone takes some axes with it.
        if type(old) is int and old > 1:
            refused = [value for value in candidates if not run(apply, value)]
            ways = [
                *self._counting(name),
                *self._scaling(name) * (2 * len(refused) > len(candidates)),
            ]
            apply = next((x for x in ways if any(run(x, value) for value in refused[:4])), apply)
        if values := telling(candidates, functools.partial(run, apply), usual):
            # A higher limit shows only on larger values.
            if type(old) is float and old > 1 and old in usual.thresholds:
                values.append(8 * old)
            return Factor(Sort.OPTION, (name,), {x: f"{name} is {x!r}" for x in values}, apply)
        return self._added(name) if old is None else None

    def _setter(self, name: str) -> Setter:
        return lambda draft, value: draft.options.update({name: value})

    def _counting(self, name: str) -> list[Setter]:
        """Each also sets the axes that count the groups in some dimension."""
        step = Fraction(1, self._subject.scalars[name].value)

        def apply(whole: Dimension, draft: Draft, value: int) -> None:
            draft.options[name], length = value, draft.lengths.get(whole.shown[0], whole.length)
            counts = (site for site, (each, _) in whole.sites.items() if each == step)
            draft.lengths |= dict.fromkeys(counts, math.ceil(length / max(value, 1)))

        wholes = (x for x in self._wholes if (step, 0) in x.sites.values())
        return [functools.partial(apply, each) for each in wholes]

    def _scaling(self, name: str) -> list[Setter]:
        """Each also sets axes made of such groups: a dimension's, or one of packed words."""
        old, lengths = self._subject.scalars[name].value, self._sizer.lengths

        def apply(sites: list[Site], draft: Draft, value: int) -> None:
            draft.options[name] = value
            for site in sites:
                draft.lengths[site] = max(draft.lengths.get(site, lengths[site]) // old * value, 0)

        multiples = [[site for site in x.sites if lengths[site] % old == 0] for x in self._wholes]
        multiples += [[site] for each in multiples for site in each][:8]
        return [functools.partial(apply, each) for each in multiples if each]

    def _added(self, name: str) -> Factor | None:
        """A tensor for an argument that is None, if its shape can be told."""
        floats = [each for each in self._subject.arguments if format_of(self._subject.arrays[each])]
        if not floats or re.search("mask|seed|generator|dtype|^out", name):
            return None
        shapes = {n: self._subject.arrays[n].shape for n in floats[:3]} | self._trace.shapes
        vectors = [(n, slice(at, at + 1 or None)) for at in (-1, 0, 1) for n in floats[1::-1]]
        taken: dict[Shape, Callable[[Input], Input | None]] = {}
        sources = {
            shapes[n][axes]: (n, axes)
            for n, axes in [*vectors, *((n, slice(None)) for n in shapes)][::-1]
        }
        for shape, (source, axes) in [*sources.items()][::-1]:
            step = functools.partial(self._with_added, name, floats[0], source, axes)
            result = self._run(Draft(steps=[step])) if np.prod(shape) > 1 else None
            if result and not is_same(result, self._trace) and _keeps_shapes(result, self._trace):
                taken[shape] = step
        # Broadcasting takes many shapes, and then only the name tells which the kernel wants.
        has_scores = any("softmax" in op or "attention" in op for op in self._trace.ops)
        fitting: list[Shape] = list(taken)
        if _PER_ELEMENT.search(name):
            fitting = sorted(taken, key=len, reverse=True)[:1]
        elif _PER_CHANNEL.fullmatch(name) and not (has_scores and name == "bias"):
            fitting = [*filter(lambda shape: len(shape) == 1, taken)][:1]
        if len(fitting) != 1:
            return None
        words = {"given": f"{name} is given"}
        return Factor(
            Sort.ADDED, (name,), words, lambda draft, _: draft.steps.append(taken[fitting[0]])
        )

    def _with_added(
        self, name: str, like: str, source: str, axes: slice, given: Input
    ) -> Input | None:
        """With that tensor, in the format of one tensor and with some axes of another."""
        trace = None if source in given.arrays else self._subject.run(given)
        x = (trace.outputs if trace else given.arrays).get(source)
        if x is None or not (fmt := format_of(self._subject.arrays[like])):
            return None
        return given.but(
            name, fmt.as_input(self._sizer.random(name).uniform(0.5, 1.5, x.shape[axes]))
        )

    def integers(self) -> Named:
        """Tensors that are equal in the example get the same values."""
        equal = defaultdict(list)
        for name, role in self._sizer.roles.items():
            equal[role.use, role.example.shape, role.example.tobytes()].append(name)
        for names in equal.values():
            patterns = self._sizer.roles[names[0]].patterns
            if patterns and self._subject.fixed.keys().isdisjoint(names):

                def apply(draft: Draft, pattern: str, names: list[str] = names) -> None:
                    draft.patterns |= dict.fromkeys(names, pattern)

                words = {pattern: f"{names[0]} {each}" for pattern, each in patterns.items()}
                yield f"{names[0]}.values", Factor(Sort.INTEGERS, (*names,), words, apply)

    def broadcasts(self) -> Named:
        """Axes of 1 that may be as long as the largest tensor's. A sine goes with its cosine."""
        arrays, alike = (
            {n: self._subject.arrays[n] for n in self._subject.arguments},
            defaultdict(list),
        )
        for name, x in arrays.items():
            if name not in self._subject.fixed and x.size > 1:
                alike[x.shape].append(name)
        first = max(arrays, key=lambda name: arrays[name].size, default="")
        for shape, names in alike.items():
            for axis in (
                at
                for at, n in enumerate(shape[:-1])
                if n == 1 and (names[0], at) not in self._sized
            ):
                others = ((first, at) for at in (axis, axis + arrays[first].ndim - len(shape)))
                found = (
                    self._made_full(names, axis, x)
                    for x in others
                    if self._sizer.lengths.get(x, 1) > 1
                )
                if factor := next(filter(None, found), None):
                    yield f"{names[0]}.shape[{axis}]", factor

    def _made_full(self, names: list[str], axis: int, other: Site) -> Factor | None:
        """Or half as long, as between one head of keys for all queries and one for each."""

        def apply(draft: Draft, how: str) -> None:
            length = draft.lengths.get(other, self._sizer.lengths[other])
            own = length if how == "full" or length % 2 else length // 2
            draft.lengths |= {(name, axis): own for name in names}

        def is_taken(how: str) -> bool:
            apply(draft := Draft(), how)
            given, result = draft.made(self._sizer), self._run(draft)
            if not (given and result and result.shapes == self._trace.shapes):
                return False
            return self._subject.uses_last(given, result, (names[0], axis))

        long = f"as long as dim {other[1]} of {other[0]}"
        ways = {"full": long} | ({"half": f"half {long}"} if self._sizer.lengths[other] > 3 else {})
        words = {n: f"dim {axis} of {names[0]} is {x}" for n, x in ways.items() if is_taken(n)}
        return Factor(Sort.FULL, (*names,), words, apply) if words else None

    def values(self) -> Named:
        by_tensors: dict[tuple[str, ...], dict[str, Pattern]] = defaultdict(dict)
        for each in patterns_of(self._subject, self._trace):
            by_tensors[each.tensors][each.name] = each
        for tensors, patterns in by_tensors.items():

            def apply(draft: Draft, name: str, patterns: dict[str, Pattern] = patterns) -> None:
                random = self._sizer.random(name, patterns[name].tensors)
                draft.steps.append(functools.partial(patterns[name].applied, random=random))
                draft.has_gradients &= patterns[name].is_finite
                draft.values.add(name)

            words = {
                name: f"{' and '.join(tensors)} {each.words}" for name, each in patterns.items()
            }
            yield f"{'&'.join(tensors)}.values", Factor(Sort.VALUES, tensors, words, apply)

    def ranks(self) -> Named:
        """One more leading axis, if the kernel flattens those and the reference ignores it."""
        batch = next((x for x in self._wholes if all(axis == 0 for _, axis in x.sites)), None)
        names = [name for name, _ in batch.sites] if batch and self._subject.flattens else []
        if not names or not {*names} <= {*self._subject.arguments}:
            return

        def split(given: Input) -> Input | None:
            own = {name: given.arrays[name] for name in names if name in given.arrays}
            if any(len(x) % 2 or len(x) < 4 for x in own.values()):
                return None
            arrays = {name: x.reshape(2, -1, *x.shape[1:]) for name, x in own.items()}
            return replace(given, arrays={**given.arrays, **arrays})

        result = self._run(Draft(steps=[split]))
        flat = (
            x and Trace({n: y.ravel() for n, y in x.outputs.items()}) for x in (result, self._trace)
        )
        if is_same(*flat):
            words = {"more": f"{names[0]} has one more leading axis"}
            yield (
                f"{names[0]}.ndim",
                Factor(Sort.RANK, (*names,), words, lambda x, _: x.steps.append(split)),
            )

    def layouts(self) -> Named:
        subject = self._subject
        free = [name for name in subject.arguments if name not in subject.fixed]
        has_images = any(subject.arrays[name].ndim > 3 for name in free)

        def apply(draft: Draft, layout: str) -> None:
            draft.steps.append(lambda given: replace(given, layouts=dict.fromkeys(free, layout)))

        if subject.has_layouts and free:
            words = {n: x for n, x in _LAYOUTS.items() if has_images or n != "channels_last"}
            yield LAYOUT, Factor(Sort.LAYOUT, (*free,), words, apply)


def _keeps_shapes(new: Trace, old: Trace) -> bool:
    """An optional tensor may bring a further output."""
    return all(new.shapes.get(name) == shape for name, shape in old.shapes.items())
