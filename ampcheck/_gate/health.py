"""What `doctor` makes of a machine: its exit code, and the reason in words."""

from collections.abc import Iterable, Mapping, Sequence

from ampcheck._gate.outcome import unavailable
from ampcheck._results import Reason, Result, Status, Verdict
from ampcheck._results.review import Exit, Outcome
from ampcheck._results.self_test import Trial, is_trusted

Target = tuple[str, str]  # a backend and a place

# The library or the card is there, and does not work.
_BROKEN = (
    Reason.IMPORT_FAILED,
    Reason.DRIVER_TOO_OLD,
    Reason.TOOLKIT_MISSING,
    Reason.CUDA_UNUSABLE,
)


def health_of(
    refusals: Mapping[Target, Verdict | None],
    probed: Sequence[Result],
    trials: Mapping[Target, Sequence[Trial]] | None,
    backends: Sequence[str],
    places: Sequence[str],
    strict: bool,
) -> Outcome:
    """`trials` is None without --self-test. `backends` and `places` are those that were named."""
    broken = [
        target
        for target, no in refusals.items()
        if no and (no.status is Status.ERROR or no.reason in _BROKEN)
    ]
    ran = (each for each in probed if (each.backend, each.place) not in broken)
    errors = dict.fromkeys(each.op for each in ran if each.verdict.status is Status.ERROR)
    # Without --backend, a named place has only to be there for one of them.
    asked = refusals if backends else {k: v for k, v in refusals.items() if not v}
    missing = unavailable(asked, backends, places)
    trust = Outcome(Exit.OK) if trials is None else _trust(trials, broken)
    faults = [f"Installed but not working: {_listed(broken)}."] * bool(broken)
    faults += [f"An error in: {', '.join(errors)}."] * bool(errors)
    faults += ["With --strict, that would exit 1."] * bool(faults and not strict and trials is None)
    absent = f"Asked for but not available: {', '.join(missing)}." * bool(missing)
    code = Exit.FINDINGS if faults and strict else trust.code
    message = " ".join(filter(None, [*faults, trust.message, absent]))
    return Outcome(code or (Exit.NOT_MEASURED if missing else Exit.OK), message)


def _trust(trials: Mapping[Target, Sequence[Trial]], broken: Sequence[Target]) -> Outcome:
    trusted = [target for target, own in trials.items() if is_trusted(own)]
    untested = [target for target, own in trials.items() if not own]
    if wrong := [target for target in trials if target not in (*trusted, *untested)]:
        message = f"ampcheck's verdicts cannot be trusted on this machine for: {_listed(wrong)}."
        return Outcome(Exit.FINDINGS, message)
    if not trusted:
        return Outcome(Exit.NOT_MEASURED, "Nothing was tested, so no verdict is known to be right.")
    message = f"ampcheck's verdicts can be trusted for: {_listed(trusted)}."
    if gaps := _listed([*untested, *broken]):
        message += f" Nothing is known of: {gaps}. --backend and --place leave those out."
    return Outcome(Exit.NOT_MEASURED if gaps else Exit.OK, message)


def _listed(targets: Iterable[Target]) -> str:
    return ", ".join(f"{backend} on {place}" for backend, place in targets)
