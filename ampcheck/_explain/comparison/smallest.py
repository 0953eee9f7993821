"""Shrinks a case that fails in the example's sizes, along the search's dimensions."""

from dataclasses import replace

from ampcheck._audit.executors import InlineExecutor
from ampcheck._audit.plan import Check
from ampcheck._audit.run import run
from ampcheck._compare.probing import subject_of
from ampcheck._compare.searching import Searcher
from ampcheck._compare.tied import tie_of
from ampcheck._results import Reason, Result, Verdict
from ampcheck._search.space import Changes, Space

_ALIKE = 4  # how many times larger or smaller an error may get, and still count as the same fault
# Each further call would cost a wait, or run on a device that is no longer sound.
_FATAL = (Reason.TIMEOUT, Reason.DEVICE_FAULT, Reason.OUT_OF_MEMORY, Reason.INTERNAL_ERROR)


def space_of(searcher: Searcher, check: Check) -> Space | None:
    """What can be varied in one of the cases that are always run, starting from its own values."""
    arrays = {name: x.make() for name, x in check.case.inputs.items() if x.make}
    example = searcher.example
    subject = replace(subject_of(example, check.format, example.match.numbers), arrays=arrays)
    trace = subject.run(subject.example)
    return Space(subject, trace, searcher.example.seed) if trace else None


def smallest(searcher: Searcher, space: Space, check: Check, row: Result) -> tuple[Check, Result]:
    """Each dimension in turn gets the least power of two at which the same fault shows."""
    best, changes = (check, row), dict[str, int]()
    free = (x for x in space.dimensions.values() if not (x.is_part or x.only))
    for each in sorted(free, key=lambda x: -x.units) if row.verdict.reason not in _FATAL else ():
        lengths = (2**n for n in range(each.units.bit_length()) if 2**n < each.units)
        for units in () if tie_of(each, searcher.example) else lengths:
            found = _tried(searcher, space, check, row, changes | {each.name: units})
            if found and _is_alike(found[1].verdict, row.verdict):
                best, changes[each.name] = found, units
                break
    return best


def _tried(
    searcher: Searcher, space: Space, like: Check, row: Result, changes: Changes
) -> tuple[Check, Result] | None:
    """The case in those sizes. It keeps its layouts, and is judged as sharply as before."""
    if not (made := space.made(changes)):
        return None
    layouts = {n: x.layout for n, x in like.case.inputs.items() if x.layout != "contiguous"}
    named = {name: x for name, x in layouts.items() if isinstance(x, str)}
    made = replace(made, given=replace(made.given, layouts=named))
    if not searcher.example.allows(made.given):
        return None
    check = searcher.check(f"{like.case.name},{space.name_of(changes)}", made, 0)
    kept = ("extreme", "cotangent", "gradients", "is_variation", "constants", "checks_logic")
    case = replace(check.case, **{name: getattr(like.case, name) for name in kept})
    check = replace(check, case=case, selection=like.selection)
    (checked,) = run([check], InlineExecutor())
    return next(((check, x) for x in checked.results if x.tensor == row.tensor), None)


def _is_alike(new: Verdict, old: Verdict) -> bool:
    """A kernel may well be wrong in another way on sizes that it was never meant for."""
    if (new.reason, _origin(new)) != (old.reason, _origin(old)):
        return False
    before, now = (x.ranked[0].facts.get("rel_l2") for x in (old, new))
    if not before:
        return True
    # A term that is missing, or a wrong count, weighs more in a shorter sum.
    may_grow = bool(_relations(old) & _relations(new))
    return bool(now and before / _ALIKE <= now and (may_grow or now <= before * _ALIKE))


def _origin(verdict: Verdict) -> tuple[object, object]:
    facts = verdict.ranked[0].facts if verdict.findings else {}
    return facts.get("exception"), facts.get("source")


def _relations(verdict: Verdict) -> set[str]:
    kinds = {x.facts["relation"]["kind"] for x in verdict.findings if "relation" in x.facts}
    return {kind.removesuffix("s") for kind in kinds} | (
        {x.reason for x in verdict.findings} & {Reason.MISSING_TERMS}
    )
