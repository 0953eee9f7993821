"""Finds a call's dimensions: the sets of axes and integers that change length together."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction

from ampcheck._search.integers import Use
from ampcheck._search.sizing import Sizer
from ampcheck._search.subject import Site, Trace

_MOST_PROBES = 48  # for the axes of one length
_MOST_LENGTHS = 12
_SMALL = 2**14  # elements, above which a dimension is shortened for the further probes


@dataclass(frozen=True)
class Dimension:
    """Each of its axes and integers has some elements for each of its units, rounded up."""

    sites: Mapping[Site, tuple[Fraction, int]]  # that number, and how many more it has
    units: int  # in the example
    shown: tuple[Site, ...]  # the axes that it is named after
    is_part: bool = False  # of another, whose axes it makes unequal
    least: int = 1  # units
    only: Sequence[int] = ()  # if any, the only other units that it may have
    follows: Sequence[tuple[str, int]] = field(default_factory=tuple)  # the outputs' axes that do

    @property
    def name(self) -> str:
        return "=".join(f"{tensor}.shape[{axis}]" for tensor, axis in self.shown)

    @property
    def words(self) -> str:
        return " and ".join(f"dim {axis} of {tensor}" for tensor, axis in self.shown)

    @property
    def length(self) -> int:
        return self.length_at(self.units)

    def length_at(self, units: int) -> int:
        return self.lengths(units)[self.shown[0]]

    def units_at(self, length: int) -> int:
        """Rounded up."""
        step, extra = self.sites[self.shown[0]]
        return math.ceil((length - extra) / step)

    def lengths(self, units: int) -> dict[Site, int]:
        return {site: math.ceil(step * units) + more for site, (step, more) in self.sites.items()}


class Finder:
    def __init__(self, sizer: Sizer, pinned: Mapping[int, str]) -> None:
        """No axis with a `pinned` length changes."""
        self._sizer, self._subject = sizer, sizer.subject
        self._base: dict[Site, int] = {}  # shorter dimensions, which make probes cheap
        self._traces: dict[object, Trace | None] = {}
        # Offsets have one element more than there are segments.
        offsets = [name for name, x in sizer.roles.items() if x.use is Use.OFFSETS]
        self._extra: dict[Site, int] = {(name, 0): 1 for name in offsets}
        self._bounding = {site for role in sizer.roles.values() for x in role.bounds for site in x}
        self._by_length: dict[int, list[Site]] = defaultdict(list)
        for site, length in sizer.lengths.items():
            is_free = site[0] not in self._subject.fixed and site[0] not in sizer.derived
            if is_free and length > 0 and length not in pinned and not sizer.is_tuning(site[0]):
                self._by_length[length - self._extra.get(site, 0)].append(site)

    def dimensions(self) -> list[Dimension]:
        found, left = [], []
        lengths = sorted(
            (n for n, x in self._by_length.items() if n > 1 and _axes(x)), reverse=True
        )
        for length in lengths[:_MOST_LENGTHS]:
            own, rest = self._of_length(length)
            found += own
            left += [(length, rest)] * bool(_axes(rest))
            for each in own:
                self._shorten(each)
        found += self._in_proportion(left)
        found += self._of_ones()
        order = list(self._sizer.lengths)
        return sorted(
            map(self._finished, found), key=lambda x: (x.is_part, order.index(x.shown[0]))
        )

    def _trace(self, lengths: Mapping[Site, int]) -> Trace | None:
        lengths = {**self._base, **lengths}
        if (key := frozenset(lengths.items())) not in self._traces:
            given = self._sizer.sized(lengths)
            self._traces[key] = self._subject.run(given) if given else None
        return self._traces[key]

    def _made(self, sites: Iterable[Site], units: int) -> Dimension:
        sizes = {x: (self._sizer.lengths[x], self._extra.get(x, 0)) for x in sites}
        steps = {
            site: (Fraction(length - extra, units), extra)
            for site, (length, extra) in sizes.items()
        }
        return Dimension(
            steps, units, (min(_axes(steps), key=lambda x: (steps[x][0] < 1, steps[x][1])),)
        )

    def _is_free(self, dimension: Dimension) -> bool:
        """Both ways, since a loop over one tensor's length does not mind if another is longer."""
        for role in (each for each in self._sizer.roles.values() if each.is_certain):
            # Offsets cut several tensors alike, and a reference does not mind if one is longer.
            if len({x in dimension.sites for x in _axes(each[0] for each in role.bounds)}) > 1:
                return False
        units = dimension.units
        others = (units + 1, units - 1) if units > 1 else (2, 3)
        return all(self._trace(dimension.lengths(each)) for each in others)

    def _of_length(self, length: int) -> tuple[list[Dimension], list[Site]]:
        """The dimensions among the sites of this length, and the sites that are in none."""
        left, groups, has_parts = list(self._by_length[length]), [], True
        most, whole = len(self._traces) + _MOST_PROBES, list(self._by_length[length])

        def is_free(sites: Sequence[Site]) -> bool:
            return bool(_axes(sites)) and self._is_free(self._made(sites, length))

        while _axes(left):
            within = itertools.takewhile(lambda _: len(self._traces) < most, self._subsets(left))
            if not (
                group := next(filter(is_free, itertools.chain(within, [left, _axes(left)])), None)
            ):
                break
            groups.append(list(group))
            left = [site for site in left if site not in group]
        if _axes(left) and groups and is_free(whole):
            groups, left = [whole], []
        merged = [site for group in groups for site in group]
        if (
            groups[1:]
            and any(self._is_idle(self._made(x, length)) for x in groups)
            and is_free(merged)
        ):
            groups, has_parts = [merged], False
        # An integer of this length that the reference does not miss may still be the kernel's size.
        numbers = [site for site in left if site[1] is None and not self._is_window(site)]
        needed = [site for site in numbers if self._only_kernel_reads(site[0])]
        if groups and (needed or (numbers and len(groups) == 1)):
            joined = next(filter(is_free, (merged + numbers, merged + needed)), merged)
            if len(groups) == 1 or joined != merged:
                groups, left = [joined], [site for site in left if site not in joined]
        found = [self._made(group, length) for group in groups]
        return [x for each in found for x in self._with_parts(each)] if has_parts else found, left

    def _is_idle(self, dimension: Dimension) -> bool:
        """Whether more of it alone is of no use, as more experts are to the same router."""
        is_bound = not self._bounding.isdisjoint(dimension.sites)
        return not (is_bound or self._grows(dimension))

    def _grows(self, dimension: Dimension) -> bool:
        """Whether the reference uses more of it. A strided window may need more than one more."""
        longer = dimension.units + 1, 2 * dimension.units
        return any(self._uses(dimension, units, dimension.shown) for units in longer)

    def _is_window(self, site: Site) -> bool:
        """Whether it is a small number that alone decides a result's shape, as a stride does."""
        if (value := self._sizer.lengths[site]) > 8:
            return False
        usual, other = self._trace({}), self._trace({site: value + 1})
        return bool(usual and other and other.shapes != usual.shapes)

    def _only_kernel_reads(self, name: str) -> bool:
        return name in self._sizer.unread or self._subject.scalars[name].is_kernels

    def _subsets(self, sites: Sequence[Site]) -> Iterator[Sequence[Site]]:
        """The likeliest first: axes at the same position, and then the smallest sets."""
        columns = self._columns(sites)
        yield from columns
        numbers = [site for site in sites if site[1] is None]
        yield from ([*column, *numbers] for column in columns if numbers)
        for count in range(1, len(sites)):
            yield from itertools.islice(itertools.combinations(sites, count), 4 * _MOST_PROBES)

    def _columns(self, sites: Sequence[Site]) -> list[list[Site]]:
        """The axes by their position from the right, and then from the left."""
        found = defaultdict(list)
        for is_from_right in (True, False):
            for name, axis in _axes(sites):
                ndim = self._subject.arrays[name].ndim
                found[(axis or 0) - ndim * is_from_right].append((name, axis))
        return list(found.values())

    def _with_parts(self, whole: Dimension) -> Iterator[Dimension]:
        """The dimension, and its axes that can differ from the rest, as queries from keys."""
        sites = list(whole.sites)
        alone = (self._made([x], whole.units) for x in sites) if 1 < len(sites) <= 4 else ()
        is_plain = all(axis is not None for _, axis in sites)
        alone = (each for each in alone if not self._has_twin(each.shown[0], sites))
        free = filter(self._is_free, alone if is_plain else ())
        parts = list(filter(self._grows, free))
        if is_plain and not parts and 1 < len(sites) <= 4 and self._is_head(sites[0]):
            # More heads of queries than of keys. Fewer would not divide.
            first = replace(self._made(sites[:1], whole.units), only=[2 * whole.units])
            parts = [first] * self._uses(first, 2 * whole.units, sites[:1])
        if not parts:
            yield whole
            return
        other = next((site for site in sites if site != parts[0].shown[0]), sites[0])
        yield replace(whole, shown=tuple(sorted((parts[0].shown[0], other), key=sites.index)))
        yield from (replace(each, is_part=True) for each in parts)

    def _has_twin(self, site: Site, sites: Sequence[Site]) -> bool:
        """Whether it goes with another tensor's, as values go with keys in all but their width."""
        arrays, (name, axis) = self._subject.arrays, site
        later = [other for other, at in sites if at == axis and other != next(iter(arrays))]
        twins = [other for other in later if arrays[other].shape == arrays[name].shape]
        return name in twins and len(twins) > 1 and axis != arrays[name].ndim - 1

    def _is_head(self, site: Site) -> bool:
        ndim = self._subject.arrays[site[0]].ndim
        return ndim > 2 and 0 < (site[1] or 0) < ndim - 1

    def _uses(self, dimension: Dimension, units: int, sites: Sequence[Site]) -> bool:
        """Whether the reference takes that length, and then uses each of these axes to its end."""
        lengths = dimension.lengths(units)
        given, trace = self._sizer.sized(self._base | lengths), self._trace(lengths)
        return bool(
            given and trace and all(self._subject.uses_last(given, trace, x) for x in sites)
        )

    def _shorten(self, dimension: Dimension) -> None:
        given = self._sizer.sized(self._base)
        if given and given.size > _SMALL and dimension.units > 16 and not dimension.is_part:
            self._base |= lengths if self._trace(lengths := dimension.lengths(16)) else {}

    def _in_proportion(self, left: list[tuple[int, list[Site]]]) -> Iterator[Dimension]:
        """Those that change in steps, as an even width does, or with others, as its half does."""
        most, done = len(self._traces) + _MOST_PROBES, set[int]()
        sets = [x for n in range(1, 4) for x in itertools.combinations(range(len(left)), n)]
        for chosen in dict.fromkeys([*sets, tuple(range(len(left)))]):
            if not chosen or done.intersection(chosen) or len(self._traces) > most:
                continue
            common = math.gcd(*(left[at][0] for at in chosen))
            sites = [site for at in chosen for site in left[at][1]]
            steps = {1, 2, 8, 32, common, *(n for n in self._by_length if 1 < n <= 16)}
            steps = {step for step in steps if common % step == 0 and (step > 1 or len(chosen) > 1)}
            variants = dict.fromkeys(map(tuple, (sites, _axes(sites))))
            tried: Iterator[Dimension]
            tried = (self._made(x, common // step) for step in sorted(steps) for x in variants)
            # Scales for blocks of an axis, of which the last may be partial.
            longest, *others = (left[at][0] for at in chosen)
            if others and all(longest % n == 0 and longest >= 8 * n for n in others):
                tried = itertools.chain([self._made(_axes(sites), longest)], tried)
            if found := next((x for x in tried if self._is_free(x) and not self._is_idle(x)), None):
                done.update(chosen)
                yield found
        for at, (length, sites) in enumerate(left):
            # Heads of keys, which must divide those of queries.
            heads = self._made(_axes(sites), length)
            if (
                at not in done
                and all(map(self._is_head, heads.sites))
                and self._uses(heads, 2 * length, heads.shown)
            ):
                yield replace(heads, only=[1, 2 * length])

    def _of_ones(self) -> Iterator[Dimension]:
        """Broadcasting takes almost any set of these, so only whole columns are tried."""
        arrays, taken = self._subject.arrays, set[Site]()
        sites = [x for x in _axes(self._by_length[1]) if x[0] in self._subject.arguments]
        first = next((name for name in self._subject.arguments if arrays[name].size > 1), None)

        def fits(chosen: list[Site]) -> bool:
            """A smaller tensor's axis must not be broadcast into another one of the result."""
            found, most = self._made(chosen, 1), max(arrays[name].ndim for name, _ in chosen)
            if not (self._is_free(found) and self._uses(found, 2, chosen)):
                return False
            larger = [site for site in chosen if arrays[site[0]].ndim == most]
            whole, part = (self._trace(dict.fromkeys(each, 2)) for each in (chosen, larger))
            return not (whole and part) or whole.shapes == part.shapes

        for name, axis in (site for site in sites if site[0] == first):
            column = [site for site in sites if site[1] == axis and site not in taken]
            # A float of one element is more often a scale for all than a batch of one.
            likely = [x for x in column if arrays[x[0]].size > 1 or arrays[x[0]].dtype.kind in "iu"]
            numbers = [x for x in self._by_length[1] if x[1] is None and x[0] in self._sizer.unread]
            alike = [x for x in likely if arrays[x[0]].ndim == arrays[name].ndim]
            for chosen in (likely, column, alike) if not numbers else ():
                if chosen and fits(chosen):
                    # The example shows no broadcast, so a weight for each head goes with the heads.
                    for site in (x for x in sites if x not in taken and arrays[x[0]].size > 1):
                        is_other = arrays[site[0]].ndim < arrays[name].ndim and site not in chosen
                        chosen.extend([site] * (is_other and fits([*chosen, site])))
                    taken.update(chosen)
                    yield self._made(chosen, 1)
                    break

    def _finished(self, dimension: Dimension) -> Dimension:
        units = dimension.only[-1] if dimension.only else dimension.units + 1
        before, after = (self._trace(dimension.lengths(each)) for each in (dimension.units, units))
        if not (before and after):
            return dimension
        follows = [
            (name, axis)
            for name, x in before.outputs.items()
            if name in after.outputs and after.outputs[name].ndim == x.ndim
            for axis, sizes in enumerate(zip(x.shape, after.outputs[name].shape, strict=True))
            if sizes == (dimension.length, dimension.length_at(units))
        ]
        # A table may be longer than is needed. At a length of 1, broadcasting would hide the lack.
        is_needed = follows or not self._bounding.isdisjoint(dimension.sites) or dimension.only
        is_slack = not (is_needed or self._uses(dimension, dimension.units, dimension.shown[:1]))
        return replace(dimension, follows=follows, least=2 if is_slack else int(dimension.is_part))


def _axes(sites: Iterable[Site]) -> list[Site]:
    return [site for site in sites if site[1] is not None]
