"""A search in words: what a failure needs, how to exclude it, and what was covered."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ampcheck._search.dimensions import Dimension
from ampcheck._search.drafts import Sort
from ampcheck._search.factors import LAYOUT
from ampcheck._search.search import Search
from ampcheck._search.shrinking import Failure
from ampcheck._search.space import UNUSED, Changes, Space
from ampcheck._search.subject import Site
from ampcheck._search.trials import Outcome, Trials

Seen = Mapping[str, Mapping[Outcome, set[Any]]]  # by what was varied, its values by outcome


@dataclass(frozen=True)
class Exclusion:
    """A contract under which an input is no longer tried."""

    arguments: tuple[str, ...]
    condition: str | None = None  # on those. Without one, they are kept as they are
    pins: bool = False  # whether that allows only the example's length


@dataclass
class Coverage:
    """Of one argument."""

    varied: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)
    has_values: bool = False  # whether other values are among what was varied


def needs_of(space: Space, failure: Failure) -> str:
    """A sentence such as: It fails when dim 1 of x is 33; passes at 32."""
    parts, notes = [], []
    for name, value in sorted(failure.needs.items(), key=lambda x: x[0] in space.dimensions):
        parts.append(space.words(name, value))
        if dimension := space.dimensions.get(name):
            if dimension.is_part:
                other, axis = _sibling(space, dimension)
                parts[-1] += f", unlike dim {axis} of {other}"
                continue
            seen = sorted(failure.outcomes[name].items())
            good, bad = ([n for n, x in seen if x is y] for y in (Outcome.PASSED, Outcome.FAILED))
            nearest = [n for n in good if n < value][-1:] or good[:3]
            parts[-1] += f"; passes at {_lengths(dimension, nearest)}" * bool(nearest)
            notes += [f"It also fails at {_lengths(dimension, bad[1:4])}."] * bool(bad[1:])
    return " ".join(
        [f"It fails when {', and when '.join(parts)}.", *notes[: len(failure.outcomes) == 1]]
    )


def _sibling(space: Space, part: Dimension) -> Site:
    """An axis that is as long as this one in the example."""
    return next(site for site in space.whole_of(part).sites if site not in part.sites)


def _lengths(dimension: Dimension, units: Iterable[int]) -> str:
    return ", ".join(str(dimension.length_at(each)) for each in units)


def exclusion_of(search: Search, changes: Changes, needs: Changes, outcome: Outcome) -> Exclusion:
    """For the inputs with this outcome. `needs` are those of the `changes` that they all have."""
    space = search.space
    odd = {name for name, each in space.factors.items() if each.sort is Sort.VALUES}
    found = {name: _exclusion(search, changes, needs, name, outcome) for name in needs}

    def width(name: str) -> tuple[bool, ...]:
        """A rule for a size excludes least, and pinning one most. Odd values are rare."""
        is_pinned, has_rule = found[name].pins, bool(found[name].condition)
        return is_pinned, not has_rule, name not in odd, name == LAYOUT

    return found[min(sorted(needs), key=width)]


def _exclusion(
    search: Search, changes: Changes, needs: Changes, name: str, outcome: Outcome
) -> Exclusion:
    """By the one of that name."""
    space = search.space
    if not (dimension := space.dimensions.get(name)):
        factor = space.factors[name]
        has_nans = factor.sort is Sort.VALUES and needs[name] == "nan"
        no_nans = " and ".join(f"not {each}.isnan().any()" for each in factor.arguments)
        return Exclusion(factor.arguments, no_nans if has_nans else None)
    tensor, axis = dimension.shown[0]
    size = f"{tensor}.shape[{axis}]"
    if dimension.is_part:
        other, its_axis = _sibling(space, dimension)
        return Exclusion((tensor, other), f"{size} == {other}.shape[{its_axis}]")
    lengths: dict[Outcome, set[int]] = defaultdict(set)
    for trial in search.trials.by_name.values():
        own = {n: x for n, x in search.own(trial.changes).items() if n in needs or n not in changes}
        if own.keys() == needs.keys() and all(own[n] == x for n, x in needs.items() if n != name):
            lengths[trial.outcome].add(dimension.length_at(own[name]))
    good = {dimension.length, *lengths[Outcome.PASSED]}
    bad = {dimension.length_at(needs[name]), *lengths[outcome]}
    step = 2 * max(n & -n for n in bad)  # the least power of two that divides none of them
    if max(good) < min(bad):
        return Exclusion((tensor,), f"{size} <= {max(good)}")
    if max(bad) < min(good) <= 4:
        return Exclusion((tensor,), f"{size} >= {min(good)}")
    if min(bad) and dimension.length % step == 0:
        while dimension.length % step == 0:
            times = max(min(bad) // step + 1, 3) | 1
            odd_multiple = {
                **search.base,
                **changes,
                **needs,
                name: dimension.units_at(times * step),
            }
            if search.trials.tried(odd_multiple).outcome is not outcome:
                return Exclusion((tensor,), f"{size} % {step} == 0")
            step *= 2
        if dimension.length.bit_count() == 1:
            return Exclusion((tensor,), f"{size}.bit_count() == 1")
    return Exclusion((tensor,), f"{size} == {dimension.length}", pins=True)


def coverage_of(trials: Trials, tied: Mapping[str, str]) -> dict[str, Coverage]:
    """By argument. `tied` says why a dimension was given up."""
    space = trials.space
    seen: dict[str, dict[Outcome, set[Any]]] = defaultdict(lambda: defaultdict(set))
    for trial in trials.by_name.values():
        for name, value in trial.changes.items() if tied.keys().isdisjoint(trial.changes) else ():
            seen[name][trial.outcome].add(value)
    found: dict[str, Coverage] = defaultdict(Coverage)
    for name, is_varied, words in _sizes(space, seen, tied):
        (found[name].varied if is_varied else found[name].kept).append(words)
    for name, is_varied, words in _factors(space, seen):
        (found[name].varied if is_varied else found[name].kept).append(words)
        found[name].has_values |= is_varied
    for name in (n for n, x in space.subject.scalars.items() if x.is_option and n not in found):
        if source := space.sizer.derived.get(name):
            found[name].varied.append(f"it follows {source}")
        else:
            why = "the reference gives no other result for the values that were tried"
            found[name].kept.append(space.subject.fixed.get(name, why))
    return found


def _sizes(space: Space, seen: Seen, tied: Mapping[str, str]) -> Iterator[tuple[str, bool, str]]:
    lengths: dict[Outcome, dict[Site, set[int]]] = defaultdict(lambda: defaultdict(set))
    for name, dimension in space.dimensions.items():
        for outcome, values in seen[name].items():
            for site, length in (x for units in values for x in dimension.lengths(units).items()):
                lengths[outcome][site].add(length)
    free = {site: name for name, each in space.dimensions.items() for site in each.sites}
    for site, length in space.sizer.lengths.items():
        name, axis = site
        what = "it" if axis is None else f"dim {axis}"
        judged = lengths[Outcome.PASSED][site] | lengths[Outcome.FAILED][site]
        if others := sorted(judged - {length}):
            yield name, True, f"{what} was {', '.join(map(str, others))}"
        if refused := sorted(lengths[Outcome.REFUSED][site] - judged - {length}):
            yield name, False, f"the kernel refuses where {what} is {', '.join(map(str, refused))}"
        is_full = Outcome.PASSED in seen[f"{name}.shape[{axis}]"]
        if not (others or refused or is_full) and (axis is not None or site in free):
            reasons = (
                space.subject.fixed.get(name),
                space.why_kept,
                space.pinned.get(length),
                tied.get(free.get(site, "")),
                site in free and "no other length was allowed, or the search ended first",
                "the reference takes none of the other lengths that were tried",
            )
            yield name, False, f"{what} stayed {length}, since {next(filter(None, reasons))}"


def _factors(space: Space, seen: Seen) -> Iterator[tuple[str, bool, str]]:
    for name, factor in space.factors.items():
        for value, words in ((each, factor.values[each]) for each in factor.alone):
            outcomes = {outcome for outcome, values in seen[name].items() if value in values}
            if outcomes & {Outcome.PASSED, Outcome.FAILED}:
                yield from ((each, True, words) for each in factor.arguments)
            elif name != UNUSED:
                why = "not allowed" if outcomes else "not reached"
                why = "refused by the kernel" if Outcome.REFUSED in outcomes else why
                yield from ((each, False, f"{words} ({why})") for each in factor.arguments)
