"""Saved results in place of a run."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ampcheck._audit.plan import matches
from ampcheck._audit.selection import Selection
from ampcheck._errors import InputError
from ampcheck._results import Result, Run, Scope
from ampcheck._results.file import merged, read_run
from ampcheck._results.properties import requiring, with_lost_gradients


def saved_results(paths: Sequence[Path], selection: Selection) -> Run:
    """The files' results, merged and narrowed to the selection."""
    if selection.kernel or selection.kernel_grad:
        raise InputError("--from runs nothing, so it takes no --kernel")
    run = merged([read_run(path) for path in paths])
    # A forgotten shard must not go unnoticed. A missing place or backend is exit 3, as in a run.
    for what, names in (("op", selection.names), ("dtype", selection.dtypes)):
        present = dict.fromkeys(getattr(result, what) for result in run.results)
        for name in names:
            if name not in present:
                raise InputError(f"the saved results have no {what} {name!r}")

    def chosen(result: Result) -> bool:
        wanted = (selection.names, selection.backends, selection.places, selection.dtypes)
        own = (result.op, result.backend, result.place, result.dtype)
        named = all(not names or each in names for names, each in zip(wanted, own, strict=True))
        return named and matches(result.case, result.case.partition(".")[0], selection.cases)

    # The gate takes a test's calls together, so one chosen row stands for them all.
    tests = {run.calls[each.call].test for each in run.results if each.call and chosen(each)}
    calls = {name: call for name, call in run.calls.items() if call.test in tests}
    left_out = {call.test for call in run.calls.values()} - tests
    every = with_lost_gradients(run.results)
    results = (each for each in every if each.call in calls or chosen(each))
    return dataclasses.replace(
        run,
        results=[requiring(each, selection.require) for each in results],
        all_cases=run.all_cases and not selection.cases,
        scopes=tuple(_narrowed(run.scopes, selection)),
        calls=calls,
        tests={test: ending for test, ending in run.tests.items() if test not in left_out},
    )


def _narrowed(scopes: Iterable[Scope], selection: Selection) -> Iterator[Scope]:
    """What both a scope and the selection ask for."""
    asked: dict[str, Sequence[str]] = {"ops": selection.names}
    asked |= {key: getattr(selection, key) for key in ("backends", "places", "dtypes", "cases")}
    for scope in scopes:
        both = {
            key: tuple(name for name in names if name in (getattr(scope, key) or names))
            for key, names in asked.items()
            if names
        }
        if all(both.values()):
            yield dataclasses.replace(scope, **both)
