"""Chooses the inputs to try, and learns from each what the kernel takes."""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

from ampcheck._search.dimensions import Dimension
from ampcheck._search.domains import Random
from ampcheck._search.drafts import Sort
from ampcheck._search.factors import LAYOUT
from ampcheck._search.space import UNUSED, Changes
from ampcheck._search.trials import Outcome, Trials
from ampcheck._search.values import WITH_OPTIONS

INPUTS = 92  # that a search of the usual effort gives the kernel, besides those of shrinking
_COMBINATIONS = 10
_SMALL = 2**15  # the cost to which an example is shortened
_LITTLE_WORK = 0.02  # the same for an interpreter. An input with more counts as several
# The last block of the longest is nearly full, since the loss of one element would not show there.
LONG = (2**16 + 2**12 - 1, 2**12 + 2**9 - 1, 2**10 + 1, 2**8 + 1)


class Search:
    def __init__(
        self, trials: Trials, effort: float = 1, work: float = 0, taken: Collection[str] = ()
    ) -> None:
        """`work` is the example's, if it is interpreted. `taken` are the layouts and the values, by
        their names, in which it has passed.
        """
        self._taken = taken
        self.trials, self.space, self._effort, self._work = trials, trials.space, effort, work
        self.base: dict[str, int] = {}  # shorter dimensions, on which the kernel is right
        self.settled: set[str] = set()  # what is no longer varied, as it is known to fail
        self._wholes = [x for x in self.space.dimensions.values() if not (x.is_part or x.only)]
        self._ragged: dict[str, int] = {}
        self._passed: dict[str, list[Any]] = defaultdict(list)  # the values of each factor
        self._refused: dict[str, set[Any]] = defaultdict(set)

    def failures(self) -> Iterator[Changes]:
        """The inputs that fail. Between two of them, the caller may `settle` what they need."""
        left, usual_work = INPUTS * self._effort, max(self._work / 2, _LITTLE_WORK)
        for changes in itertools.chain(self._shortened(), self._candidates()):
            own = self.own(changes)
            if left <= 0:
                return
            if not self.settled.isdisjoint(own):
                continue
            is_new, trial = not self.trials.known(changes), self.trials.tried(changes)
            has_run = trial.outcome not in (Outcome.INVALID, Outcome.TOO_COSTLY)
            left -= is_new * max(has_run, trial.work / usual_work)
            for name, value in own.items():
                if trial.outcome is Outcome.PASSED and value not in self._passed[name]:
                    self._passed[name].append(value)
                elif trial.outcome is Outcome.REFUSED and len(own) == 1:
                    self._refused[name].add(value)
            if trial.outcome is Outcome.FAILED and is_new:
                yield trial.changes

    def own(self, changes: Changes) -> dict[str, Any]:
        """Those that the base does not have."""
        return {name: x for name, x in changes.items() if self.base.get(name, ...) != x}

    def settle(self, needs: Changes) -> None:
        """Stops varying these. Integers get other values with their size or their bound too."""
        self.settled.update(needs)
        parts = {n: self.space.whole_of(x) for n, x in self.space.dimensions.items() if x.is_part}
        unequal = [parts[name] for name in parts.keys() & needs]
        self.settled.update(name for name, whole in parts.items() if whole in unequal)
        for name, factor in self.space.factors.items():
            if factor.sort is Sort.INTEGERS:
                sites = {x for x in self.space.sizer.lengths if x[0] in factor.arguments}
                sites.update(*self.space.sizer.roles[factor.arguments[0]].bounds)
                sizes = {n for n, x in self.space.dimensions.items() if sites & x.sites.keys()}
                self.settled |= sizes if name in needs else {name} if sizes & {*needs} else set()

    def _shortened(self) -> Iterator[Changes]:
        """Each that passes at a lower cost becomes the base of all later inputs."""
        wholes, work = sorted(self._wholes, key=lambda each: -each.length), self._work
        # An axis with room for several blocks is cut last.
        steps = [(x, 128 if x.length > 128 else 2) for x in wholes if not 16 < x.length <= 128]
        for dimension, length in steps + [(x, n) for n in (32, 8) for x in wholes]:
            changes = self.base | {dimension.name: (units := dimension.units_at(length))}
            if units >= self._units(dimension) or self._refused[dimension.name]:
                continue
            cost, room = self.trials.cost(self.base), 1 + (length == 8)
            is_large = cost > _SMALL * room and self.trials.cost(changes) < 0.8 * cost
            if is_large or work > _LITTLE_WORK * room:
                yield changes
                trial = self.trials.known(changes)
                if (
                    trial
                    and trial.outcome is Outcome.PASSED
                    and (is_large or trial.work < 0.8 * work)
                ):
                    self.base, work = changes, trial.work

    def _units(self, dimension: Dimension) -> int:
        return self.base.get(self.space.whole_of(dimension).name, dimension.units)

    def _candidates(self) -> Iterator[Changes]:
        """The likeliest to show a bug come first, since the search may end anywhere."""
        factors, dimensions = self.space.factors, self.space.dimensions
        singles = [[{name: value} for value in x.alone] for name, x in factors.items()]
        rounds = itertools.zip_longest(*singles, *map(self._resized, dimensions.values()))

        def alone(count: int | None) -> Iterator[Changes]:
            return (self.base | x for each in itertools.islice(rounds, count) for x in each if x)

        random = self.space.sizer.random("combinations")
        yield from alone(3)
        yield from self._together()
        yield from self._long_axes()
        count = min(_COMBINATIONS, 2 * len([*filter(self._passed.get, factors)]) + len(dimensions))
        yield from (self._with_new_pairs(random) for _ in range(count // 2))
        yield from self._several_blocks()
        yield from alone(2)
        yield from self._options_in_turn()
        yield from self._in_other_layouts()
        yield from self._second_chances()
        yield from self._larger_options()
        yield from self._at_equalities()
        yield from self._at_boundaries(1)
        yield from (self._with_new_pairs(random) for _ in range(count - count // 2))
        yield from alone(None)
        yield self.base | self._widest()
        yield from (self.base | {each.name: 0} for each in self._wholes if each.least < 1)
        yield from itertools.chain(self._at_boundaries(0), self._at_boundaries(-1))
        for _ in range(int(4 * INPUTS * (self._effort - 1))):
            yield self._combination(random, is_wild=True)

    def _resized(self, dimension: Dimension) -> Iterator[Changes]:
        return ({dimension.name: units} for units in self._lengths(dimension))

    def _lengths(self, dimension: Dimension) -> Iterator[int]:
        n = self._units(dimension)
        if dimension.only or dimension.is_part:
            yield from dimension.only or (1, max(n // 2 - 1, 2), n + 3)
            return
        yield from (n + 1, 1)
        if n + 1 in self._refused[dimension.name] or not self._passed[dimension.name]:
            # The least step that the kernel takes is the likeliest to leave it a partial block.
            steps = (n + step for step in (2, 8, 16, 32, 64) if step < n)
            yield from itertools.takewhile(lambda _: not self._has_longer(dimension), steps)
            yield from (2 * n, max(n // 2, 1), 3 * n, dimension.units_at(8 if n > 16 else 64))
        else:
            yield 3 if n > 4 else 7
            yield from [min(dimension.units, 256) + 1] * (n < dimension.units)
            yield from [n + 8] * (n > 8)  # which a vectorised path takes, with a partial block
            yield from (n - 1 if n > 8 else 33, 2, 2 * n)

    def _has_longer(self, dimension: Dimension) -> bool:
        return any(units > self._units(dimension) for units in self._passed[dimension.name])

    def _widest(self) -> dict[str, int]:
        """Each dimension at the longest that has passed, short of very long."""
        free = (x for x in self._wholes if x.name not in self.settled)
        known = {x.name: [n for n in self._passed[x.name] if n <= 2 * x.units + 33] for x in free}
        return {name: max(each) for name, each in known.items() if each}

    def _in_other_layouts(self) -> Iterator[Changes]:
        """A launcher may have its own path for a layout, or take an axis of 1 for contiguous."""
        known = self.space.factors[LAYOUT].values if LAYOUT in self.space.factors else {}
        if not (layouts := [each for each in known if each in self._taken]):
            return
        for each in (x for x in self._wholes if 1 in self._passed[x.name]):
            yield self.base | {LAYOUT: layouts[0], each.name: 1}
        options = self._first_of(Sort.OPTION, Sort.ADDED)
        yield from (self.base | options | {LAYOUT: x} for x in (layouts[0], layouts[-1]))
        yield from (
            self.base | {LAYOUT: layouts[-1], name: x} for name, x in [*options.items()][:4]
        )

    def _together(self) -> Iterator[Changes]:
        """All dimensions short, and all ragged. Those and odd integers, with all options."""
        passed = {n: x for n, x in self._passed.items() if x and n not in self.settled}
        sizes = {each.name: passed[each.name] for each in self._wholes if each.name in passed}
        short = {name: min(each) for name, each in sizes.items()}
        ragged = {name: max(each, key=lambda n: n % 2 and n > 1) for name, each in sizes.items()}
        factors = [(n, x.sort, passed[n]) for n, x in self.space.factors.items() if n in passed]
        options = self._first_of(Sort.OPTION, Sort.ADDED, Sort.FULL)
        odd = [{name: x[0]} for name, sort, x in factors if sort is Sort.INTEGERS]
        unused = [each | {UNUSED: "nan"} for each in odd]
        self._ragged = ragged
        for each in (short, ragged, *unused, *(options | x for x in (ragged, short, *odd))):
            yield self.base | each

    def _options_in_turn(self) -> Iterator[Changes]:
        """Each alone where all sizes are ragged, since one option may hide another's fault."""
        options = self._first_of(Sort.OPTION, Sort.ADDED, Sort.LEFT_OUT)
        yield from (self.base | self._ragged | {name: x} for name, x in [*options.items()][:8])
        factors = self.space.factors.items()
        odd = [
            (n, v)
            for n, x in factors
            if x.sort is Sort.VALUES
            for v in WITH_OPTIONS
            if v in x.values
        ]
        settings = [(n, [*x.values]) for n, x in factors if x.sort is Sort.OPTION]
        highest = [{n: max(each)} for n, each in settings if all(type(x) is float for x in each)]
        flags = [{n: each[0]} for n, each in settings if type(each[0]) in (bool, str)]
        for name, value in (each for each in odd if each[1] in self._taken):
            for each in [
                self._first_of(Sort.OPTION),
                *(highest if value == "large" else flags)[:3],
            ]:
                yield from [self.base | each | {name: value}] * bool(each)

    def _larger_options(self) -> Iterator[Changes]:
        """At the example's sizes, since a window or a group may be longer than a shortened axis."""
        usual = {name: self.space.dimensions[name].units for name in self.base}
        for name in self._first_of(Sort.OPTION) if usual else ():
            old = self.space.subject.scalars[name].value
            if type(old) is int and (larger := [x for x in self._passed[name] if x >= 2 * old > 8]):
                yield usual | {name: min(larger)}

    def _at_equalities(self) -> Iterator[Changes]:
        """A launcher may have a path of its own for two sizes, or for a size and an option."""
        numbers, options = self.space.subject.equalities, self._first_of(Sort.OPTION)
        singles = [{x.name: x.units_at(n)} for n in numbers for x in self._wholes]
        singles += [{x: n} for n in numbers for x in options if n in self.space.factors[x].values]
        pairs = (a | b for a, b in itertools.combinations(singles, 2) if a.keys() != b.keys())
        yield from (self.base | each for each in itertools.islice(pairs, 12))

    def _first_of(self, *sorts: Sort) -> dict[str, Any]:
        """For each factor of these sorts, the first value that has passed."""
        names = (
            n for n, x in self.space.factors.items() if x.sort in sorts and n not in self.settled
        )
        return {name: self._passed[name][0] for name in names if self._passed[name]}

    def _several_blocks(self) -> Iterator[Changes]:
        """Options and odd values on an axis that spans the kernel's largest block twice."""
        block = min(max([128, *self.space.subject.boundaries]), 2**15)
        factors = self.space.factors.items()
        values = [
            {n: x} for n, each in factors if each.sort is Sort.VALUES for x in self._passed[n]
        ]
        options = self._first_of(Sort.OPTION, Sort.ADDED, Sort.INTEGERS, Sort.FULL)
        for dimension in self._wholes:
            units = max(dimension.units_at(2 * block), dimension.units)
            units += self._units(dimension) + 1 in self._passed[dimension.name]
            long, (name, axis) = self._tiny(dimension) | {dimension.name: units}, dimension.shown[0]
            is_row = (
                name == next(iter(self.space.subject.arrays))
                and axis == self.space.subject.arrays[name].ndim - 1
            )
            yield from (long | each for each in [options] * bool(options) + values[: 3 * is_row])

    def _second_chances(self) -> Iterator[Changes]:
        """Integers that need another option, as labels that are all ignored need a sum."""
        factors = self.space.factors.items()
        options = [
            {n: x} for n, each in factors if each.sort is Sort.OPTION for x in self._passed[n]
        ]
        for name, factor in (each for each in factors if each[1].sort is Sort.INTEGERS):
            for own in (self.base | {name: value} for value in factor.values):
                if (trial := self.trials.known(own)) and trial.outcome is Outcome.INVALID:
                    yield from (own | option for option in options[:8])

    def _tiny(self, but: Dimension) -> dict[str, int]:
        """The least lengths that have passed. Rows of 1 or 2 would make many results trivial."""
        found = dict(self.base)
        for each in (x for x in self._wholes if x is not but and x.name not in self.settled):
            name, axis = each.shown[0]
            least = 3 if axis == self.space.subject.arrays[name].ndim - 1 else 1
            known = [self._units(each), *self._passed[each.name]]
            found[each.name] = min([x for x in known if each.length_at(x) >= least] or known)
        return found

    def _long_axes(self) -> Iterator[Changes]:
        """Each dimension at the greatest length that the kernel takes and we can afford."""
        for dimension in self._wholes:
            yield from self._longest(dimension, self._tiny(dimension))
            # Few queries make many keys cheap.
            for part in (x for x in self.space.dimensions.values() if x.is_part and not x.only):
                if self.space.whole_of(part) is dimension and 1 in self._passed[part.name]:
                    yield from self._longest(dimension, self._tiny(dimension) | {part.name: 1})

    def _longest(self, dimension: Dimension, others: Changes) -> Iterator[Changes]:
        is_round = self._units(dimension) + 1 in self._refused[dimension.name]

        def at(length: int) -> Changes:
            units = dimension.units_at(length)
            return {**others, dimension.name: units + -units % self._units(dimension) * is_round}

        # The longest waits for the next, since a kernel's memory may grow with the square.
        for length in (each for each in LONG[1:] if each > dimension.length):
            yield at(length)
            trial = self.trials.known(at(length))
            if not trial or trial.outcome in (Outcome.PASSED, Outcome.FAILED):
                yield from [at(LONG[0])] * (length == LONG[1])
                return
        yield from [at(LONG[0])] * (LONG[1] <= dimension.length < LONG[0])

    def _at_boundaries(self, shift: int) -> Iterator[Changes]:
        """Beside the kernel's block sizes, and the lengths at which its launcher may switch."""
        for boundary in self.space.subject.boundaries[: math.ceil(4 * self._effort)]:
            for dimension in self._wholes:
                own = {dimension.name: (units := dimension.units_at(boundary) + shift)}
                if units > 0 and units not in self._passed[dimension.name]:
                    yield (self._tiny(dimension) if self.trials.long(own) else self.base) | own

    def _with_new_pairs(self, random: Random) -> Changes:
        """Of several combinations, the one with most pairs that no input has had yet."""

        def pairs(changes: Changes) -> set[object]:
            own = sorted(self.own(changes).items(), key=str)
            return {
                x for x in itertools.combinations(own, 2) if dict(x).keys() & self.space.factors
            }

        trials = (x for x in self.trials.by_name.values() if x.outcome is not Outcome.TOO_COSTLY)
        known = set[object]().union(*(pairs(each.changes) for each in trials))
        candidates = [self._combination(random) for _ in range(16)]
        return max(candidates, key=lambda each: len(pairs(each) - known) / (len(each) + 2))

    def _combination(self, random: Random, is_wild: bool = False) -> Changes:
        """Of values that have each passed. With `is_wild`, lengths may be any."""
        found: dict[str, Any] = dict(self.base)

        def maybe(name: str, values: list[Any], chance: float) -> bool:
            if is_taken := bool(values) and name not in self.settled and random.random() < chance:
                found[name] = values[random.integers(len(values))]
            return is_taken

        for name, each in self.space.dimensions.items():
            lengths = [x for x in self._passed[name] if x <= 2 * self._units(each) + 33]
            if is_wild and not (each.only or self._refused[name]):
                lengths = [int(2 ** random.uniform(0, math.log2(4 * self._units(each) + 64)))]
            maybe(name, lengths, 0.3 if each.is_part else 0.7)
        has_pattern = False
        for name in random.permutation(list(self.space.factors)).tolist():
            if self.space.factors[name].sort is not Sort.VALUES:
                maybe(name, self._passed[name], 0.55)
            elif not has_pattern:
                has_pattern = maybe(name, self._passed[name], 0.25)
        return found
