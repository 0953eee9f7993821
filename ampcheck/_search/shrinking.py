"""Makes a failing input small, and finds what the failure needs."""

from dataclasses import dataclass
from typing import Any

from ampcheck._search.search import Search
from ampcheck._search.space import Changes
from ampcheck._search.trials import Outcome

_LADDER = (1, 2, 3, *(2**n + 1 for n in range(2, 17)))


@dataclass(frozen=True)
class Failure:
    changes: Changes  # of the smallest input that was found
    needs: Changes  # those without which it passes
    outcomes: dict[str, dict[int, Outcome]]  # for a dimension among those, by its units


def needed(search: Search, changes: Changes, outcome: Outcome = Outcome.FAILED) -> dict[str, Any]:
    """Without the changes that this outcome does not need. Those of the base stay."""
    found = dict(changes)
    for name in sorted(changes, key=lambda each: (each in search.space.dimensions, each)):
        without = search.base | {key: x for key, x in found.items() if key != name}
        if (
            search.trials.plain(without) != found
            and search.trials.tried(without).outcome is outcome
        ):
            found = search.trials.plain(without)
    # One query among as many keys is the plainer case than one among many.
    for name in [n for n, x in search.space.dimensions.items() if x.is_part and n in found]:
        whole = search.space.whole_of(search.space.dimensions[name]).name
        together = {key: x for key, x in found.items() if key != name} | {whole: found[name]}
        if search.trials.tried(together).outcome is outcome:
            found = search.trials.plain(together)
    return found


def shrunk(search: Search, changes: Changes) -> Failure:
    """`changes` are those that `needed` gives."""
    dimensions, found, outcomes = search.space.dimensions, dict(changes), {}
    needs = sorted(name for name in search.own(changes) if not _saves_cost(search, changes, name))
    for name in filter(dimensions.__contains__, needs):
        outcomes[name] = _along(search, found, name)
        found[name] = min(n for n, outcome in outcomes[name].items() if outcome is Outcome.FAILED)
    for name, dimension in dimensions.items():
        if name not in needs and not (dimension.is_part or dimension.only):
            shorter = ({name: n} for n in (1, 2, 4, 16) if n < found.get(name, dimension.units))
            fails = (x for x in shorter if search.trials.tried(found | x).outcome is Outcome.FAILED)
            found |= next(fails, {})
    return Failure(search.trials.plain(found), {name: found[name] for name in needs}, outcomes)


def _saves_cost(search: Search, changes: Changes, name: str) -> bool:
    """Whether it is there only because the input would be too large without it."""
    trial = search.trials.known(search.base | {key: x for key, x in changes.items() if key != name})
    return bool(trial and trial.outcome is Outcome.TOO_COSTLY)


def _along(search: Search, changes: dict[str, Any], name: str) -> dict[int, Outcome]:
    """Outcomes by this dimension's units, among them the least that fails and its neighbours."""
    seen, usual = {}, search.base.get(name, search.space.dimensions[name].units)

    def fails(units: int) -> bool:
        seen[units] = search.trials.tried(changes | {name: units}).outcome
        return seen[units] is Outcome.FAILED

    fails(changes[name])
    high = next(filter(fails, (n for n in _LADDER if n < changes[name])), changes[name])
    low, middle = max((n for n in seen if n < high), default=0), high - 1  # most are just below
    while high - low > 1:
        low, high = (low, middle) if fails(middle) else (middle, high)
        middle = (low + high) // 2
    for units in (high + 1, usual, 2 * usual) if high < 4 * usual else ():
        fails(units)
    return seen
