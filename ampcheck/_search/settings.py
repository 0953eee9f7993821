"""The factors for a call's options, and for tensors that may be left out or added."""

import functools
import math
import re
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from ampcheck._formats import Shape, format_of
from ampcheck._search.dimensions import Dimension
from ampcheck._search.drafts import Draft, Factor, Named, Setter, Sort
from ampcheck._search.options import can_be_left_out, candidates_for, telling
from ampcheck._search.sizing import Sizer
from ampcheck._search.subject import Input, Site, Trace, is_same

_MOST_OPTIONS = 24
_PER_CHANNEL = re.compile("bias|weight|gamma|beta")
_PER_ELEMENT = re.compile(r"resid|state|^(z|gate|h0|skip)$")


class Settings:
    def __init__(self, sizer: Sizer, dimensions: Sequence[Dimension]) -> None:
        self._sizer, self._subject, self._trace = sizer, sizer.subject, sizer.trace
        self._wholes = [each for each in dimensions if not (each.is_part or each.only)]
        self._sized = {site for each in dimensions for site in each.sites}

    def factors(self) -> Named:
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
        if not (usual := self._trace if context == Draft() else context.traced(self._sizer)):
            return None

        @functools.cache
        def run(apply: Setter, value: Any) -> Trace | None:
            apply(draft := Draft(dict(context.lengths), options=dict(context.options)), value)
            return draft.traced(self._sizer)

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
            draft.lengths |= dict.fromkeys(counts, math.ceil(length / value) if value > 0 else 1)

        wholes = (x for x in self._wholes if (step, 0) in x.sites.values())
        return [functools.partial(apply, each) for each in wholes]

    def _scaling(self, name: str) -> list[Setter]:
        """Each also sets axes made of such groups: a dimension's, or one of packed words."""
        old, lengths = self._subject.scalars[name].value, self._sizer.lengths

        def apply(sites: list[Site], draft: Draft, value: int) -> None:
            draft.options[name] = value
            if value > 0:
                draft.lengths |= {x: draft.lengths.get(x, lengths[x]) // old * value for x in sites}
            else:  # such a size stands for one group of everything
                whole = next(x for x in self._wholes if sites[0] in x.sites)
                draft.lengths |= {
                    x: 1 for x in whole.sites if lengths[x] * old == lengths[sites[0]]
                }

        multiples = [[site for site in x.sites if lengths[site] % old == 0] for x in self._wholes]
        multiples += [[site] for each in multiples for site in each][:8]
        return [functools.partial(apply, each) for each in multiples if each]

    def _added(self, name: str) -> Factor | None:
        """A tensor for an argument that is None, if its shape can be told."""
        floats = [each for each in self._subject.arguments if format_of(self._subject.arrays[each])]
        if not floats or re.search("seed|generator|dtype|^out", name):
            return None
        if "mask" in name:
            return self._added_mask(name, floats[0])
        shapes = {n: self._subject.arrays[n].shape for n in floats[:3]} | self._trace.shapes
        vectors = [(n, slice(at, at + 1 or None)) for at in (-1, 0, 1) for n in floats[1::-1]]
        taken: dict[Shape, Callable[[Input], Input | None]] = {}
        sources = {
            shapes[n][axes]: (n, axes)
            for n, axes in [*vectors, *((n, slice(None)) for n in shapes)][::-1]
        }
        for shape, (source, axes) in [*sources.items()][::-1]:
            step = functools.partial(self._with_added, name, floats[0], source, axes)
            result = Draft(steps=[step]).traced(self._sizer) if np.prod(shape) > 1 else None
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

    def _added_mask(self, name: str, of: str) -> Factor | None:
        """One for the rows of a loss. Attention's may be of bools or of floats, in many shapes."""

        def step(given: Input) -> Input | None:
            if of not in given.arrays:
                return None
            rows = given.arrays[of].shape[:-1]
            return given.but(name, (np.arange(math.prod(rows)) % 3 != 1).reshape(rows))

        result = None if self._trace.has_products else Draft(steps=[step]).traced(self._sizer)
        if not result or result.shapes != self._trace.shapes or is_same(result, self._trace):
            return None
        words = {"given": f"{name} is given"}
        return Factor(Sort.ADDED, (name,), words, lambda draft, _: draft.steps.append(step))

    def _with_added(
        self, name: str, like: str, source: str, axes: slice, given: Input
    ) -> Input | None:
        """With that tensor, in the format of one tensor and with some axes of another."""
        trace = None if source in given.arrays else self._subject.run(given)
        x = (trace.outputs if trace else given.arrays).get(source)
        if x is None or not (fmt := format_of(self._subject.arrays[like])):
            return None
        # With a mean of 1, a sum of weights would pass for their count.
        return given.but(
            name, fmt.as_input(self._sizer.random(name).uniform(0.25, 1, x.shape[axes]))
        )


def _keeps_shapes(new: Trace, old: Trace) -> bool:
    """An optional tensor may bring a further output."""
    return all(new.shapes.get(name) == shape for name, shape in old.shapes.items())
