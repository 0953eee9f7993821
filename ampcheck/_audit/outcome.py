"""What a run amounts to: its exit code, and the reason in words."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ampcheck._results import Result, Status, Verdict

OK, FINDINGS, BAD_USAGE, NOT_MEASURED, INTERRUPTED = 0, 1, 2, 3, 130


@dataclass(frozen=True)
class Outcome:
    code: int
    message: str | None = None


def outcome_of(
    results: Sequence[Result], backends: Sequence[str], places: Sequence[str], strict: bool
) -> Outcome:
    """`backends` and `places` are those that the command line names."""
    statuses = {result.verdict.status for result in results}
    if statuses & {Status.FAIL, Status.ERROR}:
        return Outcome(FINDINGS)
    refusals = {
        (result.backend, result.place): result.verdict
        if result.verdict.status is Status.SKIPPED
        else None
        for result in results
    }
    if results and (missing := unavailable(refusals, backends, places)):
        return Outcome(NOT_MEASURED, f"Asked for but not available: {', '.join(missing)}.")
    if strict and statuses & {Status.WARN, Status.UNSUPPORTED}:
        return Outcome(FINDINGS, "With --strict, warn and unsupported count as failures.")
    if not any(result.verdict.measured for result in results):
        return Outcome(NOT_MEASURED, "Nothing was measured.")
    return Outcome(OK)


def unavailable(
    refusals: Mapping[tuple[str, str], Verdict | None],
    backends: Sequence[str],
    places: Sequence[str],
) -> list[str]:
    """Which of the named backends and places did not run. `refusals` is by backend and place."""
    ran = [target for target, refusal in refusals.items() if refusal is None]
    missing = [name for name in backends if all(name != backend for backend, _ in ran)]
    missing += [name for name in places if all(name != place for _, place in ran)]
    # One backend on a named place does not stand in for another that should have run there.
    return missing + [
        f"{backend} on {place}"
        for (backend, place), refusal in refusals.items()
        if refusal and refusal.reason != "other_place" and place in places
        if backend not in missing and place not in missing
    ]
