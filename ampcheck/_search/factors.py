"""The factors for a call's tensors: their values, broadcasts, ranks and layouts."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ampcheck._search.dimensions import Dimension
from ampcheck._search.domains import Kind
from ampcheck._search.drafts import Draft, Factor, Named, Sort
from ampcheck._search.sizing import Sizer
from ampcheck._search.subject import Input, Site, Trace, is_same
from ampcheck._search.values import Pattern, patterns_of

LAYOUT = "layout"
_LAYOUTS = {
    "sliced": "the tensors are slices of wider ones",
    "strided": "the tensors have every second element of a buffer",
    "transposed": "the tensors have their axes reversed in memory",
    "channels_last": "the tensors have their channels last in memory",
}


class Factors:
    def __init__(self, sizer: Sizer, dimensions: Sequence[Dimension]) -> None:
        self._sizer, self._subject, self._trace = sizer, sizer.subject, sizer.trace
        self._wholes = [each for each in dimensions if not (each.is_part or each.only)]
        self._sized = {site for each in dimensions for site in each.sites}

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
                if factor := next(filter(None, found), None) or self._made_two(names, axis):
                    yield f"{names[0]}.shape[{axis}]", factor

    def _made_full(self, names: list[str], axis: int, other: Site) -> Factor | None:
        """Or half as long, as between one head of keys for all queries and one for each."""

        def apply(draft: Draft, how: str) -> None:
            length = draft.lengths.get(other, self._sizer.lengths[other])
            own = length if how == "full" or length % 2 else length // 2
            draft.lengths |= {(name, axis): own for name in names}

        def is_taken(how: str) -> bool:
            apply(draft := Draft(), how)
            return self._is_used(draft, (names[0], axis))

        long = f"as long as dim {other[1]} of {other[0]}"
        ways = {"full": long} | ({"half": f"half {long}"} if self._sizer.lengths[other] > 3 else {})
        words = {n: f"dim {axis} of {names[0]} is {x}" for n, x in ways.items() if is_taken(n)}
        return Factor(Sort.FULL, (*names,), words, apply) if words else None

    def _made_two(self, names: list[str], axis: int) -> Factor | None:
        """An axis that follows no other, as a page's tokens do."""

        def apply(draft: Draft, length: int) -> None:
            draft.lengths |= {(name, axis): length for name in names}

        apply(draft := Draft(), 2)
        words = {2: f"dim {axis} of {names[0]} is 2"}
        is_taken = axis > 0 and self._is_used(draft, (names[0], axis))
        return Factor(Sort.FULL, (*names,), words, apply) if is_taken else None

    def narrower_tables(self) -> Named:
        """Tables of sines and cosines for half of each head, as in a partial rotation."""
        subject, alike = self._subject, defaultdict(list)
        for name, domain in subject.domains.items():
            if domain.kind is Kind.TABLE and name not in subject.fixed:
                alike[subject.arrays[name].shape].append(name)
        for shape, names in alike.items():
            sites: list[Site] = [(name, len(shape) - 1) for name in names]

            def apply(draft: Draft, _: str, sites: list[Site] = sites) -> None:
                draft.lengths |= {
                    x: draft.lengths.get(x, self._sizer.lengths[x]) // 2 for x in sites
                }

            apply(draft := Draft(), "half")
            is_tied = any(x.sites.keys() > {*sites} for x in self._wholes)
            if is_tied and shape[-1] > 4 and self._is_used(draft, sites[0]):
                words = {"half": f"{names[0]} is half as wide"}
                yield f"{names[0]}.width", Factor(Sort.FULL, (*names,), words, apply)

    def _is_used(self, draft: Draft, site: Site) -> bool:
        """Whether the results keep their shapes, and depend on that axis to its end."""
        given, result = draft.made(self._sizer), draft.traced(self._sizer)
        if not (given and result and result.shapes == self._trace.shapes):
            return False
        return self._subject.uses_last(given, result, site)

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

        result = Draft(steps=[split]).traced(self._sizer)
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
