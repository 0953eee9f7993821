"""What a run amounts to, or for `doctor` a machine: an exit code, and the reason in words."""

from collections.abc import Iterable, Mapping, Sequence

from ampcheck._results import Reason, Result, Run, Status, Verdict
from ampcheck._results.properties import unmeasured
from ampcheck._results.review import Exit, Outcome, Review
from ampcheck._results.self_test import Trial, is_trusted
from ampcheck._results.wording import listed

NO_CASES = Outcome(Exit.NOT_MEASURED, "Nothing was measured: each case names other `dtypes`.")
_NO_CHECKS = "This baseline does not say which cases and kernels ran. --update-baseline adds that."
_PARTIAL = (
    "These cases are from a partial capture, so they do not stand for the whole script. Either "
    "captured.json says what was missed, or captured.unfinished lies beside it because a later "
    "capture has not ended. Capture again, or accept them: delete that file, and each line "
    "`partial: true` in the specs."
)

Target = tuple[str, str]  # a backend and a place

# The library or the card is there, and does not work.
_BROKEN = (
    Reason.IMPORT_FAILED,
    Reason.DRIVER_TOO_OLD,
    Reason.TOOLKIT_MISSING,
    Reason.CUDA_UNUSABLE,
)


def outcome_of(
    review: Review,
    backends: Sequence[str] = (),
    places: Sequence[str] = (),
    is_a_shard: bool = False,
) -> Outcome:
    """`backends` and `places` are those that the command line names."""
    results = review.run.results
    gaps = _lack_of_shards(review.run, is_a_shard)
    red = [result.verdict.status for result in results if result.id in review.red]
    if red and review.has_baseline:
        worse = "Worse than the baseline. To accept that: --update-baseline"
        return Outcome(Exit.FINDINGS, gaps or worse)
    if review.lost:
        less = "Less was measured than in the baseline. To accept that: --update-baseline"
        return Outcome(Exit.FINDINGS, gaps or less)
    if {Status.FAIL, Status.ERROR} & set(red):
        return Outcome(Exit.FINDINGS, gaps)
    if gaps:
        return Outcome(Exit.NOT_MEASURED, gaps)
    for name, call in review.run.calls.items():
        if call.lack:
            return Outcome(Exit.NOT_MEASURED, f"{name}: {call.lack}")
    refusals = {
        (r.backend, r.place): r.verdict if r.verdict.is_absent else None
        for r in sorted(results, key=lambda r: not r.verdict.is_absent)
    }
    if results and (missing := unavailable(refusals, backends, places)):
        return Outcome(Exit.NOT_MEASURED, f"Asked for but not available: {', '.join(missing)}.")
    if red:
        return Outcome(Exit.FINDINGS, "With --strict, warn and unsupported count as failures.")
    if not review.run.complete:
        return Outcome(Exit.NOT_MEASURED, "A run was cut short, so these results are incomplete.")
    if not any(result.verdict.measured for result in results):
        if any(result.verdict.reason is Reason.STATED_SIZE_ONLY for result in results):
            return Outcome(Exit.NOT_MEASURED, "The solution was not checked at the stated sizes.")
        # The tables give the cause of every gap but a pass that had no element to judge.
        causes = (r.verdict.detail or "" for r in results if r.verdict.status is Status.PASS)
        return Outcome(Exit.NOT_MEASURED, f"Nothing was measured. {next(causes, '')}".strip())
    if not is_a_shard and (unknown := unproven(results)):
        return Outcome(Exit.NOT_MEASURED, unknown)
    return Outcome(Exit.OK, _NO_CHECKS if review.lacks_checks else None)


def unproven(results: Sequence[Result]) -> str | None:
    """Why a whole run without a failure is still not green, if that is so."""
    measured = [result.verdict for result in results if result.verdict.measured]
    if measured and all(verdict.reason is Reason.BLIND for verdict in measured):
        return (
            f"Every row is blind, so nothing shows that the kernel is right. {measured[0].detail} "
            "Use inputs whose results are not zero or lost in rounding, or a tighter tolerance."
        )
    is_partial = any(result.captured and result.captured.partial for result in results)
    return _PARTIAL if is_partial else unmeasured(results)


def _lack_of_shards(run: Run, is_a_shard: bool) -> str | None:
    """Why these shards make no whole run, if that is so."""
    if changed := listed(run.changed_modules):
        return f"These shards are not of one run: {changed} changed between them."
    if is_a_shard or not (missing := run.missing_shards):
        return None
    names = listed(f"{each.number}/{each.count}" for each in missing)
    message = f"These results lack shard{'s' * (len(missing) > 1)} {names}."
    if len({each.whole for each in run.shards}) > 1:
        message += " Shards fit together only if they ran the same files with the same options."
    return message


def unavailable(
    refusals: Mapping[Target, Verdict | None], backends: Sequence[str], places: Sequence[str]
) -> list[str]:
    """Which of the named backends and places did not run."""
    ran = [target for target, refusal in refusals.items() if refusal is None]
    missing = [name for name in backends if all(name != backend for backend, _ in ran)]
    missing += [name for name in places if all(name != place for _, place in ran)]
    # One backend on a named place does not stand in for another that should have run there.
    return missing + [
        f"{backend} on {place}"
        for (backend, place), refusal in refusals.items()
        if refusal and refusal.reason != Reason.OTHER_PLACE and place in places
        if backend not in missing and place not in missing
    ]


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
    faults = [f"Installed but not working: {_named(broken)}."] * bool(broken)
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
        message = f"ampcheck's verdicts cannot be trusted on this machine for: {_named(wrong)}."
        return Outcome(Exit.FINDINGS, message)
    if not trusted:
        return Outcome(Exit.NOT_MEASURED, "Nothing was tested, so no verdict is known to be right.")
    message = f"ampcheck's verdicts can be trusted for: {_named(trusted)}."
    if gaps := _named([*untested, *broken]):
        message += f" Nothing is known of: {gaps}. --backend and --place leave those out."
    return Outcome(Exit.NOT_MEASURED if gaps else Exit.OK, message)


def _named(targets: Iterable[Target]) -> str:
    return ", ".join(f"{backend} on {place}" for backend, place in targets)
