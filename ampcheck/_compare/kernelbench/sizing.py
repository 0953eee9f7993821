"""Chooses the sizes at which a problem is judged. That needs no solution, and is never timed."""

import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property

from ampcheck._compare.kernelbench.literals import Constants, Size, sizes_in
from ampcheck._compare.kernelbench.source import Source
from ampcheck._compare.kernelbench.survey import Survey

Lengths = dict[Size, int]
Condition = Callable[[Lengths], bool]

# In a survey's costs. A problem is judged as stated up to the first. The budgets are what it is
# shrunk to otherwise: the later ones are for a kernel that is slow to interpret.
AFFORDABLE, BUDGETS = 2**24, (2**20, 2**17, 2**14, 2**11)
_ROOM = 4  # times the first budget, for sizes that must keep more of the stated ones
_FLOORS = 7, 4, 2  # no length goes below one of these while another can still reach it


@dataclass(frozen=True)
class Sizes:
    """A problem at one set of sizes."""

    changed: tuple[tuple[Size, int], ...]
    survey: Survey = field(compare=False)
    stated: Survey = field(compare=False)

    def __str__(self) -> str:
        words = (f"{x}={n}" if x.name else f"{n} for {x}" for x, n in self.changed)
        return ", ".join(words) or "the stated sizes"

    @property
    def by_name(self) -> dict[str, int]:
        return {str(size): length for size, length in self.changed}

    def of_problem(self, source: Source) -> Source:
        return replace(source, lengths=self.changed)

    def of_solution(self, source: Source) -> Source:
        old, new = self.stated.variables, self.survey.variables
        names = [name for name in old if new.get(name, old[name]) != old[name]]
        return replace(
            source,
            lengths=tuple(pair for pair in self.changed if pair[0].is_in_class),
            stated=tuple((name, old[name]) for name in names),
            shrunk=tuple((name, new[name]) for name in names),
        )


