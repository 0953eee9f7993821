"""The gate for a whole run: its specs, and the calls that its tests made."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from ampcheck._gate.calls import Made, has_the_options, record_call, review_call
from ampcheck._gate.record import FORMAT, Baseline, Called
from ampcheck._gate.review import only_seed, review
from ampcheck._gate.update import updated
from ampcheck._results import Run, grouped
from ampcheck._results.calls import Ending, call_name, within
from ampcheck._results.review import Review

_NEW = Called()  # a call that the baseline does not have
_BY_ID = ("red", "known", "sharper", "added", "lost")


def review_suite(run: Run, baseline: Baseline | None = None, strict: bool = False) -> Review:
    found = replace(review(_of_specs(run), baseline, strict), run=run)
    for test, made, recorded in _by_test(run, baseline):
        ending = run.tests.get(test)
        pairs = _paired(made, recorded, ending)
        for name, each in made.items():
            before = recorded.get(pairs.get(name, ""), _NEW) if baseline else None
            _add(found, name, review_call(each, before, strict))
            found.redrawn.extend([name] if before and each.is_redrawn(before) else [])
        for name in (name for name in recorded if name not in pairs.values()):
            if ending is Ending.FINISHED:
                for key in [*recorded[name].checks][:1]:
                    found.lost[within(name, key)] = "did not run: the test no longer has this call"
            elif ending is Ending.GONE:
                found.stale.extend(within(name, key) for key in recorded[name].checks)
    return found


def _add(found: Review, call: str, own: Review) -> None:
    for field in _BY_ID:
        getattr(found, field).update({within(call, k): x for k, x in getattr(own, field).items()})
    found.fixed.extend(within(call, key) for key in own.fixed)
    found.stale.extend(within(call, key) for key in own.stale)


def accept(found: Review, old: Baseline | None) -> tuple[Baseline, Review]:
    """A baseline that knows the run's findings, and the run's review against it."""
    new = _updated(found.run, old)
    news = review_suite(found.run, new)
    given_up = {key: why for key, why in found.lost.items() if key not in news.lost}
    return new, replace(news, fixed=found.fixed, stale=found.stale, given_up=given_up)


def _updated(run: Run, old: Baseline | None) -> Baseline:
    if (specs := _of_specs(run)).results or not (run.calls or run.tests):
        old = updated(specs, old)
    old = old or Baseline(format=FORMAT, seed=only_seed(run.seeds), threads="auto")
    calls = dict(old.calls)
    for test, made, recorded in _by_test(run, old):
        pairs = _paired(made, recorded, ending := run.tests.get(test))
        new = [
            record_call(each, recorded.get(pairs.get(name, ""), _NEW))
            for name, each in made.items()
        ]
        if ending not in (Ending.FINISHED, Ending.GONE):
            new += [each for name, each in recorded.items() if name not in pairs.values()]
        for name in recorded:
            del calls[name]
        calls |= {call_name(test, number): each for number, each in enumerate(new, 1)}
    return old.model_copy(update={"calls": calls})


def _of_specs(run: Run) -> Run:
    return replace(run, results=[row for row in run.results if not row.call])


def _by_test(
    run: Run, baseline: Baseline | None
) -> Iterator[tuple[str, dict[str, Made], dict[str, Called]]]:
    """For each test of the run, the calls that it made and those on record, by their names."""
    rows = grouped(run.results, lambda row: row.call)
    names = grouped(run.calls, lambda name: run.calls[name].test)
    for test in dict.fromkeys([*names, *run.tests]):
        made = {
            name: Made(run.calls[name], [replace(x, call=None) for x in rows[name]], run.catalogue)
            for name in names[test]
        }
        yield test, made, baseline.calls_of(test) if baseline else {}


def _paired(
    made: dict[str, Made], recorded: dict[str, Called], ending: Ending | None
) -> dict[str, str]:
    """For each call, the record that fits it best. So a test may reorder its calls, or add one."""

    def is_same(call: Made, before: Called, found: Review) -> bool:
        return has_the_options(call, before) and not (found.lost or found.red or found.fixed)

    def is_weakened(call: Made, before: Called, _: Review) -> bool:
        """A test that stopped may just not have come to the call on record."""
        ops = {key.partition("/")[0] for key in before.checks}
        return ending is Ending.FINISHED and any(row.op in ops for row in call.rows)

    fits: Iterable[Callable[[Made, Called, Review], bool]] = (
        is_same,
        lambda call, before, found: has_the_options(call, before) and not (found.lost or found.red),
        lambda call, before, found: has_the_options(call, before) and not found.lost,
        lambda _, __, found: not found.lost,
        is_weakened,
    )
    pairs, free = dict[str, str](), dict(recorded)
    for fit in fits:
        for name, call in ((n, x) for n, x in made.items() if n not in pairs):
            fitting = (k for k, x in free.items() if fit(call, x, review_call(call, x, False)))
            if key := next(fitting, None):
                pairs[name] = key
                del free[key]
    return pairs