class Sizer:
    """It remembers its surveys, so one serves all solutions. None changes what another gets."""

    def __init__(
        self, problem: Source, seed: int, max_elements: int, assume: str | None, is_chosen: bool
    ) -> None:
        """If the user has chosen sizes or a limit, only that limit makes a problem too large."""
        self.problem, self._seed, self._assume = problem, seed, assume
        self._limit, self._is_chosen = max_elements, is_chosen
        self._surveys: dict[object, Survey] = {}
        self._aligned: dict[int, Lengths] = {}
        self._stated = {size: size.stated for size in sizes_in(problem.tree())}
        self._candidates: list[Size] = []
        self._bounds: list[Size] = []  # they change no shape, as the limit of random indices
        self.stated = self._sizes(self._stated)

    @property
    def is_within_limit(self) -> bool:
        return self.stated.survey.largest <= self._limit

    def choices(self) -> Iterator[tuple[int, list[Sizes]]]:
        """For each budget, the best sizes, and others in case the reference raises on those."""
        if self.is_within_limit and (self._is_chosen or self._fits(self._stated, AFFORDABLE)):
            yield AFFORDABLE, [self.stated]
            if self._is_chosen:
                return
        for budget in (x for x in BUDGETS if not self._fits(self._stated, x)):
            aligned = self._align(budget)
            yield budget, [self._sizes(self._awkward(aligned)), self._sizes(aligned)]

    def aligned(self, budget: int) -> Sizes:
        """Halves of the stated lengths, so that most block sizes divide both or neither."""
        return self._sizes(self._align(budget))

    def tied(self, budget: int) -> Sizes | None:
        """Lengths that are equal as stated stay so."""
        lengths = self._shrunk(self._stated, budget, self._movable, self._has_its_ties)
        return self._if_affordable(lengths)

    def each_kept(self, budget: int) -> Iterator[Sizes]:
        """One length as stated, and the others short."""
        aligned = self._align(budget)
        for size in (x for x in self._movable if aligned[x] != x.stated):
            others = [x for x in self._movable if x != size]
            lengths = self._shrunk(self._stated, budget // 2, others, _keeping(size))
            yield from filter(None, [self._if_affordable(lengths)])

    def hard_coded(self, constants: Constants, sizes: Sizes) -> list[float]:
        """Those that stand for an extent of the stated problem, and no longer do at these sizes."""
        old, new = self.stated.survey.extents, sizes.survey.extents
        lost = {n for key, n in old.items() if new.get(key, n) != n and n > 4}
        forms = [x for n in lost for x in (1 / n, n**0.5, n**-0.5) if not x.is_integer()]
        return sorted(
            x
            for x in constants.candidates
            if x in lost or (x % 1 and any(math.isclose(x, y, rel_tol=1e-3) for y in forms))
        )

    def tailored(self, constants: Constants, budget: int) -> Sizes | None:
        """What a solution's numbers equal or divide as stated, they do here too.

        While that costs too much, its largest number has to divide only the counts of elements.
        """
        old, lengths = self.stated.survey.extents, self._stated

        def holds(most: float, tried: Lengths) -> bool:
            new, limits = (sizes := self._sizes(tried)).survey.extents, {"length": most}
            limits["elements"] = math.inf if most else 0
            return not self.hard_coded(constants, sizes) and not any(
                old[key] % x == 0 != new[key] % x
                for key in new.keys() & old
                for x in constants.integers
                if x <= limits.get(key[1], 0)
            )

        for most in [*sorted(constants.integers, reverse=True), 1, 0]:
            if (condition := functools.partial(holds, most))(self._align(budget)):
                return self.aligned(budget)
            lengths = self._shrunk(lengths, budget, self._movable, condition)
            if found := self._if_affordable(lengths):
                return found
        return None

    def least(self, one: Sizes, other: Sizes) -> Sizes | None:
        """The shorter of each length, if the reference takes that."""
        first, second = (self._stated | dict(x.changed) for x in (one, other))
        lengths = {size: min(first[size], second[size]) for size in first}
        return self._sizes(lengths) if self._is_valid(lengths) else None

    def _sizes(self, lengths: Lengths) -> Sizes:
        changed = tuple((size, n) for size, n in lengths.items() if n != size.stated)
        if changed not in self._surveys:
            source = replace(self.problem, lengths=changed)
            self._surveys[changed] = Survey.of(source, self._seed, self._assume)
        return Sizes(changed, self._surveys[changed], self._surveys[()])

    def _survey(self, lengths: Lengths) -> Survey:
        return self._sizes(lengths).survey

    def _is_valid(self, lengths: Lengths) -> bool:
        return self._survey(lengths).stands_for(self.stated.survey)

    def _fits(self, lengths: Lengths, budget: int) -> bool:
        survey = self._survey(lengths)
        return survey.cost <= budget and survey.largest <= self._limit and not survey.is_too_long

    def _if_affordable(self, lengths: Lengths) -> Sizes | None:
        most = max(_ROOM * BUDGETS[0], 2 * self._survey(self._align(BUDGETS[0])).cost)
        return self._sizes(lengths) if self._fits(lengths, most) else None

    def _has_its_ties(self, lengths: Lengths) -> bool:
        pairs = {(size.stated, lengths[size]) for size in self._movable}
        return len(pairs) == len(dict(pairs))

    def _align(self, budget: int) -> Lengths:
        if budget not in self._aligned:
            self._aligned[budget] = self._shrunk(self._stated, budget, self._movable)
        return self._aligned[budget]

    @cached_property
    def _movable(self) -> dict[Size, set[str]]:
        """The sizes that can change, each with the reductions that it makes shorter.

        A number in a class changes only if it has to, since the solution's code changes with it.
        """
        self._candidates = [size for size in self._stated if not size.is_in_class]
        found = self._roles()
        if not self._fits(self._shrunk(self._stated, AFFORDABLE, found, roles=found), AFFORDABLE):
            self._candidates = list(self._stated)
            found = self._roles()
        return found

    def _roles(self) -> dict[Size, set[str]]:
        found, old, self._bounds = {}, self.stated.survey, []
        inert = []
        for size in self._candidates:
            if lengths := next(self._moves(self._stated, size, _halved(size.stated)), None):
                new = self._survey(lengths)
                if new.extents != old.extents or new.largest != old.largest or old.is_too_long:
                    pairs = new.reductions.items()
                    found[size] = {x for x, n in pairs if n <= 0.75 * old.reductions.get(x, 0)}
                elif not size.is_in_class:
                    inert.append(size)
        self._bounds = inert
        return found

    def _shrunk(
        self,
        lengths: Lengths,
        budget: int,
        sizes: Collection[Size],
        holds: Condition = lambda _: True,
        roles: Mapping[Size, set[str]] | None = None,
    ) -> Lengths:
        """Halves the length that can spare most, until the problem fits or none can."""
        roles = self._movable if roles is None else roles
        for floor in _FLOORS:
            # What halving each saved when that was not worth it. It may be, once others are short.
            saves = dict.fromkeys(sizes, math.inf)
            while not self._fits(lengths, budget):
                old = self._survey(lengths)
                free = [x for x in saves if saves[x] > old.cost / 100]
                if not free:
                    break
                size = max(free, key=lambda x: _spare(lengths[x], roles[x], old))
                moves = self._moves(lengths, size, _halved(lengths[size]), floor)
                new = next(filter(holds, moves), None)
                saved = old.cost - self._survey(new).cost if new else 0
                if new and (old.is_too_long or saved > old.cost / 100):
                    lengths = new
                else:
                    saves[size] = saved
        return lengths

    def _awkward(self, lengths: Lengths) -> Lengths:
        """Each length a little shorter, unlike the others, and odd if the reference allows it."""
        done = {size for size in lengths if lengths[size] == size.stated < 16}
        for size in sorted(self._movable, key=lengths.__getitem__):
            if size in done:
                continue
            for length in _ragged(lengths[size], {lengths[x] for x in lengths if x != size}):
                moves = self._moves(lengths, size, length)
                if new := next((x for x in moves if all(x[y] == lengths[y] for y in done)), None):
                    done |= {x for x in new if new[x] != lengths[x] and x not in self._bounds}
                    lengths = new
                    break
        return lengths

    def _moves(
        self, lengths: Lengths, size: Size, length: int, floor: int = 2
    ) -> Iterator[Lengths]:
        """The valid ways to give a size that length. Others may have to follow in proportion."""
        ratio = Fraction(length, lengths[size])
        for powers in self._groups(size):
            new = {x: lengths[x] * ratio**power for x, power in (powers | {size: 1}).items()}
            # A deep network of two channels would hardly depend on its input.
            floors = {x: _FLOORS[0] if x.is_in_class else floor for x in new}
            if all(n.denominator == 1 and n >= floors[x] for x, n in new.items()):
                found = lengths | {x: int(n) for x, n in new.items()}
                found |= {x: length for x in self._bounds if x.stated == size.stated}
                if self._is_valid(found):
                    yield found

    def _groups(self, size: Size) -> Iterator[dict[Size, int]]:
        """Sizes that may be tied to this one, each with the power by which it would follow."""
        others = [x for x in self._candidates if x != size]
        equal = {x: 1 for x in others if x.stated == size.stated}
        related = [x for x in others if math.gcd(x.stated, size.stated) in (x.stated, size.stated)]
        yield {}
        yield from ({x: 1} for x in related)
        yield equal
        multiples = [x for x in related if x.stated > size.stated]
        yield from (equal | {x: power} for x in multiples for power in (1, 2))
        yield dict.fromkeys(related, 1)


def _keeping(size: Size) -> Condition:
    return lambda lengths: lengths[size] == size.stated


def _halved(length: int) -> int:
    """About half. A length that only small powers of two divide stays so."""
    twos = length & -length
    if length // twos < 16 and twos > 2:
        return length // 2
    twos = twos if 4 * twos <= length else 1
    return (length // 2 // twos | 1) * twos


def _ragged(length: int, others: set[int]) -> Iterator[int]:
    """Lengths from a half of this one up to it: odd ones, and then odd multiples of more."""
    steps = {x for x in others if x > 1 and length % x == 0} | {2**n for n in range(12)}
    for step in sorted(x for x in steps if 2 * x < length):
        odd = int(0.77 * length / step) | 1
        near = [x * step for x in (odd, odd + 2, odd - 2) if length / 2 < x * step < length]
        yield from sorted(near, key=others.__contains__)[:1]


def _spare(length: int, reductions: set[str], survey: Survey) -> float:
    """The length, or less if it is that of a reduction, which has to stay long."""
    found = [float(length)]
    for name in reductions:
        terms = survey.reductions.get(name, length)
        spare = terms / 16 if name in survey.products else terms**0.5 / 3
        found.append(spare * max(length / terms, 1))  # a length may hold many short reductions
    return min(found)
